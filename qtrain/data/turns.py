"""Renders a conversation once, whole, and finds the assistant's turns in the result.

Most templates do not mark those turns, and rendering turn by turn gives other text: templates add a default system
prompt, move it, or drop old reasoning. So each turn is located by rendering the conversation again with a placeholder
in its stead and seeing which stretch differs. In a long conversation that would take quadratic time, so there it is
done on short excerpts, each checked against the whole text.
"""

import bisect
import dataclasses
import functools
import itertools
import re

from qtrain.data import reasoning
from qtrain.data.chat import ChatTemplate
from qtrain.data.habits import Habits
from qtrain.data.messages import Message, calls_in
from qtrain.data.pieces import name_of_turn
from qtrain.data.rows import Chat
from qtrain.errors import QtrainError

Span = tuple[int, int]

_TURNS_PER_EXCERPT = 8
_MOST_TURNS_WITHOUT_EXCERPTS = 256


@dataclasses.dataclass(frozen=True)
class TurnFinder:
    """For one row. `placeholder` is a character that the row does not hold."""

    template: ChatTemplate
    habits: Habits
    special: re.Pattern[str]
    placeholder: str

    def spans(self, chat: Chat, text: str) -> tuple[str, dict[int, list[Span]]]:
        """Return the text, with an end token if it lacked one, and each trained turn's words and what closes it."""
        spans: dict[int, list[Span]] = {}
        for turn, (start, end) in zip(chat.trained_turns, self._locate_all(chat, text), strict=True):
            calls, spans[turn] = calls_in(chat.messages[turn]), []
            if any(call["function"]["name"] not in text[start:end] for call in calls):
                raise QtrainError(_not_printed(chat, turn))
            if words := self._words_after_results(chat, turn, text, (start, end)):
                spans[turn].append((start, self._past_closer(text, end) or end))
                start, end = words
            if closed := self._past_closer(text, end):
                end = closed
            else:
                if text.startswith(self.habits.turn_ending, end):
                    end += len(self.habits.turn_ending)
                elif calls and turn == len(chat.messages) - 1:  # it closes in other words than an answer does
                    end = max(end, len(text.rstrip()))
                if turn == len(chat.messages) - 1:  # no end token closes it, and the model must learn to stop
                    text = text[:end] + self.template.tokenizer.eos_token
                    end = len(text)
            spans[turn].append((start, end))
        return text, spans

    def heading(self, earlier: list[Message]) -> str:
        """The text up to the words of an answer that follows `earlier`."""
        return self.template.render([*earlier, self._stand_in]).partition(self.placeholder)[0]

    @property
    def _stand_in(self) -> Message:
        return {"role": "assistant", "content": self.placeholder}

    def _past_closer(self, text: str, end: int) -> int | None:
        """Command R closes the words with one token, and then the turn with the end token."""
        if not (closer := re.compile(rf"\s*(?:{self.special.pattern})").match(text, end)):
            return None
        end_token = self.template.tokenizer.eos_token
        is_followed = not closer[0].endswith(end_token) and text.startswith(end_token, closer.end())
        return closer.end() + len(end_token) * is_followed

    def _words_after_results(self, chat: Chat, turn: int, text: str, span: Span) -> Span | None:
        """Gemma 4 prints what the assistant said beside a call only after the call's result."""
        message = chat.messages[turn]
        if self.template.dialect.leaves_reasoning_in_answer(message):
            message = reasoning.in_answer(message)
        words = message["content"].strip()
        if not calls_in(message) or words in text[slice(*span)] or text.find(words, span[1]) < 0:
            return None
        messages = [*chat.messages[:turn], message | {"content": self.placeholder}, *chat.messages[turn + 1 :]]
        before, found, _ = self.template.render(messages).partition(self.placeholder)
        return (len(before), len(before) + len(words)) if found and text.startswith(before + words) else None

    def _locate_all(self, chat: Chat, text: str) -> list[Span]:
        answers = len(chat.trained_turns)
        if answers > _TURNS_PER_EXCERPT and (spans := self._locate_in_excerpts(chat, text)):
            return spans
        if answers > _MOST_TURNS_WITHOUT_EXCERPTS:
            raise QtrainError(
                f"the row has {answers:,} answers, and with a chat template that prints a turn by its "
                f"place in the conversation, the limit is {_MOST_TURNS_WITHOUT_EXCERPTS}; split the conversation"
            )
        return [self._locate(chat, turn, text) for turn in chat.trained_turns]

    def _locate_in_excerpts(self, chat: Chat, text: str) -> list[Span] | None:
        """None if the excerpts do not add up to the text, as when a template numbers the turns."""
        # A round is an answer and what follows it. Leaving whole rounds out keeps the roles in their order.
        answers = [turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"]
        bounds = [0, *answers, len(chat.messages)]
        round_of = functools.partial(bisect.bisect_right, answers)
        questions = [turn for turn, message in enumerate(chat.messages) if message["role"] == "user"]
        always = {0, round_of(max(questions, default=0)), len(answers)}  # templates look at these from any turn

        spans: list[Span] = []
        for first in range(0, len(chat.trained_turns), _TURNS_PER_EXCERPT):
            # After the first, an excerpt begins with the last turn found, which shows where it joins on.
            turns = chat.trained_turns[max(first - 1, 0) : first + _TURNS_PER_EXCERPT]
            near = range(round_of(turns[0]) - 1 if first else 0, min(round_of(turns[-1]) + 2, len(answers)))
            kept = [turn for index in sorted({*always, *near}) for turn in range(bounds[index], bounds[index + 1])]
            excerpt = Chat([chat.messages[turn] for turn in kept], list(map(kept.index, turns)))
            try:
                part = self.template.render(excerpt.messages)
                found = [self._locate(excerpt, turn, part) for turn in excerpt.trained_turns]
            except QtrainError:  # the whole conversation will tell whether that is so, and for which turn
                return None
            joint, reached = (found.pop(0)[1], spans[-1][1]) if first else (0, 0)
            if not text.startswith(part[joint : found[-1][1]], reached):
                return None
            spans += [(start - joint + reached, end - joint + reached) for start, end in found]
        return spans

    def _locate(self, chat: Chat, turn: int, text: str) -> Span:
        earlier, later = chat.messages[:turn], chat.messages[turn + 1 :]
        results = len(list(itertools.takewhile(lambda message: message["role"] == "tool", later)))
        has_results = bool(results and calls_in(chat.messages[turn]))
        stand_in = self.template.try_render([*earlier, self._stand_in, *later])
        if not stand_in and has_results:  # gpt-oss's template refuses a result with no call
            stand_in = self.template.try_render([*earlier, self._stand_in, *later[results:]])
        if not stand_in and later:
            return self._locate_as_last(chat, turn, text)
        before, found, after = stand_in.partition(self.placeholder)
        start = shared_length(before, text)
        end = len(text) - shared_length(after[::-1], text[start:][::-1])
        if not found or start == end:
            raise QtrainError(_not_printed(chat, turn))
        # A call and an answer may close with different tokens whose spellings end alike.
        if (token := next((t for t in self.special.finditer(text, start) if t.end() > end), None)) is not None:
            end = min(end, token.start())
        start = self._start_after_prompt(earlier, text, start)
        return start, self._end_before_results(chat, turn, text, (start, end)) if has_results else end

    def _start_after_prompt(self, earlier: list[Message], text: str, start: int) -> int:
        """Whatever follows the generation prompt, such as an opening <think>, is for the model to write. And a stand-in
        can change earlier turns: gpt-oss's template drops their reasoning once an answer follows."""
        if (
            not earlier
            or len(prompt := self.template.render(earlier, ask=True)) == start
            or not text.startswith(prompt)
        ):
            return start
        history = self.template.render(earlier)
        is_late, is_early = len(prompt) < start and prompt != history, start < shared_length(prompt, history)
        return len(prompt) if is_late or is_early else start

    def _locate_as_last(self, chat: Chat, turn: int, text: str) -> Span:
        """Mistral's templates count answers and not calls, and so refuse an answer in a call's stead."""
        through = Chat(chat.messages[: turn + 1], [turn])
        part = self.template.render(through.messages)
        start, end = self._locate(through, turn, part)
        if not text.startswith(part[:end]):
            raise QtrainError(f"the chat template does not show where {name_of_turn(chat.messages, turn)} begins")
        return start, end

    def _end_before_results(self, chat: Chat, turn: int, text: str, span: Span) -> int:
        """Some templates print a tool's result only after its call, or head it with the call's name, so that it falls
        in the stretch that differs. The turn then ends at the token on which a conversation would end there."""
        through, (result, *later) = chat.messages[: turn + 1], chat.messages[turn + 1 :]
        stand_in = self.template.render([*through, result | {"content": self.placeholder}, *later])
        result_at, ended = stand_in.find(self.placeholder), self.template.try_render(through)
        *_, closer = None, *self.special.finditer(ended)
        if not span[0] <= result_at < span[1]:
            is_inside = closer and span[0] < closer.start() < span[1] and text.startswith(ended[: closer.end()])
            return closer.start() if closer and is_inside else span[1]
        if not closer or (end := text.find(closer[0], span[0], result_at)) < 0:
            raise QtrainError(f"the chat template does not show where the call in turn {turn + 1} ends")
        return end


def _not_printed(chat: Chat, turn: int) -> str:
    return f"the chat template does not print {name_of_turn(chat.messages, turn)}; pass a --chat_template that does"


def shared_length(first: str, second: str) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: not second.startswith(first[:length]))

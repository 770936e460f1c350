"""Renders a conversation once, whole, and finds the assistant's turns in the result.

Most templates do not mark those turns, and rendering turn by turn gives other text: templates add a default system
prompt, move it, or drop old reasoning. So each turn is located by rendering the conversation again with a placeholder
in its stead and seeing which stretch differs. In a long conversation that would take quadratic time, so there it is
done on short excerpts, each checked against the whole text.
"""

import bisect
import functools
import itertools
import re

from qtrain.errors import QtrainError
from qtrain.training.data.chat import ChatTemplate
from qtrain.training.data.messages import calls_in
from qtrain.training.data.rows import Chat

Span = tuple[int, int]

_TURNS_PER_EXCERPT = 8
_MOST_TURNS_WITHOUT_EXCERPTS = 256


class TurnFinder:
    def __init__(self, template: ChatTemplate, special: re.Pattern[str], end_token: str) -> None:
        self._template, self._special, self._end_token = template, special, end_token
        self._special_token = re.compile(rf"\s*(?:{special.pattern})")

    def render_with_spans(self, chat: Chat, placeholder: str) -> tuple[str, list[Span]]:
        """Return the text, and the spans to train: each turn's words and what closes it. `placeholder` is a character
        that the chat does not hold."""
        chat = self._template.adapt(chat)
        text = self._template.render(chat.messages, chat.tools)
        spans = []
        for turn, (start, end) in zip(chat.trained_turns, self._locate_all(chat, text, placeholder), strict=True):
            if any(call["function"]["name"] not in text[start:end] for call in calls_in(chat.messages[turn])):
                raise QtrainError(_not_printed(chat, turn))
            if words := self._words_after_results(chat, turn, text, placeholder, (start, end)):
                spans.append((start, self._past_closer(text, end) or end))
                start, end = words
            if closed := self._past_closer(text, end):
                end = closed
            else:
                end += len(self._template.turn_ending) * text.startswith(self._template.turn_ending, end)
                if turn == len(chat.messages) - 1:  # no end token closes it, and the model must learn to stop
                    text = text[:end] + self._end_token
                    end = len(text)
            spans.append((start, end))
        return text, spans

    def _past_closer(self, text: str, end: int) -> int | None:
        """Command R closes the words with one token, and then the turn with the end token."""
        if not (closer := self._special_token.match(text, end)):
            return None
        is_followed = not closer[0].endswith(self._end_token) and text.startswith(self._end_token, closer.end())
        return closer.end() + len(self._end_token) * is_followed

    def _words_after_results(self, chat: Chat, turn: int, text: str, placeholder: str, span: Span) -> Span | None:
        """Gemma 4 prints what the assistant said beside a call only after the call's result."""
        words = (message := chat.messages[turn])["content"].strip()
        if not calls_in(message) or words in text[slice(*span)] or text.find(words, span[1]) < 0:
            return None
        messages = [*chat.messages[:turn], message | {"content": placeholder}, *chat.messages[turn + 1 :]]
        before, found, _ = self._template.render(messages, chat.tools).partition(placeholder)
        return (len(before), len(before) + len(words)) if found and text.startswith(before + words) else None

    def _locate_all(self, chat: Chat, text: str, placeholder: str) -> list[Span]:
        answers = len(chat.trained_turns)
        if answers > _TURNS_PER_EXCERPT and (spans := self._locate_in_excerpts(chat, text, placeholder)):
            return spans
        if answers > _MOST_TURNS_WITHOUT_EXCERPTS:
            raise QtrainError(
                f"the row has {answers:,} answers, and with a chat template that prints a turn by its "
                f"place in the conversation, the limit is {_MOST_TURNS_WITHOUT_EXCERPTS}; split the conversation"
            )
        return [self._locate(chat, turn, text, placeholder) for turn in chat.trained_turns]

    def _locate_in_excerpts(self, chat: Chat, text: str, placeholder: str) -> list[Span] | None:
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
            excerpt = Chat([chat.messages[turn] for turn in kept], list(map(kept.index, turns)), chat.tools)
            try:
                part = self._template.render(excerpt.messages, chat.tools)
                found = [self._locate(excerpt, turn, part, placeholder) for turn in excerpt.trained_turns]
            except QtrainError:  # the whole conversation will tell whether that is so, and for which turn
                return None
            joint, reached = (found.pop(0)[1], spans[-1][1]) if first else (0, 0)
            if not text.startswith(part[joint : found[-1][1]], reached):
                return None
            spans += [(start - joint + reached, end - joint + reached) for start, end in found]
        return spans

    def _locate(self, chat: Chat, turn: int, text: str, placeholder: str) -> Span:
        earlier, later = chat.messages[:turn], chat.messages[turn + 1 :]
        asked = [*earlier, {"role": "assistant", "content": placeholder}]
        results = len(list(itertools.takewhile(lambda message: message["role"] == "tool", later)))
        has_results = bool(results and calls_in(chat.messages[turn]))
        try:
            stand_in = self._template.render(asked + later, chat.tools)
        except QtrainError:
            if not has_results:
                raise
            # gpt-oss's template refuses a result with no call.
            stand_in = self._template.render(asked + later[results:], chat.tools)
        before, found, after = stand_in.partition(placeholder)
        start = _shared_length(before, text)
        end = len(text) - _shared_length(after[::-1], text[start:][::-1])
        if not found or start == end:
            raise QtrainError(_not_printed(chat, turn))
        if has_results:
            end = self._end_before_results(chat, turn, text, placeholder, (start, end))

        # Whatever follows the generation prompt, such as an opening <think>, is for the model to write.
        prompt = self._template.render(earlier, chat.tools, ask=True) if earlier else text
        if len(prompt) < start and text.startswith(prompt) and prompt != self._template.render(earlier, chat.tools):
            start = len(prompt)
        return start, end

    def _end_before_results(self, chat: Chat, turn: int, text: str, placeholder: str, span: Span) -> int:
        """Some templates print a tool's result only after its call, so that it falls in the stretch that differs. The
        turn then ends at the token on which a conversation would end there."""
        through, (result, *later) = chat.messages[: turn + 1], chat.messages[turn + 1 :]
        stand_in = self._template.render([*through, result | {"content": placeholder}, *later], chat.tools)
        result_at = stand_in.find(placeholder)
        if not span[0] <= result_at < span[1]:
            return span[1]
        closers = self._special.findall(self._template.render(through, chat.tools))
        if not closers or (end := text.find(closers[-1], span[0], result_at)) < 0:
            raise QtrainError(f"the chat template does not show where the call in turn {turn + 1} ends")
        return end


def _not_printed(chat: Chat, turn: int) -> str:
    if calls_in(chat.messages[turn]):
        return f"the chat template does not print the tool call in turn {turn + 1}; pass a --chat_template that does"
    return f"the chat template does not print turn {turn + 1}, so there is nothing to train on it"


def _shared_length(first: str, second: str) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: not second.startswith(first[:length]))

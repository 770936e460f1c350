"""Writes a chat out as the texts to train on, and sees to it that nothing of the chat is missing from them.

A template prints a conversation for the next answer, not for training. It drops reasoning, moves the system prompt and
the tools to the newest question, and ends a prompt with text that it leaves out of a finished turn. So the last answer
follows the prompt that the model is really given. An earlier one is trained in the same text if it is there whole and
after all that it answers, and otherwise ends a text of its own.
"""

import bisect
import re
from collections.abc import Callable
from datetime import date
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from qtrain.data import limits, reasoning
from qtrain.data.chat import ChatTemplate
from qtrain.data.dialect import with_ids_that_fit
from qtrain.data.habits import TOOL, Habits, closes_reasoning, opens_reasoning
from qtrain.data.messages import Message, other_keys
from qtrain.data.pieces import Piece, Pieces, Shown, name_of_turn, turns_shown_in_context
from qtrain.data.rows import Chat
from qtrain.data.turns import Span, TurnFinder, shared_length
from qtrain.errors import QtrainError

_REASONING_SWITCHES = ("enable_thinking", "thinking")
_UNSEEN_REASONING = "chats with reasoning in an untrained turn, which the chat template hides from later turns"
_UNSEEN_ENDING = "chats whose turns after the last trained one are left out"
_OTHER_KEYS = "chats with a key on a turn that neither qtrain nor the chat template reads, such as "


class Transcript(NamedTuple):
    text: str
    spans: dict[int, list[Span]]  # of each turn that is trained in it


class Transcriber:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, today: date, special: re.Pattern[str]) -> None:
        self._tokenizer, self._today, self._special = tokenizer, today, special
        self._habits: dict[object, Habits] = {}

    def transcribe(self, chat: Chat, placeholder: str, note: Callable[[str], None]) -> list[Transcript]:
        """`placeholder` is a character that the chat does not hold. `note` is told what the user should hear of it."""
        options = self._reasoning_switch(chat) | chat.options
        habits = self._habits_under(chat, options)
        template = habits.template.changed(tools=chat.tools, options=options)
        # A template with no switch for reasoning has nothing to turn off.
        needed = [name for name, value in options.items() if name not in _REASONING_SWITCHES or value is not False]
        if unknown := next((name for name in needed if not template.takes_option(name)), None):
            raise QtrainError(f"the chat template has no option {unknown[:40]!r}; remove it from chat_template_kwargs")

        messages = with_ids_that_fit(chat.messages, habits.takes_id)
        if unread := _unread_key(template, messages):
            note(_OTHER_KEYS + re.sub(r"\W", "_", unread[:40]))
        finder = TurnFinder(template, habits, self._special, placeholder)
        return _Writer(finder, messages).write(chat.trained_turns, note)

    def _habits_under(self, chat: Chat, options: dict[str, Any]) -> Habits:
        switches = {name: options[name] for name in _REASONING_SWITCHES if isinstance(options.get(name), bool)}
        if (key := (bool(chat.tools), *switches.items())) not in self._habits:
            template = ChatTemplate.of(self._tokenizer, self._today, [TOOL] if chat.tools else None)
            self._habits[key] = Habits(template.changed(options=switches))
        return self._habits[key]

    def _reasoning_switch(self, chat: Chat) -> dict[str, bool]:
        """Some templates ask for an answer without reasoning, unless an option says otherwise."""
        habits = self._habits_under(chat, {})
        answers = [chat.messages[turn] for turn in chat.trained_turns]
        reasons = any(
            answer.get(reasoning.KEY, "").strip() and (habits.has_think_tags or reasoning.OPENING not in answer)
            for answer in answers
        )
        if not reasons or habits.invites_reasoning or not chat.options.keys().isdisjoint(_REASONING_SWITCHES):
            return {}
        switches = ({name: True} for name in _REASONING_SWITCHES)
        return next((switch for switch in switches if self._habits_under(chat, switch).invites_reasoning), {})


class _Writer:
    """For one chat."""

    def __init__(self, finder: TurnFinder, messages: list[Message]) -> None:
        self._finder, self._template, self._habits, self._messages = finder, finder.template, finder.habits, messages
        self._pieces = Pieces(finder.template, messages)
        self._seen: set[Piece] = set()

    def write(self, trained: list[int], note: Callable[[str], None]) -> list[Transcript]:
        transcripts: list[Transcript] = []
        pending, turns, size = trained, len(self._messages), 0
        while pending:
            text, shown = self._render(turns), self._pieces.shown(turns)
            whole = turns_shown_in_context(self._pieces, self._messages, shown)
            if pending[-1] == turns - 1:
                transcript = self._ending_in_answer(
                    text, [turn for turn in pending[:-1] if turn in whole], turns, shown
                )
            else:
                _require(
                    [piece for piece in self._pieces if piece.turn > pending[-1] and not piece.is_reasoning], shown
                )
                transcript = self._as_printed(text, [turn for turn in pending if turn in whole], turns, shown)
            if transcript.spans:
                transcripts.append(transcript)
            if (size := size + len(transcript.text)) > limits.CHAT_CHARACTERS:
                raise QtrainError(limits.TOO_MANY_EXAMPLES)
            if pending := [turn for turn in pending if turn not in transcript.spans]:
                turns = pending[-1] + 1

        unseen = [piece for piece in self._pieces if piece not in self._seen]
        _require([piece for piece in unseen if piece.turn <= trained[-1] and not piece.is_reasoning], {})
        for piece in unseen:
            note(_UNSEEN_ENDING if piece.turn > trained[-1] else _UNSEEN_REASONING)
        return transcripts[::-1]

    def _render(self, turns: int) -> str:
        try:
            return self._template.render(self._messages[:turns])
        except QtrainError as error:
            # Some templates take nothing short of a question, so the search starts at the first.
            first = next((turn for turn, message in enumerate(self._messages) if message["role"] == "user"), 0)
            turn = bisect.bisect(
                range(turns - 1),
                False,
                first,
                key=lambda last: not self._template.try_render(self._messages[: last + 1]),
            )
            if turn == first and first and self._template.try_render([self._messages[first]]):
                turn = 0
            raise QtrainError(f"{error} (at {name_of_turn(self._messages, min(turn, turns - 1))})") from error

    def _as_printed(self, text: str, trained: list[int], turns: int, shown: Shown) -> Transcript:
        if trained:
            self._seen.update(shown)
        return Transcript(*self._finder.spans(Chat(self._messages[:turns], trained), text))

    def _ending_in_answer(self, text: str, earlier_trained: list[int], turns: int, shown: Shown) -> Transcript:
        *earlier, answer = self._messages[:turns]
        last = turns - 1
        prompt = self._template.render(earlier, ask=True) if earlier else ""
        own = [piece for piece in self._pieces if piece.turn == last]
        thoughts = [piece for piece in own if piece.is_reasoning]
        lost_thoughts = any(piece not in shown for piece in thoughts)
        continues = text.startswith(prompt)
        if opens_reasoning(prompt):
            needs_block = lost_thoughts or not continues
        else:
            needs_block = lost_thoughts and self._habits.has_think_tags and not closes_reasoning(prompt)
        _require([piece for piece in own if not (needs_block and piece.is_reasoning)], shown)

        trained = [*earlier_trained, last]
        if continues and not needs_block:
            return self._as_printed(text, trained, turns, shown)
        asked = self._pieces.shown(last, ask=True) if earlier else {}
        # Without a generation prompt there is no opening to follow, and reasoning cannot follow one that rules it out.
        if not needs_block and asked.keys() <= shown.keys() and (thoughts or prompt == self._template.render(earlier)):
            return self._as_printed(text, trained, turns, shown)
        self._seen.update(asked, own)
        return self._after_prompt(prompt, Chat([*earlier, answer], trained), needs_block)

    def _after_prompt(self, prompt: str, chat: Chat, needs_block: bool) -> Transcript:
        """The prompt, and then the last turn as the template prints it."""
        *earlier, answer = chat.messages
        block, heading = "", self._finder.heading(earlier)
        if needs_block:
            if heading.startswith(prompt) and not opens_reasoning(prompt):  # a prompt may stop short of the heading
                prompt += heading[len(prompt) :].partition(reasoning.OPEN)[0]
            block, answer = self._reasoning_block(prompt, answer)
        messages = [*earlier, answer]
        text, spans = self._finder.spans(Chat(messages, chat.trained_turns), self._template.render(messages))
        start = shared_length(heading if needs_block else heading.removesuffix(self._habits.lead_in), text)
        end = len(prompt) + len(block) + spans.pop(len(earlier))[-1][1] - start
        alike = shared_length(prompt, text)
        spans = {turn: own for turn, own in spans.items() if own[-1][1] <= alike}
        return Transcript(prompt + block + text[start:], spans | {len(earlier): [(len(prompt), end)]})

    def _reasoning_block(self, prompt: str, answer: Message) -> tuple[str, Message]:
        """What the model writes before the answer's words, and the answer without it."""
        if reasoning.KEY not in answer:
            _, closed, gap = self._habits.answer_heading.partition(reasoning.CLOSE)
            return reasoning.CLOSE + (gap if closed else "\n\n"), answer
        thought, words = reasoning.spaced(answer)
        thought = thought.lstrip() if opens_reasoning(prompt) else reasoning.OPEN + thought
        gap = words[: len(words) - len(words.lstrip())]
        return thought + reasoning.CLOSE + gap, reasoning.without(answer) | {"content": words.lstrip()}


def _unread_key(template: ChatTemplate, messages: list[Message]) -> str | None:
    """The first without which the text is the same."""
    for key in dict.fromkeys(key for message in messages for key in other_keys(message)):
        bare = [{name: value for name, value in message.items() if name != key} for message in messages]
        if template.try_render(bare) == template.try_render(messages):
            return key
    return None


def _require(pieces: list[Piece], shown: Shown) -> None:
    if lost := next((piece for piece in pieces if piece not in shown), None):
        other_way = ", write it in the answer between <think> and </think>," if lost.is_reasoning else ","
        raise QtrainError(
            f"the chat template does not print {lost.name}; pass a --chat_template that does{other_way} or remove it"
        )

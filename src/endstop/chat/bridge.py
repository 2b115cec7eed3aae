"""Continuing a chat after an assistant's turn, keeping that turn's sampled ids exactly.

Rendering the chat again would not keep them: templates trim, reformat and drop reasoning, and text
need not encode to the ids that it came from. So the chat is rendered with a stand-in for the turn,
and what follows the stand-in is put after the sampled ids.
"""

import re
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, repeat
from typing import TYPE_CHECKING, NamedTuple

from endstop.chat.control_tokens import ControlTokens
from endstop.chat.families import UNKNOWN
from endstop.chat.family import Family
from endstop.chat.messages import Neutral, neutral_messages, results_after, with_arguments
from endstop.chat.parser import parse_text
from endstop.chat.template import Chat, Rendering, Template
from endstop.chat.traits import TRIAL_TOOL
from endstop.contract.errors import PromptError

if TYPE_CHECKING:
    from endstop.checkpoint import Checkpoint

_USER = {"role": "user", "content": "Hi"}
_REPLY = {"role": "assistant", "content": "Hello"}
_JSON_TO_ITS_END = re.compile(r"[^<\[]*[\]}]")  # from inside a call's last string


class MovedMessageError(PromptError):
    """The template would put a new message before a sampled turn."""


class Sequel(NamedTuple):
    """What a template writes after the last thing that the assistant said."""

    said_last: str  # a call's closer, or nothing
    layout: str  # between that and the end of the turn
    rest: Rendering  # from the token that ends the turn


class Bridge:
    """Finds what follows a turn."""

    def __init__(
        self, checkpoint: "Checkpoint", template: Template, family: Family, control: ControlTokens
    ) -> None:
        self._checkpoint, self._template = checkpoint, template
        self._family, self._control = family, control

    def ids_after(
        self, sampled: Sequence[int], sequel: Sequel, encode: Callable[[Rendering], list[int]]
    ) -> list[int]:
        """`sampled` may end on any EOS id, on a stop or on its limit."""
        last, ending = sampled[-1], self._first_token(sequel.rest.text)
        is_eos = last in self._checkpoint.eos_token_ids
        # An EOS has closed the turn, even if the template would close it with another token.
        is_closed = is_eos and ending in self._closers and last != self._results_opener
        if last == ending or is_closed:
            return encode(sequel.rest)[1:]
        said = self._checkpoint.text_of(sampled[-len(sequel.said_last + sequel.layout) * 4 - 1 :])
        for done in range(len(sequel.layout), -1, -1):
            if not is_eos and said.endswith(sequel.said_last + sequel.layout[:done]):
                return encode(sequel.rest._replace(text=sequel.layout[done:] + sequel.rest.text))
        return encode(sequel.rest)

    def sequel(self, chat: Chat, turn: int, warns: bool = True) -> Sequel:
        """After the assistant's message number `turn`."""
        mark, traits = f"m{uuid.uuid4().hex}", self._template.traits
        results, calls = results_after(chat.messages, turn), chat.messages[turn].get("tool_calls")
        if results and not (calls or traits.takes_results_without_calls):
            results = [{"tool_call_id": f"call_{n}"} | each for n, each in enumerate(results)]
            calls, after = self._calls_for(results, chat.messages[turn]["content"]), turn + 1
            messages = [*chat.messages[:after], *results, *chat.messages[after + len(results) :]]
            chat = chat._replace(messages=messages)
        stand_ins: list[Neutral] = [{"role": "assistant", "content": mark}]
        if calls and traits.with_a_call and self._family.name != UNKNOWN.name:
            calls = calls[:1] if traits.takes_one_call else calls
            marked = [with_arguments(call, {}) for call in calls[:-1]]
            marked.append(with_arguments(calls[-1], {"word": mark}))
            with_calls = {"role": "assistant", "content": "", "tool_calls": marked}
            stand_ins = [with_calls] if results else [with_calls, *stand_ins]
        elif results and not traits.takes_results_without_calls:
            raise PromptError(
                "The format of this model's tool calls is unknown, so their results cannot be put "
                "after a sampled turn. Name its family or describe it, as chat_format."
            )
        for stand_in in stand_ins[:-1]:
            with suppress(PromptError):  # it may refuse calls that have no results
                return self._after(chat, turn, stand_in, mark, warns)
        return self._after(chat, turn, stand_ins[-1], mark, warns)

    def without_closer(self, rest: str) -> str:
        """The text that opens the next turns, less a first token that a model may have sampled."""
        return rest.removeprefix(
            next((each for each in self._endings if rest.startswith(each)), "")
        )

    def without_last_closer(self, turn: str) -> str:
        return turn.removesuffix(next((each for each in self._endings if turn.endswith(each)), ""))

    @cached_property
    def _endings(self) -> list[str]:
        ids = self._closers | self._checkpoint.eos_token_ids
        return [text for text, token in self._control.ids.items() if token in ids]

    @cached_property
    def end_marker(self) -> int | None:
        """The token that ends a turn. With no closer of its own, as in GLM, it opens the next."""
        return self._ending([_REPLY]) if self._has_closer else self._ending([_REPLY, _USER])

    @cached_property
    def call_end_marker(self) -> int | None:
        """The same for a turn with a call."""
        if not self._template.traits.with_a_call:
            return None
        call = {"function": {"name": "look_up", "arguments": {}}}
        ending = self._ending(
            [_REPLY | {"tool_calls": [call]}, {"role": "tool", "content": "Found"}]
        )
        # A template that leaves the turn's closer out shows nothing of what a model does.
        is_sampled = not self._has_closer or ending in (self._results_opener, *self._closers)
        return ending if is_sampled or self._family.calls.header_end else None

    def _calls_for(self, results: Sequence[Neutral], content: str) -> list[Neutral]:
        """Where the model's attempts failed, and are answered all the same."""
        attempts = parse_text(self._family, content, None).attempts
        names = chain((each.name for each in attempts), repeat(None))
        return [
            {
                "id": result["tool_call_id"],
                "type": "function",
                "function": {"name": str(result.get("name") or name or "unknown")},
            }
            for result, name in zip(results, names, strict=False)
        ]

    def _after(self, chat: Chat, turn: int, stand_in: Neutral, mark: str, warns: bool) -> Sequel:
        messages = [*chat.messages[:turn], stand_in, *chat.messages[turn + 1 :]]
        chat, new_from = chat._replace(messages=messages), turn + 1 if warns else len(messages)
        whole = self._template.render(chat, new_from)
        if whole.text.count(mark) != 1:
            raise PromptError("The chat template drops or repeats assistant turns. Use another.")
        self._check_order(chat, turn, mark)
        self._template.warn_of_losses(chat, whole, new_from)
        text, calls, said_last = whole.text.partition(mark)[2], self._family.calls, ""
        if "tool_calls" in stand_in:
            said_last, json_end = calls.closer, _JSON_TO_ITS_END.match(text)
            if not (said_last in text if said_last else json_end):
                raise PromptError(
                    f"The chat template's calls are not those of {self._family.name}."
                )
            text = (
                text.partition(said_last)[2]
                if said_last or not json_end
                else text[json_end.end() :]
            )
        section_closer = re.escape(calls.section[1] if said_last else "")
        layout = re.match(rf"\s*(?:{section_closer})?\s*", text)
        assert layout
        if not said_last and self._first_token(text[layout.end() :]) is None:
            return Sequel("", "", whole._replace(text=text))
        return Sequel(said_last, layout[0], whole._replace(text=text[layout.end() :]))

    def _check_order(self, chat: Chat, turn: int, mark: str) -> None:
        """DeepSeek's templates gather every system message at the start."""
        tag, later = f"s{uuid.uuid4().hex}", chat.messages[turn + 1 :]
        tagged = [
            m | {"content": tag} if m["role"] in ("system", "developer") else m for m in later
        ]
        if tagged != later:
            chat = chat._replace(messages=[*chat.messages[: turn + 1], *tagged])
            if tag in self._template.render(chat, len(chat.messages)).text.partition(mark)[0]:
                raise MovedMessageError(
                    "This chat template moves a later system message to the start, so that cannot "
                    "follow a turn's sampled ids. Send it as a user's message."
                )

    @cached_property
    def _has_closer(self) -> bool:
        sequel = self._trial([_REPLY])
        return bool(sequel and sequel.rest.text.strip())

    @cached_property
    def _closers(self) -> set[int | None]:
        """The tokens that close a turn, as against those that open the next role's."""
        if not self._has_closer:
            return set()
        found = {self._ending([_REPLY]), self._ending([_REPLY, _USER])}
        return {*found, *self._checkpoint.eos_token_ids} - {None, self._results_opener}

    @property
    def _results_opener(self) -> int | None:
        return self._control.ids.get(self._family.results_opener)

    def _ending(self, messages: Sequence[Neutral]) -> int | None:
        sequel = self._trial(messages)
        return self._first_token(sequel.rest.text) if sequel else None

    def _trial(self, messages: Sequence[Neutral]) -> Sequel | None:
        tools = [TRIAL_TOOL] if "tool_calls" in messages[0] else []
        chat = Chat(neutral_messages([_USER, *messages]), tools, {"add_generation_prompt": False})
        with suppress(PromptError):
            return self.sequel(chat, 1, warns=False)
        return None

    def _first_token(self, text: str) -> int | None:
        """The control token that the text begins with."""
        found = self._control.pattern.match(text)
        return self._control.ids[found[0]] if found else None

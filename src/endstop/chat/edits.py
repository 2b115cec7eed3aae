"""Whether a client has edited a history since its token ids were made.

The ids' text is taken apart from the end: a turn that reads as its message, then what the template
puts between two turns, and so on back to a prompt that the template gives as it is.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from endstop.chat.format import ChatFormat
from endstop.chat.messages import RECORDED_IDS, Neutral, results_after
from endstop.chat.parser import parse_text
from endstop.chat.syntax import Mode
from endstop.chat.template import Chat
from endstop.chat.tools import parameters_by_name
from endstop.contract.errors import PromptError

_LONGEST_CUT = 128  # characters that a stop, with the rest of its token, may take from a message
_FEW_MESSAGES = 16


class _Said(NamedTuple):
    """A turn without its markers."""

    reasoning: str
    content: str
    calls: list[tuple[Any, Any]]


class EditCheck:
    """`given` is the messages as they came, and `stops` the request's stop strings."""

    def __init__(
        self,
        chat_format: ChatFormat,
        chat: Chat,
        given: Sequence[Mapping[str, Any]],
        stops: Sequence[str],
    ) -> None:
        self._format, self._given, self._tools = chat_format, given, parameters_by_name(chat.tools)
        self._stops = tuple(filter(None, map(self._bare, stops)))
        self._chat = chat._replace(arguments=chat.lasting_arguments, escapes=False)
        self._messages = chat.messages
        self._turns = [n for n, each in enumerate(chat.messages) if each["role"] == "assistant"]
        with_results = (n for n in self._turns if results_after(chat.messages, n))
        self._first_with_results = next(with_results, len(chat.messages))

    def is_spelled_by(self, text: str, last: int) -> bool:
        """Whether the text is the chat through message `last`, which is an assistant's."""
        end, turns = len(text), self._turns[: self._turns.index(last) + 1]
        starts: dict[int, int] = {}  # of the turns that read as their messages
        while turns:
            turn = turns.pop()
            before = self._between(turns[-1], turn, text, end) if turns else None
            before = before or self._as_a_prompt(turn, text, end)
            if before is None or not self._reads_as(turn, text, before.stop, end, turn == last):
                break
            if before.start == 0:
                return True
            starts[turn], end = before.stop, before.start
        # A prompt that was rendered anew, with old reasoning dropped, need not come apart.
        found = {min(starts), max(starts)} if starts else set()
        return any(text[: starts[turn]] == self._prompt_of(turn) for turn in found)

    def _between(self, previous: int, turn: int, text: str, end: int) -> slice | None:
        """Where the text stands that the template puts between these two turns."""
        bridging = self._format.bridging
        for before in self._contexts(previous):
            chat = self._chat._replace(messages=[*before, *self._messages[previous:turn]])
            try:
                rest = bridging.sequel(chat, len(before), warns=False).rest.plain
            except PromptError:
                continue
            between = bridging.without_closer(rest)
            if between and (found := text.rfind(between, 1, end)) >= 0:
                return slice(found, found + len(between))
        return None

    def _contexts(self, turn: int) -> list[Sequence[Neutral]]:
        """Ever more of the messages before a turn. All of them each time would be quadratic."""
        messages, first = self._messages, self._first_with_results
        if turn < _FEW_MESSAGES:
            return [messages[:turn]]
        few: list[Neutral] = [{"role": "user", "content": "Hi"}]
        if first < turn:  # DeepSeek-R1's template marks the first results of all
            few += [messages[first], *results_after(messages, first)]
        return [few, messages[:turn]]

    def _as_a_prompt(self, turn: int, text: str, end: int) -> slice | None:
        prompt = self._prompt_of(turn)
        return slice(0, len(prompt)) if prompt and text.startswith(prompt, 0, end) else None

    def _prompt_of(self, turn: int) -> str | None:
        chat = self._chat._replace(messages=self._messages[:turn])
        try:
            return self._format.template.render(chat, new_from=turn).plain
        except PromptError:
            return None

    def _reads_as(self, turn: int, text: str, start: int, end: int, is_last: bool) -> bool:
        """A client may drop reasoning, keep it inline, or write arguments in other JSON."""
        message, form = self._messages[turn], self._format.family.reasoning
        is_open = text[max(0, start - 256) : start].rstrip().endswith(form.opener.strip())
        sampled = self._said(self._format.bridging.without_last_closer(text[start:end]), is_open)
        is_inline = form.closer in message["content"] and "reasoning_content" not in message
        sent = self._said(message["content"], is_open and is_inline)
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [(each["name"], each["arguments"]) for each in functions] + sent.calls
        if calls != sampled.calls or _booleans(calls) != _booleans(sampled.calls):
            return False
        thought = self._bare(message.get("reasoning_content", "")) + sent.reasoning
        pairs = [(thought + sent.content, sampled.reasoning + sampled.content)]
        if not thought or not (sampled.reasoning or is_last):  # templates drop old reasoning too
            pairs.append((sent.content, sampled.content))
        return any(
            whole.startswith(part) and self._may_be_cut(turn, whole[len(part) :].lstrip())
            for part, whole in pairs
        )

    def _may_be_cut(self, turn: int, rest: str) -> bool:
        """Whether a stop may have taken this from the end of the message."""
        if not rest or rest.startswith(self._stops):
            return True
        match self._given[turn].get(RECORDED_IDS[1]):
            case [*_, int(last)] if last not in self._format.checkpoint.eos_token_ids:
                return len(rest) <= _LONGEST_CUT
        return False

    def _said(self, text: str, is_open: bool) -> _Said:
        mode: Mode = "reasoning" if is_open else "start"
        for family in dict.fromkeys([self._format.family, self._format.forced_family]):
            message = parse_text(family, text, self._tools, mode)
            if message.attempts:
                break
        calls = [(call.name, call.arguments) for call in message.tool_calls]
        return _Said(self._bare(message.reasoning), self._bare(message.content), calls)

    def _bare(self, text: str) -> str:
        form = self._format.family.reasoning
        text = text.replace(form.opener.strip(), "").replace(form.closer, "")
        return self._format.control.pattern.sub("", text).strip()


def _booleans(value: Any) -> Any:
    """Where they stand, since to Python True equals 1."""
    if isinstance(value, dict):
        return {key: _booleans(each) for key, each in value.items()}
    return [*map(_booleans, value)] if isinstance(value, list | tuple) else isinstance(value, bool)

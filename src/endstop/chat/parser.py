"""Splits marked text into reasoning, content and tool calls, however it arrives.

Each character is looked at once. Whitespace next to a marker is layout and is dropped; no other
text is. transformers' `ResponseParser` is not used for this: it raises on a failed call, and its
state cannot be handed to a client between chunks.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

from endstop.chat.calls import RECIPIENT, CallError, Parameters
from endstop.chat.family import Family
from endstop.chat.marked_text import escaped, unmarked
from endstop.chat.syntax import BARE_CALL, Mode, Syntax, Watch, syntax_of
from endstop.contract.message import CallStatus, Message, ToolCall
from endstop.contract.reasoning import MAX_LEADING_WHITESPACE

_Field = Literal["reasoning", "content"]
_SPACES = re.compile(r"[ \t\r\n]*")


@dataclass(slots=True)
class ParserState:
    """All that a parser carries from one piece of text to the next. It fits in JSON."""

    mode: Mode = "start"
    reads_reasoning: bool = True
    most_calls: int | None = None  # 0 if calls are not read
    pending: str = ""  # a tail that may be the start of a marker
    held: list[str] = field(default_factory=list)  # layout that may be dropped, or a call so far
    before_call: str = ""  # the layout, which is content again if the call fails
    after_marker: bool = False  # whether whitespace that comes now is layout
    depth: int = 0  # of a call's brackets
    calls: int = 0
    written: list[_Field] = field(default_factory=list)


class Parser:
    """`tools` is None if the tools are not known, and then any name is taken."""

    def __init__(self, syntax: Syntax, state: ParserState, tools: Parameters | None) -> None:
        self._syntax, self.state, self._tools = syntax, state, tools
        self._knows_strings = True
        self._parts: dict[_Field, list[str]] = {"reasoning": [], "content": []}
        self._attempts: list[ToolCall] = []

    def feed(self, text: str) -> None:
        state = self.state
        text, place, state.pending = state.pending + text, 0, ""
        while place < len(text):
            watch = self._syntax.watches[state.calls != state.most_calls][state.mode]
            if state.mode in ("start", "boundary"):
                place = self._at_a_boundary(text, place, watch)
            elif found := watch.pattern.search(text, place):
                self._on_text(text[place : found.start()])
                self._on_marker(found[0])
                place = found.end()
            else:
                decided = watch.undecided_from(text, place)
                self._on_text(text[place:decided])
                state.pending, place = text[decided:], len(text)

    def finish(self, stop: str | None) -> None:
        """`stop` is the text that ended the output, or None if it was cut off."""
        state = self.state
        while state.pending and state.mode in ("start", "boundary"):
            self._leave_boundary()
            self.feed("")
        pending, state.pending = state.pending, ""
        self._on_text(pending)
        raw, closer = "".join(state.held), self._syntax.closer
        if state.mode == "string" and stop is not None and closer and closer in raw:
            # A string was never closed, so the closer was not part of it after all.
            self._knows_strings, state.mode, state.held = False, "call", state.held[:1]
            self.feed(raw[len(state.held[0]) :])
            self.finish(stop)
        elif state.mode in ("call", "string"):
            self._end_call("", is_whole=bool(closer and stop and stop.strip() == unmarked(closer)))
        elif state.mode == "header" and RECIPIENT.search(raw):
            self._fail(raw, CallError("unclosed_block"))
        elif state.mode == "call in reasoning" and stop is not None and self._holds_a_call(stop):
            state.mode, state.held = "content", []
            self.feed(raw)
            self.finish(stop)
        elif state.mode != "header":
            self._parts["reasoning" if "reasoning" in state.mode else "content"].append(raw)
        state.held = []

    def take(self) -> Message:
        """What has been found since the last time."""
        reasoning, content = (unmarked("".join(each)) for each in self._parts.values())
        message = Message(reasoning=reasoning, content=content, attempts=self._attempts)
        self._parts, self._attempts = {"reasoning": [], "content": []}, []
        return message

    def _at_a_boundary(self, text: str, place: int, watch: Watch) -> int:
        """Here a marker counts only if nothing but whitespace comes before it."""
        state, spaces = self.state, _SPACES.match(text, place)
        assert spaces
        state.held += [spaces[0]] if spaces[0] and not state.after_marker else []
        place = spaces.end()
        if state.mode == "start" and (
            not state.reads_reasoning or sum(map(len, state.held)) > MAX_LEADING_WHITESPACE
        ):
            state.mode = "boundary"
        elif found := watch.pattern.match(text, place):
            self._on_marker(found[0])
            return found.end()
        elif watch.undecided_from(text, place) == place:
            state.pending = text[place:]
            return len(text)
        else:
            self._leave_boundary()
        return place

    def _leave_boundary(self) -> None:
        self.state.mode = "boundary" if self.state.mode == "start" else "content"

    def _on_text(self, text: str) -> None:
        if self.state.mode in ("reasoning", "content"):
            self._say("reasoning" if self.state.mode == "reasoning" else "content", text)
        elif text:
            self.state.held.append(text)

    def _say(self, name: _Field, text: str) -> None:
        state, output = self.state, self._parts[name]
        if state.after_marker:
            text = text.lstrip()
            state.after_marker = not text
        may_meet_a_marker = name == "reasoning" or state.calls != state.most_calls
        words = text.rstrip() if may_meet_a_marker or self._syntax.message_end else text
        if words:
            output += (*state.held, words)
            state.held = []
            state.written += [] if name in state.written else [name]
        if len(words) < len(text):
            state.held.append(text[len(words) :])

    def _on_marker(self, marker: str) -> None:
        state, syntax = self.state, self._syntax
        match state.mode:
            case "start":
                self._enter("reasoning")
            case "reasoning" | "call in reasoning" if marker == syntax.reasoning_closer:
                if state.mode == "call in reasoning":
                    self._parts["reasoning"].append("".join(state.held).rstrip())
                self._enter("boundary")
            case "reasoning":
                state.mode, state.held = "call in reasoning", [*state.held, marker]
            case "boundary" if syntax.header_end:
                state.mode, state.held = "header", [marker]
            case "header":
                self._after_header("".join([*state.held, marker]))
            case "content" if marker == syntax.message_end:
                if not state.reads_reasoning and "reasoning" in state.written:
                    self._parts["content"].append(marker)  # it is left in the content as it came
                    state.written.remove("reasoning")
                self._enter("boundary")
            case "boundary" | "content":
                self._in_content(marker)
            case "call":
                self._in_call(marker)
            case "string":
                state.held.append(marker)
                state.mode = "call" if marker == syntax.string_closer else "string"

    def _enter(self, mode: Mode) -> None:
        self.state.mode, self.state.held, self.state.after_marker = mode, [], True

    def _in_content(self, marker: str) -> None:
        state, syntax = self.state, self._syntax
        if marker == syntax.section_opener:
            state.held.append(marker)
            state.after_marker = False
        elif marker == syntax.opener or marker == "{":
            self._begin_call([marker] if syntax.opener else ["", marker])
            state.depth = int(not syntax.opener)
        elif not (state.after_marker and state.calls):  # a section's end, or a separator
            state.mode = "content"
            self._say("content", marker)

    def _begin_call(self, held: list[str]) -> None:
        """The first of `held` is the opener."""
        state = self.state
        state.before_call, state.held = "".join(state.held), held
        state.mode, state.after_marker, state.depth = "call", False, 0

    def _after_header(self, header: str) -> None:
        state, reasoning = self.state, self._syntax.family.reasoning
        is_for_a_tool = RECIPIENT.search(header)
        is_reasoning = unmarked(header).endswith(reasoning.opener) and not is_for_a_tool
        name: _Field = "reasoning" if is_reasoning and state.reads_reasoning else "content"
        self._enter(name)
        if is_for_a_tool and state.calls != state.most_calls:
            self._begin_call(["", header])
        elif is_for_a_tool or (is_reasoning and not state.reads_reasoning):
            state.written += ["reasoning"] if is_reasoning else []
            self._say("content", header)
        elif name in state.written:
            state.held = ["\n"]  # between two messages' texts

    def _in_call(self, marker: str) -> None:
        state, syntax = self.state, self._syntax
        if marker == syntax.closer:
            self._end_call(marker, is_whole=True)
        elif marker in (syntax.opener, syntax.message_end):
            self._end_call("", is_whole=marker == syntax.message_end)
            state.mode = "content"
            self._on_marker(marker)
        else:
            state.held.append(marker)
            if marker == syntax.string_opener:
                state.mode = "string" if self._knows_strings else "call"
            else:
                state.depth += 1 if marker == syntax.brackets[0] else -1
                if state.depth <= 0:
                    self._end_call("", is_whole=True)

    def _end_call(self, closer: str, is_whole: bool) -> None:
        state, calls = self.state, self._syntax.family.calls
        raw, body = "".join(state.held) + closer, "".join(state.held[1:])
        try:
            # Without its closer, nothing else shows that such a call has all of its arguments.
            if not is_whole and calls.pair and calls.bodies[0].rstrip().endswith("$arguments"):
                raise CallError("unclosed_block")
            found = self._syntax.reader.read(body, self._tools or {})
            if calls.is_bare and not self._is_meant_as_a_call(body, found[0].name):
                raise CallError("malformed_structure", found[0].name)
        except CallError as error:
            self._fail(raw, error if is_whole else CallError("unclosed_block", error.name))
            return
        for name, arguments, given_id in found:
            status: CallStatus = (
                "ok" if self._tools is None or name in self._tools else "unknown_tool"
            )
            self._attempts.append(
                ToolCall(
                    status=status, raw=unmarked(raw), name=name, arguments=arguments, id=given_id
                )
            )
        state.calls += len(found)
        state.most_calls = state.most_calls and max(state.most_calls, state.calls)
        self._enter("boundary")

    def _fail(self, raw: str, error: CallError) -> None:
        state, is_bare = self.state, self._syntax.family.calls.is_bare
        if not is_bare or self._is_meant_as_a_call(raw, error.name):
            self._attempts.append(ToolCall(status=error.status, raw=unmarked(raw), name=error.name))
        self._parts["content"] += (state.before_call, raw)
        state.mode, state.held, state.before_call = "content", [], ""

    def _is_meant_as_a_call(self, text: str, name: str | None) -> bool:
        """For JSON with no opener, which may as well be the answer."""
        names_a_tool = name in (self._tools or ()) or any(
            f'"{each}"' in text[:256] for each in self._tools or ()
        )
        has_arguments = '"parameters"' in text or '"arguments"' in text
        return bool(re.match(BARE_CALL, text)) and (names_a_tool or has_arguments)

    def _holds_a_call(self, stop: str) -> bool:
        trial = Parser(self._syntax, ParserState("content"), self._tools)
        trial.feed("".join(self.state.held))
        trial.finish(stop)
        return trial.state.calls > 0


def parse_text(
    family: Family, text: str, tools: Parameters | None, mode: Mode = "start", calls: bool = True
) -> Message:
    """A whole turn that ended by itself. It is plain text, so no marker matches by id."""
    syntax = syntax_of(family, frozenset())
    parser = Parser(syntax, ParserState(mode, most_calls=None if calls else 0), tools)
    parser.feed(escaped(text))
    parser.finish("")
    return parser.take()

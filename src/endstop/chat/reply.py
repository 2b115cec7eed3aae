"""From a sample's token ids to its message. Python, the server and derender all read through it."""

import codecs
import hashlib
from array import array
from collections import deque
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from endstop.chat import notices
from endstop.chat.calls import Parameters
from endstop.chat.marked_text import MARK, escaped, marked
from endstop.chat.parser import Parser, ParserState
from endstop.chat.syntax import syntax_of
from endstop.chat.tools import is_call_grammar, is_forced_call
from endstop.contract.errors import SettingError
from endstop.contract.message import Message
from endstop.contract.params import SamplingParams
from endstop.contract.stop_matcher import StopMatcher, StopState
from endstop.contract.support import Verdict

if TYPE_CHECKING:
    from endstop.chat.call_grammar import CallGrammar
    from endstop.chat.format import ChatFormat


@dataclass(slots=True)
class ReplyState:
    """A `ReplyStream`'s place. It fits in JSON, and grows only with a call that is unfinished."""

    parser: ParserState
    stops: StopState
    id_seed: str  # of its calls' ids
    is_forced: bool = False
    unread: list[int] = field(default_factory=list)  # tokens that a stop string may yet cut
    unfinished: str = ""  # the start of a character, in hex


@dataclass(frozen=True)
class ChatReplyReader:
    """How the samples of one request are read."""

    chat_format: "ChatFormat"
    prompt_token_ids: Sequence[int]
    params: SamplingParams
    tools: Parameters | None = None  # None: not known, as for a prompt of token ids
    is_chat: bool = False
    reads_reasoning: bool = True
    most_calls: int | None = None
    call_grammar: "CallGrammar | None" = None
    reply_id: str = ""  # if given, two replies to one prompt have other ids for their calls

    @property
    def verdicts(self) -> Sequence[Verdict]:
        return self.call_grammar.verdicts if self.call_grammar else ()

    @property
    def options(self) -> dict[str, Any]:
        return {"tools": self.tools, "is_chat": self.is_chat, "most_calls": self.most_calls}

    def validates(self, message: Message) -> bool:
        return self.call_grammar is None or self.call_grammar.validates(message)

    def stream(self, index: int) -> "ReplyStream":
        start = deepcopy(self._start)
        start.id_seed += f" {index}"
        return ReplyStream(self, start)

    @cached_property
    def _start(self) -> ReplyState:
        markers, params = self.chat_format.markers, self.params
        start = markers.of_prompt(self.prompt_token_ids, params)
        # A user's constraint on the whole output makes all of it the answer.
        is_all_answer = params.constraint and params.constraint_scope == "output"
        reads_reasoning = self.reads_reasoning and not (
            is_all_answer and not is_call_grammar(params.grammar)
        )
        parser = ParserState(reads_reasoning=reads_reasoning, most_calls=self.most_calls)
        if reads_reasoning and start.is_open:
            parser.mode, parser.after_marker = "reasoning", self._has_just_opened()
            begun = markers.reasoning.closer.encode()[: start.start.matched]
            parser.pending = begun.decode(errors="ignore")
        prompt = array("i", self.prompt_token_ids).tobytes()
        id_seed = hashlib.blake2b(prompt, digest_size=12).hexdigest() + self.reply_id
        is_forced = is_forced_call(params.grammar)
        return ReplyState(parser, StopState(reasoning=start.start), id_seed, is_forced)

    def _has_just_opened(self) -> bool:
        """After words of reasoning in the prompt, the output's first space is not layout."""
        opener = self.chat_format.markers.reasoning.opener.strip()
        last = self.prompt_token_ids[-len(opener.encode()) - 4 :]
        return self.chat_format.checkpoint.text_of(last).rstrip().endswith(opener)


class ReplyStream:
    """One sample's parser. It gives the message's text exactly as far as the stops let it."""

    def __init__(self, reader: ChatReplyReader, state: ReplyState) -> None:
        chat_format, params = reader.chat_format, reader.params
        self._vocabulary, self._state, self._tools = chat_format.checkpoint, state, reader.tools
        self._matcher = StopMatcher(self._vocabulary, params, state.stops)
        self._markers = {token: text for text, token in chat_format.markers.ids.items()}
        self._by_id = frozenset(chat_format.markers.ids_under(params))
        self._hidden = self._vocabulary.special_token_ids if params.skip_special_tokens else ()
        self._family = chat_format.forced_family if state.is_forced else chat_format.family
        self._parser = Parser(syntax_of(self._family, self._by_id), state.parser, reader.tools)
        try:
            self._unread, self._unfinished = deque(state.unread), bytes.fromhex(state.unfinished)
            self._unread_bytes = len(self._vocabulary.bytes_of(state.unread))
        except (ValueError, IndexError):
            raise SettingError("The saved state is not one that a reply's parser gave.") from None
        self._has_ended = state.stops.ended

    @property
    def calls(self) -> int:
        return self._state.parser.calls

    @property
    def state(self) -> ReplyState:
        parser = self._state.parser
        parser.held[1:] = ["".join(parser.held[1:])] if parser.held[1:] else []
        saved = {"unread": list(self._unread), "unfinished": self._unfinished.hex()}
        return replace(self._state, stops=self._matcher.state, **saved)  # type: ignore[arg-type]

    def feed(self, token_ids: Sequence[int], finish_reason: str | None = None) -> Message:
        """What these ids add to the message. The last ones come with the finish reason."""
        matcher, before = self._matcher, len(self._matcher.token_ids)
        if self._has_ended:
            return Message()
        matcher.feed(token_ids)
        if finish_reason:
            matcher.abort()
        taken = matcher.token_ids[before:]
        self._unread += taken
        self._unread_bytes += len(self._vocabulary.bytes_of(taken))
        return self._parse(self._released(), finish_reason)

    def feed_text(self, text: str, token_ids: Sequence[int], finish_reason: str | None) -> Message:
        """The same, where someone else has made the text of these ids."""
        self._matcher.feed(token_ids)
        return self._parse(marked(text, self._by_id), finish_reason)

    def _released(self) -> str:
        """The marked text of the tokens that no stop string can cut any more."""
        is_last, held = self._matcher.finish_reason is not None, self._matcher.held_bytes
        pieces, run = list[str](), [self._unfinished]
        while self._unread:
            data, free = self._vocabulary.token_bytes[self._unread[0]], self._unread_bytes - held
            if free < len(data) and not (is_last and free > 0):
                break
            token, self._unread_bytes = self._unread.popleft(), self._unread_bytes - len(data)
            marker = self._markers.get(token)
            if marker in self._by_id and free >= len(data):
                pieces += (escaped(b"".join(run).decode(errors="replace")), MARK, marker)
                run = []
            elif marker or token not in self._hidden:
                run.append(data[:free])
        data = b"".join(run)
        text, used = codecs.utf_8_decode(data, "replace", is_last)
        self._unfinished = data[used:]
        return "".join([*pieces, escaped(text)])

    def _parse(self, text: str, finish_reason: str | None) -> Message:
        matcher, number = self._matcher, self.calls
        self._parser.feed(text)
        if finish_reason or matcher.finish_reason:
            self._has_ended, stop = True, matcher.stop_reason or ""
            stop = stop if isinstance(stop, str) else self._vocabulary.text_of([stop])
            self._parser.finish(stop if "stop" in (finish_reason, matcher.finish_reason) else None)
        message = self._parser.take()
        for place, call in enumerate(message.attempts):
            if call.arguments is not None:
                message.attempts[place] = replace(call, id=call.id or self._call_id(number))
                self._check_types(call.arguments)
                number += 1
        return message

    def _call_id(self, number: int) -> str:
        """It comes from the prompt, so that every route gives the same one."""
        place = f"{self._state.id_seed} {number}".encode(errors="replace")
        return f"call_{hashlib.blake2b(place, digest_size=12).hexdigest()}"

    def _check_types(self, arguments: dict[str, object]) -> None:
        calls = self._family.calls
        is_guessed = self._tools is None and calls.pair and not calls.string_pair
        if is_guessed and not all(isinstance(each, str) for each in arguments.values()):
            notices.warn(
                "The types of a call's arguments were guessed, since its request had no tools. "
                "Give them, as in Request(token_ids, tools=...) or Conversation.request()."
            )

"""What the Responses API and Anthropic's share: one sample, whose reply is a list of blocks."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, model_validator

from endstop.checkpoint import Checkpoint
from endstop.contract.errors import PromptError, SettingError
from endstop.contract.message import Message, ToolCall
from endstop.contract.names import quote
from endstop.contract.params import SamplingParams, as_params
from endstop.contract.token_columns import TokenColumns
from endstop.server.bodies import SettingsBody
from endstop.server.choice_delta import ChoiceDelta
from endstop.server.render import Rendered
from endstop.server.reply_format import Encode, Event, ReplyFormat, ReplyHead

Kind = Literal["reasoning", "text"]


class Options(BaseModel):
    """An object inside a body. A key that it does not know is refused, unless that is null."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if type(given) is dict else given


def one_sample(settings: dict[str, Any], **spelled: Any) -> SamplingParams:
    """`spelled` are the settings that the dialect has its own fields for."""
    given = as_params({k: v for k, v in settings.items() if not (k == "logprobs" and v is False)})
    if given.n > 1:
        raise SettingError("This route gives one sample. For n, use /v1/chat/completions.")
    if given.logprobs is not None or given.prompt_logprobs is not None:
        raise SettingError("This route has no field logprobs or prompt_logprobs. Use a session.")
    for name, value in spelled.items():
        if value is not None and name in given.model_fields_set:
            raise SettingError(f"{name} is given twice. Give it once.")
    return as_params(given, n=1, **spelled)


def function_tool(tool: dict[str, Any], schema_key: str, *more_keys: str) -> dict[str, Any]:
    """In the shape that chat templates expect."""
    if not isinstance(tool.get("name"), str):
        raise PromptError(f"A tool needs a name: {quote(tool)}.")
    keys = {"name": "name", "description": "description", "parameters": schema_key}
    function = {ours: tool.get(theirs) for ours, theirs in keys.items()}
    function |= {key: tool[key] for key in ("strict", *more_keys) if tool.get(key)}
    return {"type": "function", "function": function}


def hosted_tool(tool: dict[str, Any]) -> SettingError:
    return SettingError(
        f"The tool type {quote(tool.get('type'))} is not supported: this server runs no hosted or "
        "built-in tools. Describe it as a function with a JSON schema."
    )


def not_text(place: str, part: Any) -> PromptError:
    kind = part.get("type") if isinstance(part, dict) else None
    what = f"a part of type {quote(kind)}" if kind else quote(part)
    return PromptError(
        f"{place} has {what}, which is not text. Images and files are not supported."
    )


class BlockFormat(ReplyFormat):
    """Reasoning and text are streamed as they come, and the calls after them."""

    is_chat = True

    def __init__(
        self, body: SettingsBody, rendered: Rendered, checkpoint: Checkpoint, head: ReplyHead
    ) -> None:
        self._rendered, self._checkpoint, self._head = rendered, checkpoint, head
        self._shows_ids, self._shows_reasoning = body.return_token_ids, body.include_reasoning
        self._shows_versions = body.return_weight_versions
        self.prompt_tokens = len(rendered.prompts[0])
        self._columns, self._calls = TokenColumns([]), list[ToolCall]()
        self._inserted: list[int] = []
        self._blocks: list[dict[str, Any]] = []  # those that are closed
        self._open: Kind | None = None
        self._pieces: list[str] = []  # of the open block

    @abstractmethod
    def _reply(self, last: ChoiceDelta | None) -> dict[str, Any]:
        """The whole reply or, without `last`, the reply that has yet to end."""

    @abstractmethod
    def _begun(self) -> Iterator[Event]: ...

    @abstractmethod
    def _opened(self, kind: Kind) -> Iterator[Event]: ...

    @abstractmethod
    def _grown(self, kind: Kind, text: str) -> Iterator[Event]: ...

    @abstractmethod
    def _closed(self, kind: Kind, text: str, last: ChoiceDelta | None) -> Iterator[Event]:
        """It also adds the block. `last` is given if the reply ends here."""

    @abstractmethod
    def _called(self, call: ToolCall) -> Iterator[Event]:
        """It also adds the block."""

    @abstractmethod
    def _ended(self, last: ChoiceDelta) -> Iterator[Event]: ...

    def whole(self, deltas: Iterable[ChoiceDelta]) -> dict[str, Any]:
        [delta] = deltas
        list(self._blocks_of(delta))
        return self._reply(delta)

    def events(self, delta: ChoiceDelta, encode: Encode) -> bytes:
        events = [] if self._columns.token_ids else [*self._begun()]
        events += self._blocks_of(delta)
        events += self._ended(delta) if delta.finish_reason else ()
        return self._framed(events, encode)

    def ending(self, encode: Encode) -> bytes:
        return b""

    def _framed(self, events: Iterable[Event], encode: Encode) -> bytes:
        return b"".join(
            b"event: %s\ndata: %s\n\n" % (e["type"].encode(), encode(e)) for e in events
        )

    def _blocks_of(self, delta: ChoiceDelta) -> Iterator[Event]:
        message = delta.message or Message()
        self._columns.extend(delta.columns)
        self.completion_tokens += len(delta.token_ids)
        self._calls += message.attempts
        self._inserted += delta.details.get("inserted", ())
        if message.reasoning and self._shows_reasoning is not False:
            yield from self._add("reasoning", message.reasoning)
        if message.content:
            yield from self._add("text", message.content)
        if delta.finish_reason:
            calls = Message(attempts=self._calls).tool_calls
            # Agents take a reply with neither for a reason to ask again.
            if not calls and (delta.finish_reason == "stop" or self._open is None):
                yield from self._add("text", "")
            yield from self._close(None if calls else delta)
            for call in calls:
                yield from self._called(call)

    def _add(self, kind: Kind, text: str) -> Iterator[Event]:
        if kind != self._open:
            yield from self._close(None)
            self._open = kind
            yield from self._opened(kind)
        if text:
            self._pieces.append(text)
            yield from self._grown(kind, text)

    def _close(self, last: ChoiceDelta | None) -> Iterator[Event]:
        if self._open:
            yield from self._closed(self._open, "".join(self._pieces), last)
        self._open, self._pieces = None, []

    def _own_fields(self, last: ChoiceDelta) -> dict[str, Any]:
        """What the dialect has no place for."""
        own = {"finish_reason": last.finish_reason, "stop_reason": last.stop_reason, **last.details}
        if "inserted" in own:
            own["inserted"] = self._inserted
        if failed := Message(attempts=self._calls).failed_calls:
            own["failed_tool_calls"] = [{"raw": each.raw, "status": each.status} for each in failed]
        if self._rendered.warnings:
            own["warnings"] = self._rendered.warnings
        if self._shows_ids:
            own["prompt_token_ids"] = self._rendered.prompts[0]
            own["token_ids"] = self._columns.token_ids
        if self._shows_versions:
            own["weight_versions"] = last.version_ranges_at_end
        return {"endstop": own}

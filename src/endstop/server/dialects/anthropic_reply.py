"""The reply of /v1/messages, and the events of its stream."""

from collections.abc import Iterator
from typing import Any

from endstop.checkpoint import Checkpoint
from endstop.contract.message import Message, ToolCall
from endstop.server.choice_delta import ChoiceDelta
from endstop.server.dialects.anthropic import MessagesBody
from endstop.server.dialects.blocks import BlockFormat, Kind
from endstop.server.encoding import encoded
from endstop.server.errors import Shape, error_body
from endstop.server.render import Rendered
from endstop.server.reply_format import Event, ReplyHead

_TYPES = {"reasoning": "thinking", "text": "text"}


class MessagesReply(BlockFormat):
    """Each block is a content block."""

    def __init__(
        self, body: MessagesBody, rendered: Rendered, checkpoint: Checkpoint, head: ReplyHead
    ) -> None:
        super().__init__(body, rendered, checkpoint, head)
        if body.thinking and body.thinking.display == "omitted":
            self._shows_reasoning = False

    def failure(self, error: Exception) -> bytes:
        return self._framed([error_body(error, Shape.ANTHROPIC)], encoded)

    def _reply(self, last: ChoiceDelta | None) -> dict[str, Any]:
        reply = {
            "id": self._head.reply_id,
            "type": "message",
            "role": "assistant",
            "model": self._head.model,
            "content": self._blocks[:],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }
        return reply | self._stop(last) | self._own_fields(last) if last else reply

    def _begun(self) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._reply(None)}

    def _opened(self, kind: Kind) -> Iterator[Event]:
        yield self._event("start", content_block=_block(kind, "", signature=""))

    def _grown(self, kind: Kind, text: str) -> Iterator[Event]:
        yield self._event("delta", delta={"type": f"{_TYPES[kind]}_delta", _TYPES[kind]: text})

    def _closed(self, kind: Kind, text: str, last: ChoiceDelta | None) -> Iterator[Event]:
        # It is never checked, but clients drop reasoning that has none, and find theirs by it.
        signature = f"{self._head.reply_id}.{len(self._blocks)}"
        if kind == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": signature})
        yield self._event("stop")
        self._blocks.append(_block(kind, text, signature))

    def _called(self, call: ToolCall) -> Iterator[Event]:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        arguments = call.to_dict()["function"]["arguments"]
        yield self._event("start", content_block=block | {"input": {}})
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": arguments})
        yield self._event("stop")
        self._blocks.append(block)

    def _ended(self, last: ChoiceDelta) -> Iterator[Event]:
        told = {"delta": self._stop(last), "usage": self._usage()}
        yield {"type": "message_delta", **told, **self._own_fields(last)}
        yield {"type": "message_stop"}

    def _event(self, stage: str, **fields: Any) -> Event:
        return {"type": f"content_block_{stage}", "index": len(self._blocks), **fields}

    def _usage(self) -> dict[str, int]:
        return {"input_tokens": self.prompt_tokens, "output_tokens": self.completion_tokens}

    def _stop(self, last: ChoiceDelta) -> dict[str, Any]:
        reason, sequence = "end_turn", None
        if last.finish_reason != "stop":
            asked = self._rendered.params.max_tokens
            is_short = last.finish_reason == "length" and self.completion_tokens != asked
            reason = "model_context_window_exceeded" if is_short else "max_tokens"
        elif Message(attempts=self._calls).tool_calls:
            reason = "tool_use"
        elif isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        return {"stop_reason": reason, "stop_sequence": sequence}


def _block(kind: Kind, text: str, signature: str) -> dict[str, Any]:
    block = {"type": _TYPES[kind], _TYPES[kind]: text}
    return block | {"signature": signature} if kind == "reasoning" else block

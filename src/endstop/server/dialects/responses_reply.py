"""The reply of /v1/responses, and the events of its stream."""

import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from endstop.checkpoint import Checkpoint
from endstop.contract.message import ToolCall
from endstop.contract.reasoning import Phase
from endstop.server.choice_delta import ChoiceDelta
from endstop.server.dialects.blocks import BlockFormat, Kind
from endstop.server.dialects.responses import ResponsesBody
from endstop.server.encoding import encoded
from endstop.server.errors import Shape, error_body
from endstop.server.render import Rendered
from endstop.server.replies import TokenNames
from endstop.server.reply_format import Encode, Event, ReplyHead

_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponsesReply(BlockFormat):
    """Each block is an output item with one content part."""

    def __init__(
        self, body: ResponsesBody, rendered: Rendered, checkpoint: Checkpoint, head: ReplyHead
    ) -> None:
        super().__init__(body, rendered, checkpoint, head)
        self._body, self._numbers = body, count()
        self._names = TokenNames(checkpoint, bool(body.return_tokens_as_token_ids))
        # How many tokens' logprobs were in a delta, and in a closed item.
        self._streamed_logprobs = self._closed_logprobs = 0

    def failure(self, error: Exception) -> bytes:
        """The SDK raises on the first event, and other clients look for the second."""
        told = error_body(error, Shape.RESPONSES)["error"]
        problem = {"code": "server_error", "message": told["message"]}
        response = self._reply(None) | {"status": "failed", "error": problem}
        events = [{"type": "error", **problem, "param": None, "error": told}]
        return self._framed([*events, {"type": "response.failed", "response": response}], encoded)

    def _framed(self, events: Iterable[Event], encode: Encode) -> bytes:
        numbered = (event | {"sequence_number": next(self._numbers)} for event in events)
        return super()._framed(numbered, encode)

    def _reply(self, last: ChoiceDelta | None) -> dict[str, Any]:
        body, params = self._body, self._rendered.params
        echoed = {"instructions", "previous_response_id", "max_output_tokens", "top_logprobs"}
        reply = body.model_dump(include=echoed | {"reasoning", "metadata"}) | {
            "id": self._head.reply_id,
            "object": "response",
            "created_at": self._head.created,
            "model": self._head.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._blocks[:],
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "truncation": "disabled",
            "store": body.store is not False,
            "usage": None,
        }
        if last is None:
            return reply
        reply |= {"status": _status(last), "usage": self._usage()} | self._own_fields(last)
        if _status(last) == "completed":
            return reply | {"completed_at": int(time.time())}
        return reply | {"incomplete_details": {"reason": "max_output_tokens"}}

    def _begun(self) -> Iterator[Event]:
        yield {"type": "response.created", "response": self._reply(None)}
        yield {"type": "response.in_progress", "response": self._reply(None)}

    def _opened(self, kind: Kind) -> Iterator[Event]:
        yield self._item_event("added", self._item(kind, "in_progress", []))
        yield self._part_event(kind, "content_part.added", part=self._part(kind, "", []))

    def _grown(self, kind: Kind, text: str) -> Iterator[Event]:
        event = self._part_event(kind, f"{_PART_TYPES[kind]}.delta", delta=text)
        if kind == "text":
            event["logprobs"] = self._logprobs_from(self._streamed_logprobs)
            self._streamed_logprobs = self.completion_tokens
        yield event

    def _closed(self, kind: Kind, text: str, last: ChoiceDelta | None) -> Iterator[Event]:
        done, logprobs = self._part_event(kind, f"{_PART_TYPES[kind]}.done", text=text), []
        if kind == "text":
            logprobs = done["logprobs"] = self._logprobs_from(self._closed_logprobs)
            self._closed_logprobs = self.completion_tokens
        part = self._part(kind, text, logprobs)
        item = self._item(kind, _status(last) if last else "completed", [part])
        yield done
        yield self._part_event(kind, "content_part.done", part=part)
        yield self._item_event("done", item)
        self._blocks.append(item)

    def _called(self, call: ToolCall) -> Iterator[Event]:
        function, place = call.to_dict()["function"], self._place("call")
        item = {"type": "function_call", "id": place["item_id"], "call_id": call.id, **function}
        yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        kind = "response.function_call_arguments"
        yield {"type": f"{kind}.delta", **place, "delta": function["arguments"]}
        yield {"type": f"{kind}.done", **place, **function}
        yield self._item_event("done", item := item | {"status": "completed"})
        self._blocks.append(item)

    def _ended(self, last: ChoiceDelta) -> Iterator[Event]:
        yield {"type": f"response.{_status(last)}", "response": self._reply(last)}

    def _place(self, kind: str) -> dict[str, Any]:
        index, reply = len(self._blocks), self._head.reply_id.removeprefix("resp_")
        return {"item_id": f"{_ID_PREFIXES[kind]}_{reply}x{index}", "output_index": index}

    def _item(self, kind: Kind, status: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
        item = {"id": self._place(kind)["item_id"], "status": status, "content": parts}
        if kind == "text":
            return {"type": "message", "role": "assistant", **item}
        return {"type": "reasoning", "summary": [], **item}

    def _part(self, kind: Kind, text: str, logprobs: list[Any]) -> dict[str, Any]:
        part = {"type": _PART_TYPES[kind], "text": text}
        return part | {"annotations": [], "logprobs": logprobs} if kind == "text" else part

    def _item_event(self, stage: str, item: dict[str, Any]) -> Event:
        index = len(self._blocks)
        return {"type": f"response.output_item.{stage}", "output_index": index, "item": item}

    def _part_event(self, kind: Kind, name: str, **fields: Any) -> Event:
        return {"type": f"response.{name}", **self._place(kind), "content_index": 0, **fields}

    def _logprobs_from(self, start: int) -> list[dict[str, Any]]:
        return self._names.scored(self._columns.sliced(start)) if self._body.shows_logprobs else []

    def _usage(self) -> dict[str, Any]:
        """What an engine found in its prefix cache is not known here."""
        reasoning = self._checkpoint.markers.of_prompt(
            self._rendered.prompts[0], self._rendered.params
        )
        place, reasoning_tokens = reasoning.start, 0
        for count_so_far, token in enumerate(self._columns.token_ids, 1):
            if place.phase is Phase.ANSWER:
                break
            before, (place, _) = place, reasoning.reader.step(place, token)
            if Phase.REASONING in (before.phase, place.phase):
                reasoning_tokens = count_so_far
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }


def _status(last: ChoiceDelta) -> str:
    return "completed" if last.finish_reason == "stop" else "incomplete"

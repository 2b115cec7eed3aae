"""What `previous_response_id` finds outside a session: the newest histories, in memory."""

import json
import threading
from collections import OrderedDict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

from endstop.contract.completion import Completion
from endstop.contract.message import Message
from endstop.contract.names import quote
from endstop.off_loop import off_loop
from endstop.prepare import PreparedRequest
from endstop.server.chat_request import ChatRequest
from endstop.server.errors import HttpError
from endstop.server.generator import Parts, Source, completion_in

MAX_BYTES = 256 << 20
_BYTES_FOR_AN_ENTRY = 256  # beside its history


def history_through(request: ChatRequest, completion: Completion) -> list[dict[str, Any]]:
    return [*request.messages[request.instructions :], (completion.message or Message()).to_dict()]


def unknown_response(response_id: str, why: str) -> HttpError:
    message = f"Previous response {quote(response_id)} not found. {why} Send the whole input."
    return HttpError(400, message, "previous_response_not_found")


class StoredResponses:
    """Each has its whole history, so that dropping one never breaks another."""

    def __init__(self) -> None:
        self._histories: OrderedDict[str, str] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def history(self, response_id: str) -> list[dict[str, Any]]:
        with self._lock:
            if (text := self._histories.get(response_id)) is None:
                why = f"Outside a session, a server keeps its newest {MAX_BYTES >> 20} MiB of them."
                raise unknown_response(response_id, why)
            self._histories.move_to_end(response_id)
        return list(json.loads(text))

    def keep(self, response_id: str, request: ChatRequest, completion: Completion) -> None:
        text = json.dumps(history_through(request, completion))
        with self._lock:
            self._histories[response_id] = text
            self._bytes += len(text) + _BYTES_FOR_AN_ENTRY
            while self._bytes > MAX_BYTES:
                self._bytes -= len(self._histories.popitem(last=False)[1]) + _BYTES_FOR_AN_ENTRY


class Storing:
    """A `Source` that keeps its one sample's history before the reply ends."""

    def __init__(
        self, source: Source, stored: StoredResponses, response_id: str, request: ChatRequest
    ) -> None:
        self._source, self._keep = source, partial(stored.keep, response_id, request)

    async def parts(
        self, requests: list[PreparedRequest], streamed: bool
    ) -> AsyncGenerator[Parts, None]:
        async with aclosing(self._source.parts(requests, streamed)) as ready:
            async for parts in ready:
                if completion := completion_in(parts[-1]):
                    await off_loop(partial(self._keep, completion))
                yield parts

"""Parses and validates a large body off the event loop, where FastAPI would do both on it."""

import json
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, get_type_hints

import msgspec
from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException

from endstop.off_loop import LARGE, off_loop

# An array or an object costs far more than its two bytes. Real bodies have one in 30 at most.
BYTES_FOR_A_CONTAINER = 16


class LargeBodyRoute(APIRoute):
    """A route whose handler may have a parameter named `body`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, kind = super().get_route_handler(), get_type_hints(self.endpoint).get("body")

        async def handler(request: Request) -> Response:
            return await handle(_Request(request, kind) if kind else request)

        return handler


class _Request(Request):
    def __init__(self, request: Request, kind: type[BaseModel]) -> None:
        super().__init__(request.scope, request.receive)
        self._kind = kind

    async def json(self) -> Any:
        """FastAPI takes an instance of the body's class as it is."""
        data = await self.body()
        if len(data) < LARGE:
            return json.loads(data)
        return await off_loop(partial(self._validated, data))

    def _validated(self, data: bytes) -> BaseModel:
        most = self.app.state.max_body_bytes // BYTES_FOR_A_CONTAINER
        if _brackets(data) > most and _brackets(_without_strings(data)) > most:
            raise HTTPException(413, f"The body is over the limit of {most:,} arrays and objects.")
        try:
            return self._kind.model_validate(_decoded(data))
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
            raise HTTPException(400, problem_in(first, first["loc"])) from None


def work_in(body: BaseModel, request: Request) -> int:
    """Even a small schema can take long to become a grammar, and an id can stand for much."""
    may_be_long = any(
        getattr(body, k, None) for k in ("tools", "functions", "previous_response_id")
    )
    return LARGE if may_be_long else int(request.scope["body_bytes"])


def problem_in(error: Mapping[str, Any], location: Sequence[Any]) -> str:
    """The message for one of pydantic's errors about a body."""
    place = ".".join(str(part)[:40] for part in location[:3]) or "The body"
    if error["type"] == "json_invalid":
        fault = str(error["ctx"]["error"]).removesuffix(" at")
        return f"The body is not JSON: {fault} at character {place}."
    hint = " Send it as application/json." if isinstance(error.get("input"), bytes) else ""
    return f"{place}: {error['msg']}.{hint}"


def _decoded(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)  # it keeps the GIL for a quarter of the time
    except ValueError:  # such as NaN or a lone surrogate, which a small body may have too
        return json.loads(data)


def _brackets(data: bytes) -> int:
    return data.count(b"[") + data.count(b"{")


def _without_strings(data: bytes) -> bytes:
    return b"".join(data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])

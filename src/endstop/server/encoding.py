"""Replies as JSON."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
from starlette.responses import Response

from endstop.off_loop import LARGE

_CONTAINERS_AT_ONCE = 64


def encoded(content: Any) -> bytes:
    try:
        return msgspec.json.encode(content)
    except (UnicodeEncodeError, OverflowError):  # a lone surrogate, or a huge integer
        return json.dumps(content).encode()


def encoded_in_pieces(content: Any) -> bytes:
    """The same, for a thread: one call of the encoder would keep the GIL until its end."""
    return b"".join(_pieces(content))


def json_response(data: bytes) -> Response:
    return Response(data, media_type="application/json")


def _pieces(content: Any, depth: int = 5) -> Iterator[bytes]:
    """Down to a choice's logprobs: the reply, `choices`, a choice, `logprobs` and its lists."""
    if not (depth and content and isinstance(content, dict | list)):
        yield encoded(content)
    elif isinstance(content, dict):
        if len(content) > _CONTAINERS_AT_ONCE or not all(type(key) is str for key in content):
            yield encoded(content)
            return
        for number, (key, value) in enumerate(content.items()):
            yield (b"," if number else b"{") + encoded(key) + b":"
            yield from _pieces(value, depth - 1)
        yield b"}"
    elif depth > 3 and isinstance(content[0], dict):
        for number, value in enumerate(content):
            yield b"," if number else b"["
            yield from _pieces(value, depth - 1)
        yield b"]"
    else:
        step = _CONTAINERS_AT_ONCE if isinstance(content[-1], dict) else LARGE
        for start in range(0, len(content), step):
            yield (b"," if start else b"[") + encoded(content[start : start + step])[1:-1]
        yield b"]"

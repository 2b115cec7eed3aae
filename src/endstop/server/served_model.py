"""The model's name, and /v1/models."""

import re
import time
import uuid
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from endstop.contract.names import quote
from endstop.contract.params import SETTINGS
from endstop.server.encoding import encoded, json_response
from endstop.server.errors import HttpError
from endstop.server.reply_format import ReplyHead

# An agent that was not changed asks for its vendor's model, which no server of ours can be.
_HOSTED = re.compile(r"(?:\w+/)?(?:gpt-\d|o\d\b|chatgpt-|codex-|claude-)")


class ServedModel:
    """The one model of a server."""

    def __init__(self, name: str, context_length: int) -> None:
        self.name, self._context_length, self._created = name, context_length, int(time.time())

    def check(self, asked: str | None, in_a_session: bool = False) -> None:
        if not asked or asked in (self.name, PurePath(self.name).name):
            return
        if not (in_a_session and _HOSTED.match(asked)):
            raise HttpError(
                404,
                f"This server has {self.name!r}, not {quote(asked)}. Use that, or start it with "
                "--served-model-name.",
            )

    def new_reply(self, id_prefix: str) -> ReplyHead:
        return ReplyHead(self.name, id_prefix + uuid.uuid4().hex, int(time.time()))

    async def list_models(self) -> Response:
        ends = {"has_more": False, "first_id": self.name, "last_id": self.name}
        return json_response(encoded({"object": "list", "data": [self._card()], **ends}))

    async def get_model(self, name: str, request: Request) -> Response:
        self.check(name, in_a_session="session_id" in request.path_params)
        return json_response(encoded(self._card()))

    def _card(self) -> dict[str, Any]:
        """OpenAI's fields, vLLM's, ours and Anthropic's."""
        return {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "endstop",
            "max_model_len": self._context_length,
            "settings": SETTINGS,
            "type": "model",
            "display_name": self.name,
            "created_at": datetime.fromtimestamp(self._created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": self._context_length - 1,
        }

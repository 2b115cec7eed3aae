"""The names of the model and of its LoRA adapters, and /v1/models."""

import re
import secrets
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from endstop.async_llm import AsyncLLM
from endstop.contract.errors import SettingError
from endstop.contract.lora import Lora
from endstop.contract.names import quote
from endstop.contract.params import SETTINGS
from endstop.server.bodies import Body
from endstop.server.encoding import encoded, json_response
from endstop.server.errors import HttpError
from endstop.server.reply_format import ReplyHead

# An agent that was not changed asks for its vendor's model, which no server of ours can be.
_HOSTED = re.compile(r"(?:\w+/)?(?:gpt-\d|o\d\b|chatgpt-|codex-|claude-)")


class ServedModel:
    """The one model of a server, and its LoRA adapters. No name ever stands for both."""

    def __init__(self, name: str, context_length: int, llm: AsyncLLM | None = None) -> None:
        self.name, self._context_length, self._created = name, context_length, int(time.time())
        self._llm, self._names = llm, (name, PurePath(name).name)
        self._meant_for_adapters: set[str] = set()
        for each in self.loras:
            self.check_lora_name(each)

    @property
    def loras(self) -> Mapping[str, Lora]:
        return self._llm.loras if self._llm else {}

    def choose(self, body: Body, in_a_session: bool = False) -> None:
        """Give the body the adapter that its `model` names."""
        if lora := self._adapter_for(body.model, in_a_session):
            body.choose_lora(lora)

    def check_lora_name(self, name: str) -> None:
        """Under such a name, the base model would answer whenever the adapter is not loaded."""
        if name in self._names:
            raise SettingError(f"{quote(name)} is the base model. Give the adapter another name.")
        if _HOSTED.match(name):
            self._meant_for_adapters.add(name)
            raise SettingError(
                f"In a session, a name like {quote(name)} stands for the base model. Give the "
                "adapter another name."
            )

    def _adapter_for(self, asked: str | None, in_a_session: bool) -> str | None:
        if not asked or asked in self._names:
            return None
        if asked in self.loras:
            return asked
        if in_a_session and _HOSTED.match(asked) and asked not in self._meant_for_adapters:
            return None
        adapters = f" Its adapters are {quote(list(self.loras))}." if self.loras else ""
        raise HttpError(
            404,
            f"This server has {self.name!r}, not {quote(asked)}. Use that, or start it with "
            f"--served-model-name. If it is a LoRA adapter, load it first.{adapters}",
        )

    def new_reply(self, id_prefix: str) -> ReplyHead:
        return ReplyHead(self.name, id_prefix + secrets.token_hex(16), int(time.time()))

    async def list_models(self) -> Response:
        cards = [self._card(), *map(self._card, self.loras)]
        ends = {"has_more": False, "first_id": self.name, "last_id": cards[-1]["id"]}
        return json_response(encoded({"object": "list", "data": cards, **ends}))

    async def get_model(self, name: str, request: Request) -> Response:
        lora = self._adapter_for(name, in_a_session="session_id" in request.path_params)
        return json_response(encoded(self._card(lora)))

    def _card(self, lora: str | None = None) -> dict[str, Any]:
        """OpenAI's fields, vLLM's, ours and Anthropic's."""
        return {
            "id": lora or self.name,
            **({"parent": self.name, "version": self.loras[lora].version} if lora else {}),
            "object": "model",
            "created": self._created,
            "owned_by": "endstop",
            "max_model_len": self._context_length,
            "settings": SETTINGS,
            "type": "model",
            "display_name": lora or self.name,
            "created_at": datetime.fromtimestamp(self._created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": self._context_length - 1,
        }

"""`Adapter`: the parts that each module in backends/adapters/ provides."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from endstop.backends.outside.backend import OutsideBackend
from endstop.backends.outside.dialect import Dialect
from endstop.backends.outside.in_process import InProcessConnection
from endstop.backends.outside.server_connection import ServerConnection
from endstop.backends.protocol import Opening

Fields = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class RawApi:
    """How a user would call an engine's own /v1/completions. The defaults fit any OpenAI server."""

    owners: tuple[str, ...] = ()  # `owned_by` in /v1/models, by which `check` recognises it
    renamed: Mapping[str, str] = field(default_factory=dict)  # from our names to its own
    later_settings: tuple[str, ...] = ()  # which it has of those about reasoning and repetition
    added: Callable[[Fields], Fields] = lambda settings: {}  # such as a request for token ids
    token_ids: Callable[[Fields, Fields], Any] = lambda reply, choice: choice.get("token_ids")
    # From a constraint's name and value to its fields, if it has any for that.
    constraint: Callable[[str, Any], Fields | None] = lambda name, value: None
    # From settings and the vocabulary's size to why they would crash it, if they would.
    hazard: Callable[[Mapping[str, Any], int], str | None] = lambda settings, vocab_size: None


def choice_as_regex(name: str, value: Any) -> tuple[str, Any]:
    return ("regex", "|".join(map(re.escape, value))) if name == "choice" else (name, value)


@dataclass(frozen=True)
class Adapter:
    """All that Endstop knows of one engine."""

    dialect: Dialect
    server: type[ServerConnection]
    in_process: type[InProcessConnection] | None = None
    raw_api: RawApi = field(default_factory=RawApi)
    # By topic, what the engine does without Endstop. `explain` and the docs show it.
    unaided: Mapping[str, str] = field(default_factory=dict)

    def open(self, opening: Opening) -> OutsideBackend:
        path = self.server if opening.url else self.in_process or self.server
        return OutsideBackend(self.server.name, opening, path(opening))

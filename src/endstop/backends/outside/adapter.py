"""`Adapter`: the parts that each module in backends/adapters/ provides."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from endstop.backends.outside.backend import OutsideBackend
from endstop.backends.outside.dialect import Dialect
from endstop.backends.outside.in_process import InProcessConnection
from endstop.backends.outside.server_connection import ServerConnection
from endstop.backends.protocol import Opening

Fields = dict[str, Any]


class RawApi:
    """How a user would call an engine's own /v1/completions. This base is any OpenAI server."""

    owners: tuple[str, ...] = ()  # `owned_by` in /v1/models, by which `check` recognises it

    def hazard(self, settings: Mapping[str, Any], vocab_size: int) -> str | None:
        """Why these settings must never be sent, if they are known to crash the engine."""
        return None

    def spell(self, settings: Fields) -> Fields:
        """The settings other than a constraint, and whatever makes it return token ids."""
        return settings

    def spell_constraint(self, name: str, value: Any) -> Fields | None:
        """`None` if it has no field for this constraint."""
        return None

    def token_ids(self, event: Fields, choice: Fields) -> list[int] | None:
        return choice.get("token_ids")


def renamed(settings: Fields, **names: str) -> Fields:
    return {names.get(name, name): value for name, value in settings.items()}


def choice_as_regex(name: str, value: Any) -> tuple[str, Any]:
    return ("regex", "|".join(map(re.escape, value))) if name == "choice" else (name, value)


@dataclass(frozen=True, kw_only=True)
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

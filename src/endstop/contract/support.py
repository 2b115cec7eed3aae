"""How well a backend honours a setting."""

from dataclasses import dataclass
from enum import StrEnum


class Support(StrEnum):
    NATIVE = "native"
    EMULATED = "emulated"
    APPROXIMATE = "approximate"
    REFUSED = "refused"


@dataclass(frozen=True)
class Verdict:
    """A backend's word on one setting of one request. Both texts are clauses with no full stop."""

    setting: str
    support: Support
    reason: str = ""
    way_out: str = ""

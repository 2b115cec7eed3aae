"""The settings that a session's turn and a job's row record."""

from typing import Any

from endstop.contract.completion import Completion
from endstop.contract.params import FILTERS

# These define the distribution, so they are recorded even at their defaults.
ALWAYS_RECORDED = ("temperature", *FILTERS)


def recorded_settings(completion: Completion) -> dict[str, Any]:
    """The resolved settings. Any that is missing is at its default."""
    if (params := completion.params) is None:
        return {}
    return {name: getattr(params, name) for name in ALWAYS_RECORDED} | params.given()

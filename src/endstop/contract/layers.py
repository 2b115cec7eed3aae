"""How layers of settings become one."""

from collections.abc import Sequence
from typing import Any

from endstop.contract.errors import SettingError
from endstop.contract.params import (
    ABOVE_THE_BACKEND,
    CONSTRAINTS,
    FILTERS,
    NEUTRAL,
    SAMPLING_VALUES,
    Kind,
    SamplingParams,
    settings_of_kind,
)

_ADD_UP = settings_of_kind(Kind.STOP)
_NOT_WITH_BEAMS = {*ABOVE_THE_BACKEND, *settings_of_kind(Kind.REPLAY)} - {"constraint_scope"}


def stack(*layers: SamplingParams) -> SamplingParams:
    """The one layer that means the same as `layers`, given from lowest precedence to highest."""
    return SamplingParams(**_stacked(layers))


def resolve(*layers: SamplingParams) -> SamplingParams:
    """Stack the layers, and leave one spelling of each meaning.

    Greedy is then `temperature == 0` with no filters, and top-k off is `None`.
    """
    settings = _stacked(layers)
    if settings.pop("greedy", False) or settings.get("top_k") == 1:
        settings["temperature"] = 0.0
    if settings.get("temperature") == 0:
        _drop(settings, FILTERS)
    if not settings.get("return_routed_experts"):
        _drop(settings, ["routed_experts_start"])
    params = SamplingParams(**{k: v for k, v in settings.items() if not is_neutral(k, v)})
    if params.n > params.beam_width > 1:
        raise SettingError(f"n ({params.n}) is above beam_width ({params.beam_width}). Raise that.")
    if params.beam_width > 1:
        for name in params.given().keys() & _NOT_WITH_BEAMS:
            raise SettingError(f"Beam search cannot go with {name}. Leave one of them out.")
    return params


def is_neutral(name: str, value: Any) -> bool:
    """Whether a value means the same as leaving the setting out."""
    if name == "top_k":
        return value is None or value <= 0
    if name == "thinking_budget":
        return value is None or value < 0
    return bool(value == NEUTRAL[name] or (name not in CONSTRAINTS and value in ({}, "")))


def is_in_use(params: SamplingParams, *kinds: Kind) -> bool:
    """Whether any setting of these kinds has an effect."""
    given = params.model_fields_set.intersection(settings_of_kind(*kinds))
    return bool(given) and not all(is_neutral(name, getattr(params, name)) for name in given)


def _stacked(layers: Sequence[SamplingParams]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for layer in layers:
        given = layer.given()
        if "temperature" in given:
            _drop(settings, ["greedy"])
        if layer.constraint:
            _drop(settings, CONSTRAINTS)
        for name in _ADD_UP:
            if name in given:
                given[name] = settings.get(name, ()) + given[name]
        settings |= given
    if settings.get("beam_width", 1) > 1:
        _drop_sampling_for_beams(settings, layers)
    return settings


def _drop_sampling_for_beams(settings: dict[str, Any], layers: Sequence[SamplingParams]) -> None:
    start = max(i for i, layer in enumerate(layers) if "beam_width" in layer.model_fields_set)
    higher = {name: value for layer in layers[start:] for name, value in layer.given().items()}
    for name in SAMPLING_VALUES:
        if name in higher and not is_neutral(name, higher[name]):
            raise SettingError(
                f"Beam search does not sample, so {name}={higher[name]!r} cannot go with "
                f"beam_width={settings['beam_width']}. Leave one of them out."
            )
    _drop(settings, SAMPLING_VALUES)


def _drop(settings: dict[str, Any], names: Sequence[str]) -> None:
    for name in names:
        settings.pop(name, None)

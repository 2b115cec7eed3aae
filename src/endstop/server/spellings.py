"""Settings as OpenAI and vLLM spell them on the wire."""

from collections.abc import Mapping
from typing import Any

from endstop.contract.errors import SettingError
from endstop.contract.layers import FILTERS, PENALTIES
from endstop.contract.names import quote
from endstop.contract.params import SamplingParams
from endstop.server.bodies import OpenAiBody

# They change nothing that is generated.
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("request_id", "priority", "cache_salt", "mm_processor_kwargs"),
    # What vLLM's render leaves in its sampling_params.
    *("output_kind", "skip_clone", "output_text_buffer_length", "skip_reading_prefix_cache"),
    *("detokenize", "spaces_between_special_tokens", "flat_logprobs"),
}
_ONLY_AT = {"best_of": (None, 1), "suffix": (None, ""), "use_beam_search": (None, False)}
_CONSTRAINT_NAMES = {
    "json": "json_schema",
    "regex": "regex",
    "grammar": "grammar",
    "choice": "choice",
}
_ANY_OBJECT = {"type": "object", "additionalProperties": True}
_NOT_VLLMS = ("logprobs_mode", "beam_width", "length_penalty", "extra")
# Written even when neutral, or the generate route's own config would fill them in.
_ALWAYS = ("temperature", *FILTERS, *PENALTIES)


def settings_of(body: OpenAiBody) -> dict[str, Any]:
    settings = _own(body.model_extra or {})
    for constraint in (_structured(body.structured_outputs), _formatted(body.response_format)):
        if constraint.keys() & {name for name, value in settings.items() if value is not None}:
            raise SettingError(f"{next(iter(constraint))} is given twice.")
        settings |= constraint
    return settings


def from_sampling_params(wire: Mapping[str, Any]) -> SamplingParams:
    settings = _own(wire)
    constraint = _structured(settings.pop("structured_outputs", None))
    others = settings.pop("extra_args", None) or {}
    ours = others.get("endstop", {}) if isinstance(others, dict) else None
    if not isinstance(ours, dict) or others.keys() - {"endstop"}:
        raise SettingError("extra_args may hold only an object named endstop.")
    return SamplingParams(**settings | constraint | ours)


def with_explicit_values(params: SamplingParams) -> SamplingParams:
    """Resolved settings, as a layer that no farther layer's sampling values show through."""
    explicit = {name: getattr(params, name) for name in _ALWAYS} | {"top_k": params.top_k or 0}
    return params.model_copy(update=explicit)


def to_sampling_params(params: SamplingParams) -> dict[str, Any]:
    wire = params.given()
    for theirs, name in _CONSTRAINT_NAMES.items():
        if name in wire:
            wire["structured_outputs"] = {theirs: wire.pop(name)}
    ours = {name: wire.pop(name) for name in _NOT_VLLMS if name in wire}
    if params.stop and params.skip_special_tokens:
        # vLLM looks for stop strings in its text, which must then hold the special tokens.
        wire["skip_special_tokens"], ours["skip_special_tokens"] = False, True
    if ours:
        wire["extra_args"] = {"endstop": ours}
    return wire


def _own(fields: Mapping[str, Any]) -> dict[str, Any]:
    for name, neutral in _ONLY_AT.items():
        if fields.get(name) not in neutral:
            raise SettingError(f"{name} is not supported. For beam search, give beam_width.")
    return {k: v for k, v in fields.items() if k not in _HARMLESS and k not in _ONLY_AT}


def _structured(outputs: Any) -> dict[str, Any]:
    if not isinstance(outputs, dict | None):
        raise SettingError(f"structured_outputs should be an object, not {quote(outputs)}.")
    given = {k: v for k, v in (outputs or {}).items() if v not in (None, False) and k[:1] != "_"}
    if given.pop("json_object", None):
        given.setdefault("json", _ANY_OBJECT)
    if unknown := given.keys() - _CONSTRAINT_NAMES.keys():
        raise SettingError(
            f"structured_outputs takes json, json_object, regex, grammar or choice, "
            f"not {quote(min(unknown))}."
        )
    return {_CONSTRAINT_NAMES[name]: value for name, value in given.items()}


def _formatted(response_format: dict[str, Any] | None) -> dict[str, Any]:
    match response_format:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": _ANY_OBJECT}
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return {"json_schema": schema}
    raise SettingError(
        "response_format should have the type text, json_object, or json_schema with a "
        f"json_schema.schema, not {quote(response_format)}."
    )

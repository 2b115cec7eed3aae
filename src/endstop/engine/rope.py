"""The kinds of RoPE whose angles depend on a sequence's length, and not on the position alone."""

from typing import Any

from endstop.engine.model import Model

_FIXED_TYPES = {"default", "linear", "yarn", "llama3", "proportional"}


def rope_types(config: Any) -> set[str]:
    """Each kind of layer may have its own."""
    rope = getattr(config, "rope_parameters", None) or {}
    layers = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    return {each.get("rope_type", "default") for each in layers}


def trained_context(config: Any) -> int:
    """The length up to which dynamic RoPE and LongRoPE keep their first angles."""
    return longrope_switch(config) or int(config.max_position_embeddings)


def why_angles_vary(config: Any, context_length: int) -> str | None:
    """Such sequences cannot share a forward pass, in which the longest would set all the angles."""
    varying = rope_types(config) - _FIXED_TYPES
    if not varying:
        return None
    if varying != {"dynamic"} and longrope_switch(config) is None:
        return f"its RoPE type is {min(varying)}"
    if context_length > (trained := trained_context(config)):
        return (
            f"its RoPE type is {min(varying)}, whose angles change past {trained:,} tokens "
            f"(to stay within them, set max_model_len to {trained} or less)"
        )
    return None


def longrope_switch(config: Any) -> int | None:
    """The length past which LongRoPE takes its long factors."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return int(rope["original_max_position_embeddings"])


def forget_longest_sequence(model: Model) -> None:
    """transformers' dynamic RoPE keeps the angles of the longest sequence that it has seen."""
    for module in model.modules():
        for name in [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
            setattr(module, name, 0)

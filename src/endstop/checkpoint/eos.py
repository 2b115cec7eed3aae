"""The union of a checkpoint's EOS ids, with the source of each."""

from collections.abc import Mapping
from typing import Any

from endstop.contract.errors import CheckpointError
from endstop.contract.names import quote

# Llama 3.1 ends a built-in tool call with it, and some copies declare it nowhere.
_END_OF_MESSAGE = "<|eom_id|>"


def eos_sources(
    config: Mapping[str, Any], generation_config: Mapping[str, Any], tokenizer: Any
) -> dict[int, tuple[str, ...]]:
    declared = {
        "config.json": config.get("eos_token_id"),
        "config.json text_config": (config.get("text_config") or {}).get("eos_token_id"),
        "generation_config.json": generation_config.get("eos_token_id"),
        "tokenizer": tokenizer.eos_token_id,
        f"added token {_END_OF_MESSAGE}": tokenizer.get_added_vocab().get(_END_OF_MESSAGE),
    }
    sources: dict[int, tuple[str, ...]] = {}
    for source, value in declared.items():
        for token in value if isinstance(value, list) else [value]:
            if token is None or token == -1:  # -1 is how some configs say "none"
                continue
            if type(token) is not int or token < 0:
                raise CheckpointError(
                    f"eos_token_id in {source} should be an id or a list of ids, "
                    f"not {quote(value)}."
                )
            if source not in sources.get(token, ()):
                sources[token] = (*sources.get(token, ()), source)
    return dict(sorted(sources.items()))

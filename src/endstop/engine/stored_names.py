"""From a checkpoint's tensors, as its files name them, to the places in a loaded model.

transformers renames and fuses tensors at load: all of a layer's experts become two tensors. The
rules here are its own, but it applies them only to whole checkpoints, and an update may be a part.
"""

import copy
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from endstop.contract.errors import CheckpointError
from endstop.contract.names import unknown_name
from endstop.engine.model import Model, ignores_at_load

_TOGETHER = "Give the tensors that make up one weight in one update, or give the folder."


@dataclass(frozen=True)
class Piece:
    """New values for `state_dict()[name][index]`."""

    given_name: str
    name: str
    tensor: torch.Tensor
    index: tuple[int | slice, ...] = ()


class StoredNames:
    """`layout` is the model's `state_dict`, of which only the names and shapes are read."""

    def __init__(self, model: Model, layout: Mapping[str, torch.Tensor]) -> None:
        self._model, self._layout = model, layout
        quantizer = getattr(model, "hf_quantizer", None)
        rules = get_model_conversion_mapping(model, hf_quantizer=quantizer)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._by_pattern = {each: c for c in self._converters for each in c.source_patterns}

    def pieces(self, given: Mapping[str, torch.Tensor]) -> Iterator[Piece]:
        """`given` may mix stored names with those of `state_dict`."""
        groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for stored, tensor in given.items():
            if stored in self._layout and self._layout[stored].shape == tensor.shape:
                yield Piece(stored, stored, tensor)
                continue
            name, pattern = self._renamed(stored)
            if name not in self._layout:
                if not ignores_at_load(self._model, name):
                    message = unknown_name("weight", stored, self._layout)
                    raise CheckpointError(textwrap.shorten(message, 300, placeholder=" ..."))
            elif pattern is None:
                yield Piece(stored, name, tensor)
            elif index := self._place_of_expert(stored, name, pattern):
                yield Piece(stored, name, tensor, index)
            else:
                groups[name][stored] = pattern
        for name, patterns in groups.items():
            yield from self._converted(name, patterns, given)

    def _renamed(self, stored: str) -> tuple[str, str | None]:
        """The name in the model, and the pattern of the converter that leads there, if any."""
        name, pattern = loading.rename_source_key(
            stored, self._renamings, self._converters, self._model.base_model_prefix, self._layout
        )
        return (
            (stored, None)
            if name not in self._layout and stored in self._layout
            else (name, pattern)
        )

    def _place_of_expert(self, stored: str, name: str, pattern: str) -> tuple[int | slice, ...]:
        """For a converter that stacks the experts, and may then join their gate and up matrices."""
        converter = self._by_pattern[pattern]
        steps = [(type(each), getattr(each, "dim", None)) for each in converter.operations]
        stack, join = (loading.MergeModulelist, 0), (loading.Concatenate, 1)
        numbers = re.findall(r"\.(\d+)(?=\.)", stored)
        if steps not in ([stack], [stack, join]) or not numbers:
            return ()
        expert, (experts, rows, *_) = int(numbers[-1]), self._layout[name].shape
        if expert >= experts:
            raise CheckpointError(f"{stored} is of expert {expert}, and the model has {experts}.")
        height = rows // len(converter.source_patterns)
        start = height * converter.source_patterns.index(pattern)
        return expert, slice(start, start + height)

    def _converted(
        self, name: str, patterns: Mapping[str, str], given: Mapping[str, torch.Tensor]
    ) -> Iterator[Piece]:
        """Any other converter is run as at load, so it needs all of its tensors."""
        sources = sorted(patterns, key=loading.dot_natural_key)
        converter: Any = copy.deepcopy(self._by_pattern[patterns[sources[0]]])
        for stored in sources:
            converter.add_tensor(name, stored, patterns[stored], given[stored])
        # Converters look up shapes in the model, where packing has since hidden some weights.
        as_loaded = copy.copy(self._model)
        as_loaded.get_parameter = self._layout.__getitem__
        try:
            made = converter.convert(name, model=as_loaded, config=as_loaded.config)
        except Exception as error:
            raise CheckpointError(f"Cannot convert {sources[0]}: {error!r}. {_TOGETHER}") from error
        for target, value in (made[0] if isinstance(made, tuple) else made).items():
            tensor = value[0] if isinstance(value, list) else value
            if target not in self._layout or tensor.shape != self._layout[target].shape:
                raise CheckpointError(f"{sources[0]} does not fill {target}. {_TOGETHER}")
            yield Piece(sources[0], target, tensor)


def dequantized(given: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Widens gpt-oss's MXFP4 and DeepSeek's FP8, as transformers does where it cannot run them."""
    tensors = dict(given)
    for name, scales in given.items():
        if name.endswith("_proj_scales"):
            target = name.removesuffix("_scales")
            packed, widen = f"{target}_blocks", _from_mxfp4
        elif name.endswith(".weight_scale_inv"):
            target = name.removesuffix("_scale_inv")
            packed, widen = target, _from_fp8
        else:
            continue
        if packed not in given:
            raise CheckpointError(f"{name} comes without {packed}. {_TOGETHER}")
        del tensors[name], tensors[packed]
        try:
            tensors[target] = widen(given[packed], scales)
        except Exception as error:
            raise CheckpointError(f"Cannot dequantize {packed} with {name}: {error!r}") from error
    if alone := [name for name in tensors if name.endswith("_proj_blocks")]:
        raise CheckpointError(f"{alone[0]} comes without its scales. {_TOGETHER}")
    return tensors


def _from_mxfp4(packed: torch.Tensor, scales: torch.Tensor) -> Any:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(packed, scales)


def _from_fp8(packed: torch.Tensor, scales: torch.Tensor) -> Any:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    pair = {"weight": [packed], "weight_scale_inv": [scales]}
    return Fp8Dequantize(None).convert(pair, full_layer_name="weight")["weight"]

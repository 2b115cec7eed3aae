"""A LoRA adapter in the embedded engine: its layers stand in for the model's during a pass."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from transformers.pytorch_utils import Conv1D

from endstop.checkpoint import lora_files
from endstop.checkpoint.files import read_json
from endstop.contract.errors import CheckpointError
from endstop.engine.model import Model
from endstop.kernels.cpu_linear import PackedLinear, pack, product

Matrices = dict[str, dict[str, torch.Tensor]]  # by module, then by part, such as "lora_A"


def read_matrices(folder: str) -> Matrices:
    """In float32, as PEFT computes with them, and with the scaling folded into `lora_B`."""
    config = read_json(Path(folder, lora_files.CONFIG_FILE))
    matrices: Matrices = defaultdict(dict)
    try:
        # From bytes, since a mapped file could be written over by the trainer.
        for name, tensor in load(Path(folder, lora_files.WEIGHT_FILE).read_bytes()).items():
            found = lora_files.TENSOR_NAME.fullmatch(name)
            assert found, f"{name} is no LoRA matrix"
            module, part = found["module"], found["part"]
            scale = lora_files.scaling(config, module) if part == "lora_B" else 1
            matrices[module][part] = tensor.float() * scale
    except Exception as error:
        raise CheckpointError(f"Cannot read the adapter in {folder!r}: {error}") from error
    return matrices


class LoraLayers:
    """It must be made and applied in the engine's thread, which alone may look at the model."""

    def __init__(self, model: Model, matrices: Matrices) -> None:
        self._places: list[tuple[dict[str, Any], str, _LoraLinear]] = []
        for path, parts in matrices.items():
            base = _checked_layer(model, path, parts)
            if "lora_A" in parts:
                parent, _, name = path.rpartition(".")
                down, up = (parts[part].to(model.device) for part in ("lora_A", "lora_B"))
                children = model.get_submodule(parent)._modules
                self._places.append((children, name, _LoraLinear(base, down, up)))

    @contextmanager
    def applied(self) -> Iterator[None]:
        for children, name, layer in self._places:
            children[name] = layer
        try:
            yield
        finally:
            for children, name, layer in self._places:
                children[name] = layer.base


class _LoraLinear:
    """The base layer's weights are not touched, so taking the adapter off is exact."""

    def __init__(self, base: torch.nn.Module, down: torch.Tensor, up: torch.Tensor) -> None:
        self.base = base
        self._down, self._up = (
            _multiplier(each, isinstance(base, PackedLinear)) for each in (down, up)
        )

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.base(x)
        return (output + self._up(self._down(x.float()))).to(output.dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base, name)


def _multiplier(weight: torch.Tensor, packed: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """A packed product is batch-invariant, as its base layer's is."""
    if packed:
        return partial(product, panels=pack(weight), outputs=len(weight))
    return partial(torch.nn.functional.linear, weight=weight)


def _checked_layer(model: Model, path: str, parts: dict[str, torch.Tensor]) -> torch.nn.Module:
    def refuse(why: str, way_out: str = "Was it trained on this model?") -> CheckpointError:
        return CheckpointError(f"The adapter does not fit: its {path} {why}. {way_out}")

    try:
        layer: Any = model.get_submodule(path)
    except AttributeError:
        raise refuse("is no layer of the model") from None
    if (copied := parts.get("base_layer")) is not None:
        own = getattr(layer, "weight", torch.empty(0)).float().cpu()
        if own.shape != copied.shape or not torch.allclose(own, copied, rtol=1e-2, atol=1e-4):
            raise refuse("has other base weights than the model", lora_files.MERGE_INSTEAD)
        if len(parts) == 1:
            return layer  # type: ignore[no-any-return]
    if not isinstance(layer, torch.nn.Linear | PackedLinear | Conv1D) or "lora_A" not in parts:
        raise refuse("is no linear layer", lora_files.MERGE_INSTEAD)
    is_conv = isinstance(layer, Conv1D)
    inputs, outputs = (layer.nx, layer.nf) if is_conv else (layer.in_features, layer.out_features)
    down, up = parts["lora_A"], parts["lora_B"]
    if down.shape[1:] != (inputs,) or up.shape != (outputs, len(down)):
        shapes = f"{list(down.shape)} and {list(up.shape)}"
        raise refuse(f"has matrices of {shapes}, for {inputs} inputs and {outputs} outputs")
    return layer

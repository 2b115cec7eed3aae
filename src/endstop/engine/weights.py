"""Replacing a loaded model's weights in place."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from endstop.contract.errors import CheckpointError
from endstop.contract.names import unknown_name
from endstop.engine.model import Model
from endstop.kernels.cpu_linear import PackedLinear

_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # of DDP and torch.compile


class WeightTable:
    """Made before the linear layers are packed, which hides their weights and unties them."""

    def __init__(self, model: Model) -> None:
        self._model = model
        tensors = model.state_dict(keep_vars=True)
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        tied = defaultdict(list)
        for name, tensor in tensors.items():
            tied[id(tensor)].append(name)
        self._tied_names = {name: names for names in tied.values() for name in names}

    def checked(self, given: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Any of the weights, by their names in `state_dict`."""
        return {self._checked_name(name, tensor): tensor for name, tensor in given.items()}

    @torch.inference_mode()
    def replace(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for given_name, tensor in tensors.items():
            for name in self._tied_names[given_name]:
                path, _, attribute = name.rpartition(".")
                module = self._model.get_submodule(path)
                if isinstance(module, PackedLinear) and attribute == "weight":
                    module.repack(tensor.detach())
                else:
                    getattr(module, attribute).copy_(tensor.detach())

    def _checked_name(self, name: str, tensor: torch.Tensor) -> str:
        for prefix in _WRAPPER_PREFIXES:
            name = name.removeprefix(prefix)
        if name not in self._shapes:
            raise CheckpointError(unknown_name("weight", name, self._shapes)[:300])
        if (
            not isinstance(tensor, torch.Tensor)
            or tensor.shape != self._shapes[name]
            or tensor.is_meta
            or tensor.layout != torch.strided
        ):
            raise CheckpointError(
                f"{name} should be a dense tensor of shape {list(self._shapes[name])}."
            )
        if hasattr(tensor, "full_tensor"):
            raise CheckpointError(f"{name} is a sharded DTensor. Give its full_tensor().")
        return name

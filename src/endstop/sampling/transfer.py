"""Host data to a device, without waiting for the work that is queued there."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def index_tensor(values: Iterable[int], device: torch.device) -> torch.Tensor:
    return to_device(np.fromiter(values, np.int64), device)


def take_rows(tensor: torch.Tensor, numbers: list[int]) -> torch.Tensor:
    """`numbers` ascend. Neighbours need no copy."""
    first = numbers[0] if numbers else 0
    if not numbers or numbers[-1] - first + 1 == len(numbers):
        return tensor[first : first + len(numbers)]
    return tensor[index_tensor(numbers, tensor.device)]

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

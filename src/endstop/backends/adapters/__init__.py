"""One module for each outside engine, holding all that Endstop knows of it.

Each has a `DIALECT` (how it spells and honours each setting), its connections (in process and over
HTTP), its raw API for `endstop check`, and an `ADAPTER` that ties these together.
"""

from importlib import import_module
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from endstop.backends.outside.adapter import Adapter

OUTSIDE_ENGINES = ("vllm", "sglang", "trtllm", "megatron", "dynamo", "llamacpp")


def load_adapter(name: str) -> "Adapter":
    return cast("Adapter", import_module(f"{__name__}.{name}").ADAPTER)

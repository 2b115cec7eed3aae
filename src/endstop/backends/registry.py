"""Finding a backend by name."""

from importlib.metadata import EntryPoint, entry_points
from typing import Any

from endstop.backends.protocol import Backend
from endstop.checkpoint import Checkpoint
from endstop.contract.errors import SettingError
from endstop.contract.names import unknown_name

ENTRY_POINT_GROUP = "endstop.backends"
_BUILT_IN = {"local": "endstop.backends.local:LocalBackend"}


def open_backend(
    name: str,
    checkpoint: Checkpoint,
    url: str | None,
    max_model_len: int | None,
    options: dict[str, Any],
) -> Backend:
    if name in _BUILT_IN:
        entry = EntryPoint(name, _BUILT_IN[name], ENTRY_POINT_GROUP)
    else:
        plugins = {each.name: each for each in entry_points(group=ENTRY_POINT_GROUP)}
        if name not in plugins:
            raise SettingError(unknown_name("backend", name, [*_BUILT_IN, *plugins]))
        entry = plugins[name]
    backend: Backend = entry.load()(checkpoint, url=url, max_model_len=max_model_len, **options)
    return backend

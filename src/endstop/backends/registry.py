"""Finding a backend by name."""

from importlib.metadata import EntryPoint, entry_points

from endstop.backends.protocol import Backend, Opening
from endstop.contract.errors import SettingError
from endstop.contract.names import unknown_name

ENTRY_POINT_GROUP = "endstop.backends"
OUTSIDE_ENGINES = ("vllm", "sglang", "trtllm", "megatron", "dynamo", "llamacpp")
_BUILT_IN = {"local": "endstop.backends.local:LocalBackend"} | {
    name: f"endstop.backends.engines.{name}:open_backend" for name in OUTSIDE_ENGINES
}


def open_backend(name: str, opening: Opening) -> Backend:
    if name in _BUILT_IN:
        entry = EntryPoint(name, _BUILT_IN[name], ENTRY_POINT_GROUP)
    else:
        plugins = {each.name: each for each in entry_points(group=ENTRY_POINT_GROUP)}
        if name not in plugins:
            raise SettingError(unknown_name("backend", name, [*_BUILT_IN, *plugins]))
        entry = plugins[name]
    backend: Backend = entry.load()(opening)
    return backend

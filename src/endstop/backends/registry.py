"""Finding a backend by name."""

from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points

from endstop.backends.options import parse_options
from endstop.backends.protocol import Backend, Opening
from endstop.contract.errors import SettingError
from endstop.contract.names import unknown_name

ENTRY_POINT_GROUP = "endstop.backends"
OUTSIDE_ENGINES = ("vllm", "sglang", "trtllm", "megatron", "dynamo", "llamacpp")
_BUILT_IN = {"local": "endstop.backends.local:LocalBackend"} | {
    name: f"endstop.backends.adapters.{name}:open_backend" for name in OUTSIDE_ENGINES
}


def open_backend(name: str, opening: Opening) -> Backend:
    if name in _BUILT_IN:
        entry = EntryPoint(name, _BUILT_IN[name], ENTRY_POINT_GROUP)
    else:
        plugins = {each.name: each for each in entry_points(group=ENTRY_POINT_GROUP)}
        if name not in plugins:
            raise SettingError(unknown_name("backend", name, [*_BUILT_IN, *plugins]))
        entry = plugins[name]
    open_one: Callable[[Opening], Backend] = entry.load()
    urls = [url.strip() for url in (opening.url or "").split(",") if url.strip()]
    if len(urls) < 2:
        return open_one(replace(opening, url=urls[0]) if urls else opening)

    from endstop.backends.outside.connection import CommonOptions
    from endstop.backends.pool.backend import Pool

    retries = parse_options(
        CommonOptions, name, {"max_retries": opening.options.get("max_retries")}
    )
    options = opening.options | {"max_retries": 0}
    return Pool(
        [open_one(replace(opening, url=url, options=options)) for url in urls], retries.max_retries
    )

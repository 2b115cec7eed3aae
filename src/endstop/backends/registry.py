"""Finding a backend by name."""

from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points

from endstop.backends.adapters import OUTSIDE_ENGINES, load_adapter
from endstop.backends.options import parse_options
from endstop.backends.outside.connection import CommonOptions
from endstop.backends.pool.backend import Pool
from endstop.backends.protocol import Backend, Opening
from endstop.contract.errors import SettingError
from endstop.contract.names import unknown_name

ENTRY_POINT_GROUP = "endstop.backends"


def _opener(name: str) -> Callable[[Opening], Backend]:
    if name in OUTSIDE_ENGINES:
        return load_adapter(name).open
    local = EntryPoint("local", "endstop.backends.local:LocalBackend", ENTRY_POINT_GROUP)
    plugins = () if name == "local" else entry_points(group=ENTRY_POINT_GROUP)
    entries = {each.name: each for each in (local, *plugins)}
    if name not in entries:
        raise SettingError(unknown_name("backend", name, [*entries, *OUTSIDE_ENGINES]))
    return entries[name].load()  # type: ignore[no-any-return]


def open_backend(name: str, opening: Opening) -> Backend:
    """Several URLs make a pool, which does its replicas' retrying."""
    open_one = _opener(name)
    urls = [url.strip() for url in (opening.url or "").split(",") if url.strip()]
    if len(urls) < 2:
        return open_one(replace(opening, url=urls[0]) if urls else opening)
    given = {option: opening.options.get(option) for option in ("max_retries", "timeout")}
    options = opening.options | {"max_retries": 0}
    replicas = [open_one(replace(opening, url=url, options=options)) for url in urls]
    common = parse_options(CommonOptions, name, given)
    return Pool(replicas, common.max_retries, common.timeout)

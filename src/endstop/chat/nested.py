"""Walks over the JSON-like values that messages and tools are made of."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from endstop.contract.errors import PromptError
from endstop.contract.limits import MAX_CHAT_DEPTH

_CONTAINERS = (dict, list, tuple, Mapping)


def nests_too_deeply(value: Any) -> bool:
    """What passes is safe to recurse over. A cyclic value does not pass."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_CHAT_DEPTH):
        inside = (v for c in level for v in (c.values() if isinstance(c, (dict, Mapping)) else c))
        found = {id(v): v for v in inside if type(v) is not str and isinstance(v, _CONTAINERS)}
        if not (level := list(found.values())):
            return False
    return True


def check_depth(value: Any, subject: str) -> None:
    if nests_too_deeply(value):
        raise PromptError(f"{subject} nests deeper than the limit of {MAX_CHAT_DEPTH} levels.")


def strings_in(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(each := pending.pop(), str):
            yield each
        elif isinstance(each, Mapping):
            pending += (*each, *each.values())
        elif isinstance(each, list | tuple):
            pending += each


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {with_strings(k, change): with_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [with_strings(each, change) for each in value]
    return change(value) if isinstance(value, str) else value

"""Ranges that say which weight version made which output tokens. They travel in `extra`."""

from collections.abc import Iterable
from typing import Any

KEY = "weight_versions"
Ranges = list[dict[str, Any]]  # `{"version", "start", "end"}`, in order, with gaps where unknown


def shifted(ranges: Ranges, offset: int) -> Ranges:
    return [
        each | {"start": each["start"] + offset, "end": each["end"] + offset} for each in ranges
    ]


def clipped(ranges: Iterable[dict[str, Any]], end: int) -> Ranges:
    return [each | {"end": min(each["end"], end)} for each in ranges if each["start"] < end]


def merged(earlier: Ranges, later: Ranges) -> Ranges:
    """Where they overlap, the later word holds."""
    ranges = clipped(earlier, later[0]["start"]) if later else earlier
    for each in later:
        last = ranges[-1] if ranges else None
        if last and (last["version"], last["end"]) == (each["version"], each["start"]):
            last["end"] = each["end"]
        else:
            ranges.append(dict(each))
    return ranges

"""`TokenColumns`: everything that has one entry for each token."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from itertools import groupby
from operator import attrgetter
from typing import Any, Self

from endstop.contract.completion import TopLogprobs
from endstop.contract.replay import Experts, KeptSet

VersionRange = dict[str, Any]  # `{"version", "start", "end"}`, counted in output tokens


@dataclass(slots=True)
class TokenColumns:
    """Parallel lists, cut and joined together. A column is empty, or as long as `token_ids`.

    A field that is added here is cut at a stop and joined across legs with no more code.
    """

    token_ids: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None
    weight_versions: list[str | None] | None = field(default=None, kw_only=True)  # None: unknown
    inserted: list[bool | None] | None = field(default=None, kw_only=True)  # true if not sampled
    kept_sets: list[KeptSet] | None = field(default=None, kw_only=True)
    # [layers, top_k] of the position before the token, whose logits it was drawn from
    routed_experts: list[Experts | None] | None = field(default=None, kw_only=True)

    def sliced(self, start: int, stop: int | None = None) -> Self:
        columns = {name: getattr(self, name) for name in _COLUMNS}
        return replace(self, **{name: each and each[start:stop] for name, each in columns.items()})

    def extend(self, later: "TokenColumns") -> None:
        """Where only one side has a column, the other side's entries are `None`."""
        all_ours, all_theirs = _beside_the_ids(self), _beside_the_ids(later)
        if any(all_ours) or any(all_theirs):
            for name, ours, theirs in zip(_COLUMNS[1:], all_ours, all_theirs, strict=True):
                if ours:
                    ours += theirs or [None] * len(later.token_ids)
                elif theirs:
                    setattr(self, name, [*[None] * len(self.token_ids), *theirs])
        self.token_ids += later.token_ids

    def inserted_positions(self, start: int = 0) -> list[int]:
        flags = self.inserted or []
        return [position for position in range(start, len(flags)) if flags[position]]

    def set_versions(self, ranges: Iterable[VersionRange]) -> None:
        """Label tokens that are already here, since engines report versions at a request's end."""
        count = len(self.token_ids)
        column = self.weight_versions = self.weight_versions or [None] * count
        for each in ranges:
            start, end = each["start"], min(each["end"], count)
            column[start:end] = [each["version"]] * (end - start)

    def version_ranges(self) -> list[VersionRange]:
        """Each run of tokens that one version made. Unknown tokens are in no range."""
        ranges, end = [], 0
        for version, run in groupby(self.weight_versions or ()):
            start, end = end, end + len(list(run))
            if version is not None:
                ranges.append({"version": version, "start": start, "end": end})
        return ranges


_COLUMNS = [each.name for each in fields(TokenColumns)]
_beside_the_ids = attrgetter(*_COLUMNS[1:])

"""The ways in which a schema's grammar differs from the schema, and how each is told to users."""

from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Departures:
    unenforced: set[str] = field(default_factory=set)  # keywords that the output may break
    narrowed: set[str] = field(default_factory=set)  # keywords that shut out some valid values
    unanchored: set[str] = field(default_factory=set)  # patterns that are matched whole
    outside: set[str] = field(default_factory=set)  # references to other documents

    def explained(self) -> Iterator[tuple[str, str]]:
        """A reason and a way out for each kind."""
        if self.unenforced:
            yield (
                f"the grammar does not enforce {', '.join(sorted(self.unenforced))} as used here",
                "check grammar_complete on each completion, or write the schema without that",
            )
        if self.narrowed:
            yield (
                f"the grammar shuts out some values that {', '.join(sorted(self.narrowed))} allows",
                "write the schema without that",
            )
        if self.unanchored:
            yield (
                f"the pattern {min(self.unanchored)[:80]!r} has no anchor, and is matched against "
                "the whole string",
                "put it between ^ and $, with .* at an end that should be open",
            )
        if self.outside:
            yield (
                f"{min(self.outside)[:200]!r} is never fetched, so a value under it is not "
                "constrained, and never counts as complete",
                "copy that schema into $defs",
            )

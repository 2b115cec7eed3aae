"""The beam searches in an engine, and their beams' places in its scheduler."""

from collections.abc import Iterable

from endstop.contract.errors import EndstopError
from endstop.contract.sample import Chunk
from endstop.engine.beams import BeamSearch
from endstop.engine.scheduler import Scheduler
from endstop.engine.sequence import Sequence

Outcome = tuple[Sequence, Chunk | EndstopError]


class BeamSearches:
    """The `n` samples of a request arrive one by one. Each is a *reader* of the same search."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._by_request: dict[str, BeamSearch] = {}
        self.of_beam: dict[Sequence, BeamSearch] = {}

    def add(self, reader: Sequence) -> None:
        if (key := _request_key(reader)) not in self._by_request:
            root = reader.fork()
            self._by_request[key] = self.of_beam[root] = BeamSearch(root)
            self._scheduler.add(root)
        self._by_request[key].readers.append(reader)

    def remove(self, reader: Sequence) -> None:
        search = self._by_request.get(_request_key(reader))
        if search and reader in search.readers:
            if len(search.readers) == 1:
                self._end(search)
            search.readers.remove(reader)

    def restart(self) -> None:
        """Scores from different weights cannot be compared."""
        for search in list(self._by_request.values()):
            self._end(search)
            for reader in search.readers:
                self.add(reader)

    def fail(self, beam: Sequence, error: EndstopError) -> list[Outcome]:
        search = self.of_beam[beam]
        self._end(search)
        return [(reader, error) for reader in search.readers]

    def advance(self, offered: Iterable[Sequence]) -> list[Outcome]:
        """Advance each search whose beams have all offered their candidates, now or earlier."""
        outcomes: list[Outcome] = []
        in_this_step = {beam: self.of_beam[beam] for beam in offered if beam in self.of_beam}
        for search in dict.fromkeys(in_this_step.values()):
            if not search.has_all_offers:
                continue
            parents, childless = list(search.beams), in_this_step.keys() & search.beams.keys()
            for parent, child in search.advance():
                self.of_beam[child] = search
                if parent in childless:
                    childless.remove(parent)
                    self._scheduler.hand_over(parent, child)
                else:  # it finds all but its last page in the prefix cache
                    self._scheduler.add(child, first=True)
            for parent in parents:
                del self.of_beam[parent]
            if not search.beams:
                self._end(search)
                outcomes += [(each, search.result(each.sample.index)) for each in search.readers]
        # A beam that waits for the others must not hold pages that they need.
        for beam in in_this_step:
            self._scheduler.remove(beam)
        return outcomes

    def _end(self, search: BeamSearch) -> None:
        del self._by_request[_request_key(search.readers[0])]
        for beam in search.beams:
            del self.of_beam[beam]
            self._scheduler.remove(beam)


def _request_key(reader: Sequence) -> str:
    return f"{reader.sample.model_input.cache_key().hex()} {reader.sample.params!r}"

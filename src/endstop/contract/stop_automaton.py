"""An Aho-Corasick automaton over the bytes of a set of stop strings."""

import zlib
from collections import deque
from functools import lru_cache


class StopAutomaton:
    """A state is the longest tail of the bytes so far that begins a stop. State 0 is no tail."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.checksum = zlib.crc32(ascii(stops).encode())
        self.first_characters = frozenset(stop[0] for stop in stops)
        self.children: list[dict[int, int]] = [{}]
        self.match: list[str | None] = [None]  # the longest stop that ends in this state
        depth = [0]
        for stop in stops:
            state = 0
            for byte in stop.encode():
                if byte not in self.children[state]:
                    self.children[state][byte] = len(depth)
                    self.children.append({})
                    self.match.append(None)
                    depth.append(depth[state] + 1)
                state = self.children[state][byte]
            self.match[state] = stop

        self.fallback = [0] * len(depth)
        self.undecided = depth  # how many of the last bytes may yet turn out to begin a stop
        queue = deque(self.children[0].values())
        while queue:
            state = queue.popleft()
            shorter = self.fallback[state]
            self.match[state] = self.match[state] or self.match[shorter]
            if not self.children[state]:
                self.undecided[state] = self.undecided[shorter]
            for byte, child in self.children[state].items():
                self.fallback[child] = self.step(shorter, byte)
                queue.append(child)

    def step(self, state: int, byte: int) -> int:
        while state and byte not in self.children[state]:
            state = self.fallback[state]
        return self.children[state].get(byte, 0)


@lru_cache(maxsize=32)
def stop_automaton(stops: tuple[str, ...]) -> StopAutomaton:
    return StopAutomaton(stops)

"""Which replica gets a prompt."""

import hashlib
import time
from array import array
from collections import Counter, OrderedDict

from endstop.backends.pool.replica import Replica

_REMEMBERED_PROMPTS = 1 << 16
_TOLERATED_LEAD = 32  # in samples, beyond twice the lightest load

_Key = tuple[int, bytes]  # a prompt's length and hash


class Router:
    """Remembers where prompts went. A later turn begins with an earlier turn's prompt."""

    def __init__(self) -> None:
        self._homes: OrderedDict[_Key, Replica] = OrderedDict()
        self._lengths: Counter[int] = Counter()

    def choose(self, prompt: list[int], up: list[Replica]) -> Replica:
        sound = [each for each in up if not each.has_just_failed]
        sound = sound or [min(up, key=lambda replica: replica.last_failed)]
        lightest = min(sound, key=lambda replica: (replica.load, replica.last_given))
        [key] = _keys(prompt, [len(prompt)])
        home = self._homes.get(key)
        if home is None:
            prefixes = _keys(prompt, sorted(each for each in self._lengths if each < len(prompt)))
            home = next(filter(None, map(self._homes.get, reversed(prefixes))), None)
            # A preamble that was once sent alone must not draw every prompt to one replica.
            if home and home.load > 2 * lightest.load + _TOLERATED_LEAD:
                home = None
        if home is None or home not in sound:
            home, lightest.last_given = lightest, time.monotonic()
        self._remember(key, home)
        return home

    def _remember(self, key: _Key, home: Replica) -> None:
        self._lengths[key[0]] += self._homes.pop(key, None) is None
        self._homes[key] = home
        if len(self._homes) > _REMEMBERED_PROMPTS:
            self._lengths[self._homes.popitem(last=False)[0][0]] -= 1


def _keys(prompt: list[int], lengths: list[int]) -> list[_Key]:
    """Of the prefixes of these lengths, which rise."""
    packed, digest, done, keys = array("i", prompt), hashlib.blake2b(digest_size=8), 0, []
    for length in lengths:
        digest.update(packed[done:length])
        keys.append((done := length, digest.digest()))
    return keys

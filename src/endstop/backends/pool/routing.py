"""Which replica gets a prompt."""

import time
from collections import OrderedDict
from itertools import islice

from endstop.backends.pool.replica import Replica
from endstop.contract.model_input import PAGE_TOKENS, ModelInput

_REMEMBERED_KEYS = 1 << 17  # two for each prompt
_PAGES_SEARCHED = 8  # bounds the cost where many prompts share all but their last tokens
_TOLERATED_LEAD = 32  # in samples, beyond twice the lightest load


class Router:
    """Sends a prompt to the replica that has its prefix cached, or else to the least loaded."""

    def __init__(self) -> None:
        # By cache key: where each prompt went. A prompt's full pages are a key too, with no
        # replica, which tells a longer prompt in what page to look for its earlier turn.
        self._homes: OrderedDict[bytes, Replica | None] = OrderedDict()
        self._session_homes: OrderedDict[str, Replica] = OrderedDict()

    def choose(self, prompt: ModelInput, up: list[Replica], session: str | None = None) -> Replica:
        """A session stays where its first prompt went, whatever its later ones are."""
        if session is None:
            return self._by_prompt(prompt, up)
        home = self._session_homes.pop(session, None)
        if home is None or home not in up or home.has_just_failed:
            home = self._by_prompt(prompt, up)
        self._session_homes[session] = home
        if len(self._session_homes) > _REMEMBERED_KEYS:
            self._session_homes.popitem(last=False)
        return home

    def _by_prompt(self, prompt: ModelInput, up: list[Replica]) -> Replica:
        healthy = [each for each in up if not each.has_just_failed]
        healthy = healthy or [min(up, key=lambda replica: replica.last_failed)]
        lightest = min(healthy, key=lambda replica: (replica.load, replica.last_given))
        key, full_pages = prompt.cache_key(), prompt.page_keys[-1]
        home = self._homes.get(key)
        if home is None:
            home = self._home_of_earlier_turn(prompt)
            # A preamble that was once sent alone must not draw every prompt to one replica.
            if home and home.load > 2 * lightest.load + _TOLERATED_LEAD:
                home = None
        if home is None or home not in healthy:
            home, lightest.last_given = lightest, time.monotonic()
        self._remember(full_pages, self._homes.get(full_pages))
        self._remember(key, home)
        return home

    def _home_of_earlier_turn(self, prompt: ModelInput) -> Replica | None:
        """The replica of the longest remembered prompt that this one begins with."""
        keys = prompt.page_keys
        marked = (page for page in reversed(range(len(keys))) if keys[page] in self._homes)
        for start in (page * PAGE_TOKENS for page in islice(marked, _PAGES_SEARCHED)):
            for length in reversed(range(start, min(start + PAGE_TOKENS, len(prompt.token_ids)))):
                if home := self._homes.get(prompt.cache_key(length)):
                    return home
        return None

    def _remember(self, key: bytes, home: Replica | None) -> None:
        self._homes[key] = home
        self._homes.move_to_end(key)
        if len(self._homes) > _REMEMBERED_KEYS:
            self._homes.popitem(last=False)

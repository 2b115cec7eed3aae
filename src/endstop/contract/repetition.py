"""Finds when an output ends in several copies of one pattern of token ids."""

from collections.abc import Mapping, Sequence

STOP_REASON = "repetition_detected"  # as in vLLM


class RepetitionDetector:
    """vLLM's rule, without comparing whole patterns again at each token."""

    def __init__(
        self, setting: Mapping[str, int], recent: Sequence[int], runs: Mapping[int, int]
    ) -> None:
        self._longest, self._copies = setting["max_pattern_size"], setting["min_count"]
        self._shortest = setting["min_pattern_size"] or 1
        self.recent = list(recent)  # the last ids, newest first
        # By pattern size: how many of the last ids each equal the id that many places before.
        self.runs = dict(runs)

    def add(self, token: int) -> bool:
        """Whether the output now ends in enough copies."""
        recent, runs, size = self.recent, {}, self._shortest - 1
        for _ in range(recent[size:].count(token)):
            size = recent.index(token, size) + 1
            runs[size] = self.runs.get(size, 0) + 1
        recent.insert(0, token)
        del recent[self._longest :]
        self.runs = runs
        return any(run >= size * (self._copies - 1) for size, run in runs.items())

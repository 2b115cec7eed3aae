"""One pass over every row: the checks that need no weights, and a sample to rescore."""

import hashlib
import heapq
import random
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from endstop.audit.reader import RowReader
from endstop.audit.rollouts import Rollout
from endstop.batch.row import RawRow
from endstop.checkpoint import Checkpoint
from endstop.contract.errors import EndstopError, InputError
from endstop.contract.names import counted, quote
from endstop.contract.params import SAMPLING_VALUES
from endstop.contract.stop_matcher import StopMatcher

Progress = Callable[[str, int, int | None], None]  # the stage, how much is done, and of how much

_PROMPT_TOKENS_A_TOKEN = 10  # what a prompt takes of the budget
_LEAST_ROLLOUTS = 8  # in a sample of long ones, which are cut short to fit
_ROLLOUTS_REMEMBERED = 200_000  # copies further apart than this go unseen
_SETS_OF_COPIES = 256
_SUSPECTS = 8  # of each kind, rescored beside the random sample
_TOKENS_OF_A_SUSPECT = 256


@dataclass
class Copies:
    """Rollouts that have the same prompt, settings and tokens."""

    rollout: Rollout
    rows: list[int]
    seeds: set[int | None]
    group: bytes


@dataclass
class Overruns:
    """The rollouts that go on after their stop."""

    rows: list[int] = field(default_factory=list)
    tokens: int = 0
    are_padding: bool = True
    example: str = ""


class Survey:
    """What is known of a whole source. `sample` and `suspects` are cut at their stops."""

    def __init__(self, checkpoint: Checkpoint, budget: int) -> None:
        self._checkpoint, self._budget = checkpoint, budget
        self.rows = self.bad_rows = 0
        self.first_problem = ""
        self.lengths: Counter[int] = Counter()
        self.finish_reasons: Counter[str] = Counter()
        self.overruns = Overruns()
        self.miscounted_rows: list[int] = []  # those with more or fewer logprobs than ids
        self.copies: dict[bytes, Copies] = {}
        self.group_sizes: Counter[bytes] = Counter()
        self.sample: list[Rollout] = []
        self.suspects: list[Rollout] = []  # picked for what they hold, so not a fair sample
        self.limits: dict[Rollout, int] = {}  # how many tokens to rescore, where not all
        self.is_whole = True
        self._seen: dict[bytes, tuple[int, int | None]] = {}
        self._reservoir: list[tuple[float, int, Rollout]] = []
        self._cost, self._cutoff, self._random = 0, 0.0, random.Random(0)

    def read(self, rows: Iterable[RawRow], reader: RowReader, progress: Progress) -> None:
        for number, raw in enumerate(rows):
            self.rows += 1
            try:
                rollouts = reader.rollouts(number, raw)
            except EndstopError as error:
                self.bad_rows += 1
                self.first_problem = self.first_problem or f"{raw.place}: {error}"
                continue
            for rollout in rollouts:
                self._add(rollout)
            progress("Reading rows", self.rows, None)
        if 2 * self.bad_rows > self.rows:
            raise InputError(
                f"{self.bad_rows:,} of {counted(self.rows, 'row')} cannot be audited. "
                f"The first is {self.first_problem}"
            )
        if not self.rows:
            raise InputError("There are no rows to audit.")
        if not self._reservoir:
            raise InputError(f"There is no sampled token in {counted(self.rows, 'row')}.")
        self._finish()

    def _add(self, rollout: Rollout) -> None:
        self.lengths[len(rollout.token_ids)] += 1
        matcher = StopMatcher(
            self._checkpoint, rollout.params, prompt_token_ids=rollout.prompt_token_ids
        )
        matcher.feed(rollout.token_ids)
        matcher.abort()
        derived = "unfinished" if matcher.finish_reason == "abort" else str(matcher.finish_reason)
        self.finish_reasons[rollout.finish_reason or derived] += 1
        if (end := len(matcher.token_ids)) < len(rollout.token_ids):
            self._add_overrun(rollout, matcher)
            rollout = _head(rollout, end)
        if not rollout.token_ids:
            return
        if rollout.extra_logprobs:
            self.miscounted_rows.append(rollout.row)
            self.suspects += [rollout] if len(self.suspects) < _SUSPECTS else []
        self._look_for_copies(rollout)
        self._draw(rollout)

    def _add_overrun(self, rollout: Rollout, matcher: StopMatcher) -> None:
        checkpoint, found, end = self._checkpoint, self.overruns, len(matcher.token_ids)
        rest, stop = rollout.token_ids[end:], matcher.stop_reason
        found.rows.append(rollout.row)
        found.tokens += len(rest)
        found.are_padding &= len(set(rest)) == 1 and rest[0] in checkpoint.special_token_ids
        if not found.example:
            if isinstance(stop, int):
                ending = f"the stop id {stop} ({quote(checkpoint.text_of([stop]))})"
            elif matcher.finish_reason == "stop":
                ending = f"the stop string {quote(stop)}"
            else:
                ending = "max_tokens" if stop is None else "a repetition"
            found.example = (
                f"Row {rollout.row} ends after {counted(end, 'token')}, on {ending}, "
                f"and goes on with {quote(checkpoint.text_of(rest[:16]))}."
            )

    def _look_for_copies(self, rollout: Rollout) -> None:
        group, key = identity(rollout)
        self.group_sizes[group] += 1
        if key not in self._seen:
            if len(self._seen) == _ROLLOUTS_REMEMBERED:
                self._seen.clear()
                groups = {each.group for each in self.copies.values()} | {group}
                self.group_sizes = Counter({each: self.group_sizes[each] for each in groups})
            self._seen[key] = rollout.row, rollout.seed
            return
        row, seed = self._seen[key]
        copies = self.copies.setdefault(key, Copies(rollout, [row], {seed}, group))
        copies.rows.append(rollout.row)
        copies.seeds.add(rollout.seed)
        if len(self.copies) > 2 * _SETS_OF_COPIES:
            self.copies = dict(self._oddest_copies(_SETS_OF_COPIES))

    def _oddest_copies(self, count: int) -> list[tuple[bytes, Copies]]:
        def surprise(item: tuple[bytes, Copies]) -> float:
            rollout = item[1].rollout
            known = [each for each in rollout.logprobs or () if each < 0]
            return -sum(known) if known else len(rollout.token_ids)

        return heapq.nlargest(count, self.copies.items(), key=surprise)

    def _draw(self, rollout: Rollout) -> None:
        """Each rollout gets a random priority, and the highest that fill the budget stay."""
        if (priority := self._random.random()) < self._cutoff:
            return
        heapq.heappush(self._reservoir, (priority, self.lengths.total(), rollout))
        self._cost += _cost(rollout)
        while len(self._reservoir) > _LEAST_ROLLOUTS and self._cost > self._budget:
            self._cutoff, _, dropped = heapq.heappop(self._reservoir)
            self._cost, self.is_whole = self._cost - _cost(dropped), False

    def _finish(self) -> None:
        self.sample = [each for *_, each in sorted(self._reservoir, key=lambda entry: entry[1])]
        suspects = self.suspects + [each.rollout for _, each in self._oddest_copies(_SUSPECTS)]
        rest = dict.fromkeys(each for each in suspects if each not in self.sample)
        self.suspects = list(rest)
        self.limits = dict.fromkeys(self.suspects, _TOKENS_OF_A_SUSPECT)
        if sum(len(each.token_ids) for each in self.sample) > self._budget:
            self.limits |= dict.fromkeys(self.sample, -(-self._budget // len(self.sample)))
            self.is_whole = False


def identity(rollout: Rollout) -> tuple[bytes, bytes]:
    """Hashes of its group, which is a prompt and its settings, and of its tokens in that group."""
    settings = repr([getattr(rollout.params, name) for name in SAMPLING_VALUES])
    digest = hashlib.blake2b(settings.encode(), digest_size=12)
    digest.update(array("I", rollout.prompt_token_ids))
    group = digest.digest()
    digest.update(group + array("I", rollout.token_ids).tobytes())
    return group, digest.digest()


def _cost(rollout: Rollout) -> int:
    return len(rollout.token_ids) + len(rollout.prompt_token_ids) // _PROMPT_TOKENS_A_TOKEN


def _head(rollout: Rollout, count: int) -> Rollout:
    logprobs = rollout.logprobs and rollout.logprobs[:count]
    return replace(rollout, token_ids=rollout.token_ids[:count], logprobs=logprobs)

"""`CompactLogits`: enough of each position's logits to try any temperature and filter on it.

A token's *depth* is how far its logit is below the highest. The likeliest tokens are kept one by
one, and the rest as a histogram. A test holds this to sampling/reference.py.
"""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from endstop.audit.hypotheses import Sampling
from endstop.contract.values import LogprobsMode

BANNED = 1e4  # the depth of a token that has no mass
_SINGLE, _BINS = 128, 128
_DEPTH_OF_BINS = 30.0  # below the last single token; the last bin takes all that is deeper


@dataclass(frozen=True)
class CompactLogits:
    """An entry is a single token or a bin. Depths are after bias, penalties and bans."""

    depths: Tensor  # [positions, entries]: the mean in each entry
    edges: Tensor  # [positions, entries]: the depth at which each ends, ascending
    counts: Tensor  # [positions, entries]
    bin_width: Tensor  # [positions]
    token_depths: Tensor  # [positions, tokens]: of the tokens asked for, the sampled one first
    raw_logprobs: Tensor  # [positions, tokens]

    @classmethod
    def of(cls, raw: Tensor, edited: Tensor, token_ids: Tensor) -> Self:
        """The logits are [positions, vocabulary], and `token_ids` is [positions, tokens]."""
        depths = (edited.amax(1, keepdim=True) - edited).nan_to_num_(BANNED, BANNED)
        singles, single_ids = depths.topk(min(_SINGLE, depths.shape[1]), largest=False)
        start, is_banned = singles[:, -1:], depths >= BANNED
        span = depths.masked_fill(is_banned, 0).amax(1, keepdim=True) - start
        width = span.clamp(1e-3, _DEPTH_OF_BINS) / (_BINS - 1)
        bins = ((depths - start) / width).clamp_(0, _BINS - 1).long()
        bins.masked_fill_(is_banned, _BINS).scatter_(1, single_ids, _BINS)  # a bin to discard
        empty = depths.new_zeros(len(depths), _BINS + 1)
        counts = empty.scatter_add(1, bins, depths.new_ones(1).expand_as(depths))[:, :-1]
        means = empty.scatter_add(1, bins, depths)[:, :-1] / counts.clamp(min=1)
        edges = start + width * torch.arange(1, _BINS + 1, device=width.device)
        return cls(
            torch.cat([singles, means], 1).cpu(),
            torch.cat([singles, edges], 1).cpu(),
            torch.cat([torch.ones_like(singles), counts], 1).cpu(),
            width[:, 0].cpu(),
            depths.gather(1, token_ids).cpu(),
            (raw.gather(1, token_ids) - raw.logsumexp(1, keepdim=True)).cpu(),
        )

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, f.name) for part in parts]) for f in fields(cls)))

    def __getitem__(self, positions: Tensor) -> Self:
        return type(self)(*(getattr(self, each.name)[positions] for each in fields(self)))

    def logprobs(
        self, mode: LogprobsMode, sampling: Sampling, token: int = 0, slack: Tensor | None = None
    ) -> Tensor:
        """[positions]. A token outside the kept set is scored as if it were inside."""
        if mode == "raw":
            return self.raw_logprobs[:, token]
        if not sampling.temperature:
            sampling = Sampling()
        cut = self.cut(sampling if mode == "processed" else sampling.unfiltered, slack)
        total = self.mass(sampling.temperature, cut).log()
        return (-self.token_depths[:, token] / sampling.temperature - total).clamp(max=0)

    def cut(self, sampling: Sampling, slack: Tensor | None = None) -> Tensor | None:
        """The depth of the last token kept, or `None` if there is no filter.

        With `slack`, the deepest cut that logits wrong by so much can give; if it is negative,
        the shallowest.
        """
        temperature, top_k, top_p, min_p = sampling if sampling.temperature else Sampling(top_k=1)
        cuts, total = [], None
        if top_k:
            count = torch.full_like(self.bin_width, top_k)
            cuts.append(self._depth_at(self._running_counts, count, slack))
            total = cuts[0]
        if top_p < 1:
            odds = torch.full_like(self.bin_width, math.log(top_p / (1 - top_p)))
            share = (odds if slack is None else odds + slack / temperature).sigmoid()
            mass = share * self.mass(temperature, total)
            cuts.append(self._depth_at(self._running_mass(temperature), mass, slack))
        if min_p:
            depth = torch.full_like(self.bin_width, -temperature * math.log(min_p))
            cuts.append(depth if slack is None else depth + slack)
        return torch.stack(cuts).amin(0).clamp(min=0) if cuts else None

    def mass(self, temperature: float, cut: Tensor | None = None) -> Tensor:
        """The summed weight of the tokens down to `cut`, where the likeliest weighs 1."""
        running = self._running_mass(temperature)
        if cut is None:
            return running[:, -1]
        entry = self._last_at_most(torch.searchsorted(self.edges, cut[:, None], right=True))
        share = (1 - (_at(self.edges, entry) - cut) / self.bin_width).clamp(0, 1)
        share *= entry[:, 0] >= self._singles
        return _at(running, entry).lerp(_at(running, entry + 1), share)

    def error(self, sampling: Sampling) -> Tensor:
        """How far off a processed logprob may be, where the cut falls inside a bin."""
        if (cut := self.cut(sampling)) is None or not sampling.temperature:
            return torch.zeros_like(self.bin_width)
        entry = self._last_at_most(torch.searchsorted(self.edges, cut[:, None]))
        tokens = (1 + _at(self.counts, entry).sqrt()) * (entry[:, 0] >= self._singles)
        return tokens * (-cut / sampling.temperature).exp() / self.mass(sampling.temperature, cut)

    def depth_of_rank(self, rank: int) -> Tensor:
        return self._depth_at(self._running_counts, torch.full_like(self.bin_width, rank), None)

    def _depth_at(self, running: Tensor, target: Tensor, slack: Tensor | None) -> Tensor:
        """The depth at which a running total reaches `target`."""
        entry = self._last_at_most(torch.searchsorted(running, target[:, None]) - 1).clamp(min=0)
        before, after = _at(running, entry), _at(running, entry + 1)
        width = self.bin_width * (entry[:, 0] >= self._singles)
        share = ((after - target) / (after - before).clamp(min=1e-30)).clamp(0, 1)
        depth = _at(self.edges, entry) - width * share
        if slack is None:
            return depth
        # The last token kept can drop out only by changing places with the next.
        following = torch.where(width > 0, depth, _at(self.edges, self._last_at_most(entry + 1)))
        shallow = depth.minimum(following + slack - width)
        return torch.where(slack < 0, shallow, depth + slack + width)

    def _last_at_most(self, entry: Tensor) -> Tensor:
        return entry.clamp(max=self.edges.shape[1] - 1)

    @property
    def _singles(self) -> int:
        return self.edges.shape[1] - _BINS

    @cached_property
    def _running_counts(self) -> Tensor:
        return _running(self.counts)

    @cached_property
    def _masses(self) -> dict[float, Tensor]:
        return {}

    def _running_mass(self, temperature: float) -> Tensor:
        if temperature not in self._masses:
            if len(self._masses) * self.counts.numel() > 1 << 24:
                self._masses.clear()
            # Clamped, since exp is slow where it underflows.
            weights = (self.depths / -temperature).clamp_(min=-80).exp_()
            self._masses[temperature] = _running(weights.mul_(self.counts))
        return self._masses[temperature]


def _running(values: Tensor) -> Tensor:
    """[positions, entries + 1]: the total before each entry, and then that of all."""
    return torch.nn.functional.pad(values.cumsum(1), (1, 0))


def _at(table: Tensor, entry: Tensor) -> Tensor:
    return table.gather(1, entry)[:, 0]

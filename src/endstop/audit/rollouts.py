"""What the audit knows of a sampled sequence."""

from dataclasses import dataclass, field

from endstop.contract.params import SamplingParams


@dataclass(kw_only=True, eq=False)
class Rollout:
    """One sampled sequence. A row has several if it has several turns."""

    row: int
    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float] | None  # NaN where unknown; there may be more or fewer than ids
    params: SamplingParams  # resolved
    seed: int | None = None
    is_ours: bool = False  # Endstop recorded it, so it says what is only approximate
    approximate: list[str] = field(default_factory=list)
    inserted: frozenset[int] = frozenset()
    weight_versions: list[tuple[str, int, int]] = field(default_factory=list)  # name, start, end
    finish_reason: str | None = None

    @property
    def extra_logprobs(self) -> int:
        return 0 if self.logprobs is None else len(self.logprobs) - len(self.token_ids)

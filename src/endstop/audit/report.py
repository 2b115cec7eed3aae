"""What an audit returns. docs/formats.md describes its JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from endstop.audit.html_report import html_report
from endstop.audit.wording import name_rows
from endstop.contract.names import counted

FORMAT_VERSION = 1

Cause = Literal[
    "temperature",
    "filter",
    "logprobs_mode",
    "shift",
    "retokenized",
    "weights",
    "past_stop",
    "identical_samples",
]


@dataclass(kw_only=True)
class Finding:
    """One way in which the rollouts are not what is claimed."""

    cause: Cause
    message: str
    evidence: list[str]
    fix: str
    rows: list[int]  # numbers in the input, from 0
    claimed: dict[str, Any] = field(default_factory=dict)
    fitted: dict[str, Any] = field(default_factory=dict)


@dataclass
class PlotData:
    """What the HTML page draws."""

    # For some tokens: the recorded and the rescored logprob as claimed, and then under the fit.
    logprobs: list[list[float]] = field(default_factory=list)
    # For each range of ranks: the tokens sampled, and those that the claims and the fit expect.
    ranks: dict[str, list[float]] = field(default_factory=dict)
    gaps: dict[int, float] = field(default_factory=dict)  # by row, in units of bfloat16's noise
    lengths: dict[int, int] = field(default_factory=dict)  # how many rollouts have each


@dataclass
class AuditReport:
    """`findings` has the likeliest first, and is empty for sound rollouts."""

    model: str
    findings: list[Finding]
    notes: list[str]
    summary: dict[str, Any]
    plot_data: PlotData = field(default_factory=PlotData, repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "findings": list(map(asdict, self.findings)),
            "notes": self.notes,
            "summary": self.summary,
        }

    def to_html(self) -> str:
        """One page with no scripts."""
        return html_report(self)

    def __str__(self) -> str:
        lines = []
        for each in self.findings:
            lines += [f"{each.cause}: {each.message}", f"  Where: {name_rows(each.rows)}"]
            lines += [f"  Evidence: {line}" for line in each.evidence] + [f"  Fix: {each.fix}", ""]
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes), self.verdict])

    @property
    def verdict(self) -> str:
        found = counted(len(self.findings), "finding") if self.findings else "No findings"
        return (
            f"{found} in {counted(self.summary['rows'], 'row')}. "
            f"{self.summary['rescored_tokens']:,} of "
            f"{counted(self.summary['tokens'], 'token')} rescored."
        )

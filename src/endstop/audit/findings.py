"""Each finding in plain words, with its evidence and its fix."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from endstop.audit.copies import Improbable
from endstop.audit.report import Finding
from endstop.audit.retokenized import Break
from endstop.audit.rollouts import Rollout
from endstop.audit.stale import Stale
from endstop.audit.survey import Overruns
from endstop.audit.wording import name_rows
from endstop.contract.names import counted, quote

_EXAMPLES = 3
_RECORD_THE_IDS = (
    "Keep the token ids that the engine sampled, and never rebuild them from text. On vLLM ask for "
    "return_token_ids; on SGLang read output_ids. Endstop's token_ids are always the sampled ones."
)
_CHECK_THE_WEIGHTS = (
    "Audit with the checkpoint that sampled these rows. If this is that one, check that each "
    "replica got the update and emptied its prefix cache, that no adapter or quantization differs, "
    "and that the prompt ids have no padding. An unclaimed penalty or bias looks the same."
)


class Weighed(NamedTuple):
    """A finding, and the evidence for it in nats."""

    weight: float
    finding: Finding


def likeliest_first(found: Sequence[Weighed]) -> list[Finding]:
    """What is said of several parts of a file is said once."""
    merged: dict[str, Weighed] = {}
    for weight, finding in sorted(found, key=lambda each: -each.weight):
        if earlier := merged.get(finding.message):
            weight += earlier.weight
            earlier.finding.rows = sorted({*earlier.finding.rows, *finding.rows})
        merged[finding.message] = Weighed(weight, earlier.finding if earlier else finding)
    return [each.finding for each in sorted(merged.values(), key=lambda each: -each.weight)]


def rows_with_other_logprobs(found: Iterable[Finding]) -> set[int]:
    """Those whose logprobs are known not to belong to their ids under this model."""
    causes = "shift", "retokenized", "weights"
    return {row for each in found if each.cause in causes for row in each.rows}


def retokenized(
    breaks: Mapping[Rollout, Break | None], unseen: list[int], weight: float
) -> Weighed:
    """`unseen` are rows that were not rescored, and have more or fewer logprobs than ids."""
    miscounts = [_counts(each) for each in breaks if each.extra_logprobs]
    evidence = [each.sign for each in breaks.values() if each and each.sign][:_EXAMPLES]
    evidence += miscounts[:_EXAMPLES]
    evidence.append("In these rows, the ids are just what encoding their text gives.")
    if unseen:
        evidence.append(f"The counts of ids and logprobs differ in {name_rows(unseen)} too.")
    finding = Finding(
        cause="retokenized",
        message="The ids were made by encoding the text again, and are not the sampled ones.",
        evidence=evidence,
        fix=_RECORD_THE_IDS,
        rows=sorted({*(each.row for each in breaks), *unseen}),
    )
    return Weighed(math.inf if miscounts else weight, finding)


def too_canonical(real: int, expected: int, weight: float, rows: list[int]) -> Weighed:
    evidence = (
        f"Sampling at the same positions gave {counted(expected, 'token')} that encoding would "
        f"spell otherwise. The rows have {real:,}, and each is just what encoding its text gives."
    )
    finding = retokenized({}, rows, weight).finding
    finding.evidence = [evidence]
    return Weighed(weight, finding)


def placeholders(claimed: str, rows: list[int]) -> Weighed:
    finding = Finding(
        cause="logprobs_mode",
        message=f"There are placeholders among the logprobs of {counted(len(rows), 'row')}.",
        evidence=["A token far from the likeliest has 0, or the likeliest has no mass."],
        fix="Ask the engine for logprobs, and check that nothing fills in missing ones. For tokens "
        "that were added and not sampled, such as a final EOS, give a loss_mask that is 0 there.",
        rows=rows,
        claimed={"logprobs_mode": claimed},
    )
    return Weighed(math.inf, finding)


def miscounted(rollouts: Sequence[Rollout], unseen: list[int]) -> Weighed:
    finding = Finding(
        cause="shift",
        message="The logprobs do not line up with the ids: their counts differ.",
        evidence=list(map(_counts, rollouts[:_EXAMPLES])),
        fix="Cut and pad the ids and the logprobs together, and keep the stop token in both.",
        rows=sorted({*(each.row for each in rollouts), *unseen}),
    )
    return Weighed(math.inf, finding)


def weights(stale: Stale, rows: list[int]) -> Weighed:
    ratio = stale.misfit.ratio
    evidence = [
        f"Their logprobs differ from this model's by {stale.mean_difference:.3f} on average. That "
        f"is at least {ratio:.1f} times what bfloat16's rounding gives on the same tokens.",
        "No temperature, filter, logprob mode or shift accounts for it.",
    ]
    if stale.rest.tokens:
        evidence.append(f"The other tokens are at {stale.rest.ratio:.1f} times that rounding.")
    if stale.versions:
        named = ", ".join(map(quote, stale.versions))
        evidence.append(f"The tokens are those of weight version {named}.")
    finding = Finding(
        cause="weights",
        message=f"Other or stale weights made {name_rows(rows)}.",
        evidence=evidence,
        fix=_CHECK_THE_WEIGHTS,
        rows=rows,
        fitted={"times_bfloat16_noise": round(ratio, 2), "weight_versions": stale.versions},
    )
    return Weighed(stale.evidence, finding)


def replay_missed(rows: list[int]) -> Weighed:
    finding = Finding(
        cause="weights",
        message=f"Other or stale weights made {name_rows(rows)}.",
        evidence=["Their seeds drew them, but on this model those seeds draw other tokens."],
        fix=_CHECK_THE_WEIGHTS,
        rows=rows,
    )
    return Weighed(len(rows), finding)


def past_stop(overruns: Overruns) -> Weighed:
    rows, count = sorted(set(overruns.rows)), counted(overruns.tokens, "token")
    padding = "Strip the padding, or give a loss_mask that is 0 there."
    stops = (
        "Give the engine every stop id and stop string; `endstop doctor` lists the EOS ids. "
        "If they were meant to go on, claim ignore_eos or min_tokens."
    )
    finding = Finding(
        cause="past_stop",
        message=f"Padding follows the stop in {counted(len(rows), 'row')}."
        if overruns.are_padding
        else f"Sampling went on after a stop in {counted(len(rows), 'row')}.",
        evidence=[overruns.example, f"In all, {count} lie past a stop. They were not rescored."],
        fix=padding if overruns.are_padding else stops,
        rows=rows,
    )
    return Weighed(math.inf, finding)


def identical_samples(sets: Sequence[Improbable], unjudged: int) -> Weighed:
    """`unjudged` other sets were not rescored."""
    evidence, has_one_seed = [], False
    for copies, _, surprise in sorted(sets, key=lambda each: -each.surprise)[:_EXAMPLES]:
        line = (
            f"{name_rows(copies.rows).capitalize()} have the same prompt and the same "
            f"{counted(len(copies.rollout.token_ids), 'token')}, which one draw gives with a "
            f"chance below 1e-{surprise / math.log(10):.0f}."
        )
        if len(copies.seeds) == 1 and None not in copies.seeds:
            line, has_one_seed = f"{line} They all have the seed {copies.rollout.seed}.", True
        evidence.append(line)
    if unjudged:
        evidence.append(f"There are {counted(unjudged, 'more set')} of copies, not rescored.")
    finding = Finding(
        cause="identical_samples",
        message="Samples of one prompt are copies"
        + (", because they share a seed." if has_one_seed else " of each other."),
        evidence=evidence,
        fix="Give each sample a seed of its own, or none, also across replicas and ranks. Check "
        "that no cache answers a repeated request, and that no row is written twice.",
        rows=sorted({row for each in sets for row in each.copies.rows}),
    )
    return Weighed(sum((len(each.rows) - 1) * surprise for each, _, surprise in sets), finding)


def _counts(rollout: Rollout) -> str:
    ids, logprobs = len(rollout.token_ids), len(rollout.logprobs or ())
    return f"Row {rollout.row} has {counted(ids, 'id')} and {counted(logprobs, 'logprob')}."

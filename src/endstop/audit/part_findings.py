"""The findings about settings and logprobs, which come from one `Part` of a file."""

import math
from collections.abc import Iterator

from endstop.audit.findings import Weighed
from endstop.audit.gaps import Explanation, Gaps
from endstop.audit.hypotheses import Sampling
from endstop.audit.parts import Part
from endstop.audit.report import Finding
from endstop.audit.scores import SAMPLED
from endstop.audit.token_fit import TokenFit
from endstop.contract.names import counted

_MEANINGS = {
    "raw": "the model's own, before the temperature",
    "tempered": "after the temperature, before the filters",
    "processed": "after the temperature and the filters",
}
_INHERITED = (
    "transformers and vLLM fill in what a request leaves out from generation_config.json, "
    "which `endstop doctor` shows."
)


def findings_of(part: Part, rows: list[int]) -> Iterator[Weighed]:
    claimed, truth = part.claimed.sampling, part.truth
    if part.tokens and truth.temperature != claimed.temperature:
        yield _temperature(part, part.tokens, rows)
    if part.tokens and truth.temperature and truth[1:] != claimed[1:]:
        yield _filter(part, part.tokens, rows)
    if part.logprobs.is_shifted:
        yield _shift(part, rows)
    if not part.is_in_claimed_mode:
        yield _logprobs_mode(part, rows)


def _temperature(part: Part, tokens: TokenFit, rows: list[int]) -> Weighed:
    claimed, truth = part.claimed.sampling.temperature, part.truth.temperature
    unchanged = part.truth.with_value("temperature", claimed)
    seen, as_claimed, as_fitted = tokens.ranks(part.claimed.sampling, part.truth)["1"]
    weight, evidence = _weighed(part, tokens, unchanged)
    evidence.insert(
        0,
        f"{seen:,.0f} of {counted(len(tokens.scores), 'token')} are the model's likeliest. "
        f"The claims would give about {as_claimed:,.0f}, and the fit {as_fitted:,.0f}.",
    )
    if truth and part.logprobs.mode == "raw":
        low, high = tokens.temperature_range(part.truth)
        evidence.append(f"They put the temperature between {low:.2f} and {high:.2f}.")
    really = f"at temperature {truth}" if truth else "greedily"
    instead = "greedily" if not claimed else f"{claimed}" if truth else f"at temperature {claimed}"
    finding = Finding(
        cause="temperature",
        message=f"These were sampled {really}, not {instead}.",
        evidence=evidence,
        fix=f"Send temperature={claimed} with every request, or train with {truth}. {_INHERITED}",
        rows=rows,
        claimed={"temperature": claimed},
        fitted={"temperature": truth},
    )
    return Weighed(weight, finding)


def _filter(part: Part, tokens: TokenFit, rows: list[int]) -> Weighed:
    truth, claimed = part.truth, part.claimed.sampling.with_value("temperature", part.truth[0])
    fitted, was = truth.changes_from(claimed), claimed.changes_from(truth)
    weight, evidence = _weighed(part, tokens, claimed)
    count = counted(len(tokens.scores), "token")
    if outside := int(tokens.outside(claimed).sum()):
        evidence.insert(0, f"{outside:,} of {count} are outside the claimed filters.")
    if (expected := tokens.expected_outside(truth, claimed)) >= 1:
        evidence.insert(
            0,
            f"{int(tokens.outside(truth).sum()):,} of {count} are in the tail that this filter "
            f"drops. Without it, about {expected:,.0f} would be.",
        )
    really, instead = _filters(truth), _filters(claimed)
    finding = Finding(
        cause="filter",
        message=f"These were sampled with {really or 'no filter'}, "
        + (f"not with {instead}." if instead else "which was not claimed."),
        evidence=evidence,
        fix="Send top_k, top_p and min_p with every request, even to turn them off, or train with "
        f"the filter that was used. {_INHERITED} transformers' own default is top_k=50.",
        rows=rows,
        claimed=was,
        fitted=fitted,
    )
    return Weighed(weight, finding)


def _weighed(part: Part, tokens: TokenFit, unchanged: Sampling) -> tuple[float, list[str]]:
    """The evidence for the fitted settings over `unchanged`, where one is as claimed."""
    weight, evidence = tokens.evidence(part.truth, unchanged), []
    if weight > math.log(10):
        power = int(weight / math.log(10))
        evidence.append(f"The tokens are over 1e{power} times as likely under the fit.")
    if replayed := int(tokens.is_replayed.sum()):
        before, after = (int(tokens.replay_misses(each).sum()) for each in (unchanged, part.truth))
        evidence.append(
            f"Replaying the seeds' noise on {counted(replayed, 'token')} gives {before:,} other "
            f"tokens as claimed, and {after:,} under the fit."
        )
    as_claimed = part.logprobs._replace(sampling=unchanged)
    is_shown = part.logprobs.sampling == part.truth and part.logprob_evidence
    if is_shown and as_claimed.simplest() != part.logprobs.simplest():
        weight += part.logprob_evidence
        evidence.append(_differences(part, as_claimed))
    return weight, evidence


def _shift(part: Part, rows: list[int]) -> Weighed:
    shift, is_list_moved = part.logprobs.shift, part.logprobs.token == SAMPLED
    neighbour = "before" if shift > 0 else "after"
    finding = Finding(
        cause="shift",
        message=f"The logprobs are off by a position: each is that of the token {neighbour}."
        if is_list_moved
        else f"The logprobs are off by a position: each token was looked up in the logits "
        f"{neighbour} those that it was drawn from.",
        evidence=[_differences(part, part.logprobs._replace(shift=0, token=SAMPLED))],
        fix="logprobs[i] belongs to token_ids[i], and comes from the logits at the token before "
        "it. Check the slice that cuts off the prompt, and any value that is added as padding.",
        rows=rows,
        fitted={"shift": shift},
    )
    return Weighed(part.logprob_evidence, finding)


def _logprobs_mode(part: Part, rows: list[int]) -> Weighed:
    claimed, real = part.claimed.mode, part.logprobs
    fitted: dict[str, object] = {"logprobs_mode": real.mode}
    message = f"The logprobs are {real.mode} ({_MEANINGS[real.mode]}), not {claimed}."
    if real.simplest() != real._replace(sampling=part.truth).simplest():
        shown = real.simplest().sampling
        fitted |= {"temperature": shown.temperature} | shown.changes_from(shown.unfiltered)
        message = (
            f"The logprobs are those of temperature {shown.temperature} with "
            f"{_filters(shown) or 'no filter'}, which is not how the tokens were sampled."
        )
    evidence = [_differences(part, real._replace(mode=claimed, sampling=part.truth))]
    if part.tokens and part.truth == part.claimed.sampling:
        evidence.append("The tokens themselves fit the claimed settings.")
    finding = Finding(
        cause="logprobs_mode",
        message=message,
        evidence=evidence,
        fix=f"Compute the trainer's logprobs the same way, or have the engine give {claimed} ones. "
        "By default vLLM's are raw and SGLang's are tempered; Endstop has logprobs_mode.",
        rows=rows,
        claimed={"logprobs_mode": claimed},
        fitted=fitted,
    )
    return Weighed(part.logprob_evidence / (2 if real.is_shifted else 1), finding)


def _differences(part: Part, as_claimed: Explanation) -> str:
    gaps = Gaps(part.scores)
    return (
        f"The recorded logprobs differ from the rescored ones by "
        f"{gaps.mean_difference(as_claimed):.4f} on average as claimed, and by "
        f"{gaps.mean_difference(part.logprobs):.4f} under the fit."
    )


def _filters(sampling: Sampling) -> str:
    in_use = sampling.changes_from(sampling.unfiltered)
    return " and ".join(f"{name}={value}" for name, value in in_use.items())

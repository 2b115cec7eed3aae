"""The verdicts on one request, read off a dialect."""

from collections.abc import Iterator

from endstop.backends.outside.dialect import MODE_STAGES, Dialect, Stages
from endstop.backends.outside.leg_planner import LegPlanner
from endstop.backends.protocol import Job
from endstop.contract.layers import FILTERS, PENALTIES, is_neutral
from endstop.contract.params import SamplingParams
from endstop.contract.sample import Sample
from endstop.contract.support import Support, Verdict


def review(dialect: Dialect, job: Job, engine_mode: str | None) -> Iterator[Verdict]:
    """`engine_mode` is the engine's logprob mode, or `None` if it could not be found out."""
    params = job.sample.params
    yield from _review_values(dialect, params)
    for quirk in dialect.quirks:
        if quirk.applies(params):
            yield Verdict(quirk.setting, quirk.support, quirk.reason, quirk.way_out)
    planner = LegPlanner(dialect, job)
    yield from _review_emulation(dialect, planner, job.sample)
    if params.logprobs is not None:
        yield from _review_logprobs(dialect, planner, job.sample, engine_mode)


def mode_to_ask_for(dialect: Dialect, sample: Sample) -> str:
    """Of an engine's modes, the one nearest to the request's."""
    return min(dialect.logprob_stages, key=lambda mode: len(_difference(dialect, sample, mode)))


def _review_values(dialect: Dialect, params: SamplingParams) -> Iterator[Verdict]:
    for name, value in params.given().items():
        entry = dialect.settings[name]
        if is_neutral(name, value) or (name == "seed" and params.temperature == 0):
            continue
        if isinstance(value, int | float) and not entry.low <= value <= entry.high:
            reason = f"it takes values from {entry.low:g} to {entry.high:g}, not {value:g}"
            yield Verdict(name, Support.REFUSED, reason, "stay in that range")
        elif entry.support is not Support.NATIVE:
            yield Verdict(name, entry.support, entry.note, entry.way_out)


def _review_emulation(dialect: Dialect, planner: LegPlanner, sample: Sample) -> Iterator[Verdict]:
    params = sample.params
    for name in planner.redrawn if params.temperature else ():
        if dialect.allows_by == "nothing":
            reason = "it cannot ban tokens, so one that keeps coming gives way to the next best"
            yield Verdict(name, Support.APPROXIMATE, reason, "use greedy, or another backend")
        elif _has_filters(params):
            reason = "the ban is applied after its filters, not before"
            yield Verdict(name, Support.APPROXIMATE, reason, "turn off top_k, top_p and min_p")
    if planner.keeps_penalty_counts and (sample.output_token_ids or planner.redrawn):
        name = "presence_penalty" if params.presence_penalty else "frequency_penalty"
        reason = "it cannot restore the output's counts in the middle of a sample"
        if not dialect.has("logit_bias"):
            yield Verdict(name, Support.REFUSED, reason, "leave it out, or use another backend")
        elif params.repetition_penalty != 1:
            yield Verdict(name, Support.APPROXIMATE, reason, "leave out repetition_penalty")


def _review_logprobs(
    dialect: Dialect, planner: LegPlanner, sample: Sample, engine_mode: str | None
) -> Iterator[Verdict]:
    params = sample.params
    if engine_mode is None:
        reason, way_out = "its mode could not be found out", "state it as engine_logprobs_mode"
    elif difference := _difference(dialect, sample, engine_mode):
        reason = f"its {engine_mode} logprobs differ in the {' and the '.join(sorted(difference))}"
        way_out = f"change the engine's mode, or ask for {engine_mode} logprobs"
        if dialect.logprob_stages[engine_mode] != MODE_STAGES[engine_mode]:
            way_out = "change the engine's mode, or use no bias, penalties or bans"
    elif planner.redrawn and (params.logprobs_mode != "raw" or dialect.logprob_stages[engine_mode]):
        reason = f"it does not know of the bans of {planner.redrawn[0]}"
        way_out = f"leave out {planner.redrawn[0]}"
    else:
        return
    yield Verdict("logprobs_mode", Support.APPROXIMATE, reason, way_out)


def _difference(dialect: Dialect, sample: Sample, engine_mode: str) -> Stages:
    """The stages that change this request's distribution and are in one mode but not the other."""
    params, given = sample.params, dialect.logprob_stages[engine_mode]
    edits = ("logit_bias", "bad_words", *PENALTIES)
    active = {
        "edits": any(not is_neutral(name, getattr(params, name)) for name in edits)
        or params.constraint
        or (params.min_tokens and sample.stop_set),
        "temperature": params.temperature not in (0, 1),
        "filters": _has_filters(params),
    }
    difference = {stage for stage in given ^ MODE_STAGES[params.logprobs_mode] if active[stage]}
    if params.temperature == 0 and dialect.greedy_is_a_filter and "filters" in given:
        difference.add("filters")
    return frozenset(difference)


def _has_filters(params: SamplingParams) -> bool:
    return any(not is_neutral(name, getattr(params, name)) for name in FILTERS)

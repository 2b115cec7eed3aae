"""How well an engine honours each setting of one request, according to its dialect."""

from collections.abc import Iterator

from endstop.backends.outside.dialect import MODE_STAGES, Dialect
from endstop.backends.outside.leg_planner import LegPlanner, redraw_verdicts
from endstop.backends.outside.logprob_modes import difference
from endstop.backends.protocol import Job
from endstop.contract.layers import is_in_use, is_neutral
from endstop.contract.params import FIRST_RELEASE_SETTINGS, Kind, SamplingParams
from endstop.contract.sample import Sample
from endstop.contract.support import Support, Verdict


def review(dialect: Dialect, job: Job, engine_mode: str | None) -> Iterator[Verdict]:
    """`engine_mode` is the engine's logprob mode, or `None` if it could not be found out."""
    params = job.sample.params
    yield from _review_values(dialect, params)
    for quirk in dialect.quirks:
        if quirk.applies(params):
            yield Verdict(quirk.setting, quirk.support, quirk.reason, quirk.way_out)
    if dialect.has_plugin:
        return
    if job.sample.forced_token_ids:
        yield Verdict(
            "score", Support.REFUSED, "this engine lacks the plug-in", "ask for raw logprobs"
        )
    planner = LegPlanner(dialect, job)
    yield from _review_emulation(dialect, planner, job)
    if params.logprobs is not None:
        yield from _review_logprobs(dialect, planner, job.sample, engine_mode)


def _review_values(dialect: Dialect, params: SamplingParams) -> Iterator[Verdict]:
    for name, value in params.given().items():
        entry = dialect.settings[name]
        if is_neutral(name, value) or (name == "seed" and params.temperature == 0):
            continue
        if isinstance(value, int | float) and not entry.low <= value <= entry.high:
            reason = f"it takes values from {entry.low:g} to {entry.high:g}, not {value:g}"
            yield Verdict(name, Support.REFUSED, reason, "stay in that range")
        elif entry.support is not Support.NATIVE or name not in FIRST_RELEASE_SETTINGS:
            yield Verdict(name, entry.support, entry.note, entry.way_out)


def _review_emulation(dialect: Dialect, planner: LegPlanner, job: Job) -> Iterator[Verdict]:
    sample, params = job.sample, job.sample.params
    for name in planner.redrawn:
        yield from redraw_verdicts(dialect, params, name)
    takes_legs = sample.output_token_ids or planner.redrawn or job.goes_on_later
    if planner.keeps_penalty_counts and (takes_legs or is_in_use(params, Kind.REPLAY)):
        name = "presence_penalty" if params.presence_penalty else "frequency_penalty"
        reason = "it cannot restore the output's counts in the middle of a sample"
        if not dialect.has("logit_bias"):
            yield Verdict(name, Support.REFUSED, reason, "leave it out, or use another backend")
        elif params.repetition_penalty != 1:
            yield Verdict(name, Support.APPROXIMATE, reason, "leave out repetition_penalty")


def _review_logprobs(
    dialect: Dialect, planner: LegPlanner, sample: Sample, engine_mode: str | None
) -> Iterator[Verdict]:
    params, actual = sample.params, None
    if engine_mode is None:
        reason, way_out = "its mode could not be found out", "state it as engine_logprobs_mode"
    elif stages := difference(dialect, sample, engine_mode):
        reason = f"its {engine_mode} logprobs differ in the {' and the '.join(sorted(stages))}"
        way_out = f"change the engine's mode, or ask for {engine_mode} logprobs"
        actual = engine_mode
        if dialect.logprob_stages[engine_mode] != MODE_STAGES[engine_mode]:
            way_out = "change the engine's mode, or use no bias, penalties or bans"
    elif planner.redrawn and (params.logprobs_mode != "raw" or dialect.logprob_stages[engine_mode]):
        reason = f"it does not know of the bans of {planner.redrawn[0]}"
        way_out = f"leave out {planner.redrawn[0]}"
    elif planner.sends_grammar and engine_mode == "raw" and dialect.grammar_masks_raw_logprobs:
        reason = "it takes raw logprobs after the grammar's mask"
        way_out = "start it with Endstop's plug-in, or use processed logprobs"
    else:
        return
    yield Verdict("logprobs_mode", Support.APPROXIMATE, reason, way_out, actual)

"""When an engine's logprob mode gives the same numbers as the one that was asked for."""

from endstop.backends.outside.dialect import MODE_STAGES, Dialect, Stages
from endstop.contract.layers import is_in_use
from endstop.contract.params import Kind
from endstop.contract.sample import Sample


def mode_to_ask_for(dialect: Dialect, sample: Sample) -> str:
    """Of an engine's modes, the one nearest to the request's."""
    return min(dialect.logprob_stages, key=lambda mode: len(difference(dialect, sample, mode)))


def stages_in_use(sample: Sample, mode: str = "processed") -> Stages:
    """Those of the mode's stages that change this request's distribution."""
    params = sample.params
    in_use = {
        "edits": is_in_use(params, Kind.BIAS, Kind.PENALTY, Kind.BAN, Kind.CONSTRAINT)
        or (params.min_tokens and sample.stop_set),
        "temperature": params.temperature not in (0, 1),
        "filters": is_in_use(params, Kind.FILTER),
    }
    return frozenset(stage for stage in MODE_STAGES[mode] if in_use[stage])


def difference(dialect: Dialect, sample: Sample, engine_mode: str) -> Stages:
    """The stages that change this request's distribution and are in one mode but not the other."""
    params, given = sample.params, dialect.logprob_stages[engine_mode]
    stages = (given ^ MODE_STAGES[params.logprobs_mode]) & stages_in_use(sample)
    if params.temperature == 0 and dialect.greedy_is_a_filter and "filters" in given:
        stages |= {"filters"}
    return stages

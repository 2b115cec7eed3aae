"""From a request and its farther layers to the samples that a backend is given."""

from dataclasses import replace

from endstop.checkpoint import Checkpoint
from endstop.contract import seeds
from endstop.contract.errors import ContextLengthError, SettingError
from endstop.contract.params import SamplingParams
from endstop.contract.sample import Sample


def make_sample(
    checkpoint: Checkpoint, context_length: int, prompt_token_ids: list[int], params: SamplingParams
) -> Sample:
    """Check resolved settings against the model, and fit the budget into the context."""
    room = context_length - len(prompt_token_ids)
    if room < 1:
        raise ContextLengthError(
            f"The prompt has {len(prompt_token_ids):,} tokens, which leaves no room for output in "
            f"the context length of {context_length:,}."
        )
    for name in ("stop_token_ids", "logit_bias"):
        highest = max(getattr(params, name) or [0])
        if highest >= checkpoint.model_vocab_size:
            raise SettingError(
                f"{name} has id {highest}, outside the model's vocabulary of "
                f"{checkpoint.model_vocab_size:,}."
            )
    budget = min(params.max_tokens or room, room)
    fitted = {"max_tokens": budget, "min_tokens": min(params.min_tokens, budget)}
    return Sample(
        prompt_token_ids=prompt_token_ids,
        params=params.model_copy(update=fitted),
        stop_set=checkpoint.stop_set(params),
        ending_ids=checkpoint.ending_ids(params),
        bad_word_ids=checkpoint.bad_word_ids(params.bad_words),
    )


def split_samples(
    request: Sample, request_index: int, seed: int | None, always_seeded: bool
) -> list[Sample]:
    """The `n` samples of a request, each with the seed that replays it."""
    if request.params.beam_width > 1:  # they are the best `n` of one search, which draws nothing
        params = request.params.model_copy(update={"seed": None})
        search = replace(request, params=params, request_index=request_index)
        return [replace(search, index=index) for index in range(params.n)]
    if seed is None and always_seeded and request.params.temperature > 0:
        seed = seeds.fresh_seed()
    samples = []
    for index in range(request.params.n):
        own = {"n": 1} if seed is None else {"n": 1, "seed": seeds.sample_seed(seed, index)}
        params = request.params.model_copy(update=own)
        samples.append(replace(request, params=params, request_index=request_index, index=index))
    return samples

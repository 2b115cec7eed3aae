"""From a request to its samples. Python, the server and jobs all prepare requests here."""

from dataclasses import replace

from endstop.checkpoint import Checkpoint
from endstop.contract import layers, seeds
from endstop.contract.errors import SettingError
from endstop.contract.model_input import SharedTokenIds
from endstop.contract.params import SamplingParams
from endstop.contract.request import Request
from endstop.contract.sample import Sample
from endstop.contract.stop_automaton import stop_automaton


class PreparedRequest(Request):
    """A request with its prompt rendered and its layers resolved. An LLM runs it as it is."""

    def __init__(self, request: Request, resolved: SamplingParams, sample: Sample) -> None:
        super().__init__(sample.prompt_token_ids, request.params)
        self.resolved = resolved
        self.sample = sample  # what its samples have in common

    def samples(self, request_index: int, seed: int | None, always_seeded: bool) -> list[Sample]:
        """The `n` samples, each with the seed that replays it."""
        common, indexes = replace(self.sample, request_index=request_index), range(self.resolved.n)
        if self.resolved.beam_width > 1:  # they are the best `n` of one search, which draws nothing
            return [replace(common, index=index).with_settings(seed=None) for index in indexes]
        if seed is None and always_seeded and self.resolved.temperature > 0:
            seed = seeds.fresh_seed()
        own = [{} if seed is None else {"seed": seeds.sample_seed(seed, i)} for i in indexes]
        return [replace(common, index=i).with_settings(n=1, **own[i]) for i in indexes]


class Preparer:
    """Prepares prompts that have the same layers of settings, which it resolves only once."""

    def __init__(
        self, checkpoint: Checkpoint, context_length: int, *all_layers: SamplingParams
    ) -> None:
        self._checkpoint, self._context_length = checkpoint, context_length
        params = self.resolved = layers.resolve(*all_layers)
        for name in ("stop_token_ids", "logit_bias"):
            highest = max(getattr(params, name) or [0])
            if highest >= checkpoint.model_vocab_size:
                raise SettingError(
                    f"{name} has id {highest}, outside the model's vocabulary of "
                    f"{checkpoint.model_vocab_size:,}. Use ids from this model's tokenizer."
                )
        self._stop_set, self._ending_ids = (
            checkpoint.stop_set(params),
            checkpoint.ending_ids(params),
        )
        self._bad_word_ids = checkpoint.bad_word_ids(params.bad_words)
        stop_automaton(params.stop)  # cached here, where a large request is off the event loop

    def prepare(self, request: Request) -> PreparedRequest:
        """Render the prompt, and fit the token budget into the context."""
        params, prompt = self.resolved, self._checkpoint.render(request, self._context_length)
        room = self._context_length - len(prompt)
        budget = min(params.max_tokens or room, room)
        fitted = {"max_tokens": budget, "min_tokens": min(params.min_tokens, budget)}
        sample = Sample(
            prompt_token_ids=SharedTokenIds.of(prompt) if params.n > 1 else prompt,
            params=params.model_copy(update=fitted),
            stop_set=self._stop_set,
            ending_ids=self._ending_ids,
            bad_word_ids=self._bad_word_ids,
        )
        return PreparedRequest(request, params, sample)


def prepare(
    checkpoint: Checkpoint, context_length: int, request: Request, *lower_layers: SamplingParams
) -> PreparedRequest:
    """One request, over the layers beneath its own."""
    return Preparer(checkpoint, context_length, *lower_layers, request.params).prepare(request)

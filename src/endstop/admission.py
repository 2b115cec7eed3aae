"""What an LLM is asked for, as the samples to run: with its layers of settings and its seeds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from endstop.backends.completion_builder import CompletionBuilder
from endstop.backends.protocol import Backend, Forcible
from endstop.call import Builders
from endstop.chat.reply import ChatReplyReader
from endstop.checkpoint import Checkpoint
from endstop.contract.completion import Completion
from endstop.contract.errors import EndstopError, SettingError
from endstop.contract.params import ParamsLike, SamplingParams, as_params
from endstop.contract.request import Prompts, Request
from endstop.contract.sample import Sample
from endstop.contract.seeds import row_seed
from endstop.off_loop import LARGE, off_loop, size_of
from endstop.prepare import PreparedRequest, Preparer, prepare
from endstop.score import Completions, Continuations, Scoring, naming_continuation, to_score


class Admission:
    """Each method is given the backend, since a forked child opens its own."""

    def __init__(
        self, checkpoint: Checkpoint, params: SamplingParams, checkpoint_defaults: bool
    ) -> None:
        self._checkpoint, self._params = checkpoint, params
        self._layers = [checkpoint.sampling_defaults, params] if checkpoint_defaults else [params]
        self._arrivals = 0

    def admit(
        self,
        backend: Backend,
        requests: list[Request],
        call_params: SamplingParams,
        first_row: int = 0,
    ) -> Callable[[], Builders]:
        """Number the requests now. They are prepared once the backend's context length is known."""
        first_arrival = self._arrivals - first_row
        self._arrivals += len(requests)

        shared: Preparer | None = None  # by the requests that have no settings of their own

        def samples(row: int, request: Request) -> list[Sample]:
            nonlocal shared
            seed = request.params.seed
            if seed is None and call_params.seed is not None:
                seed = row_seed(call_params.seed, row)
            elif seed is None and self._params.seed is not None:
                seed = row_seed(self._params.seed, first_arrival + row)
            if isinstance(request, PreparedRequest):
                prepared = request
            elif request.params.model_fields_set:
                prepared = self._prepare(backend, request, call_params)
            else:
                shared = shared or Preparer(
                    self._checkpoint, backend.context_length, *self._layers, call_params
                )
                prepared = shared.prepare(request)
            return prepared.samples(row, seed, backend.replays_seeds)

        async def builders() -> Builders:
            common = size_of(self._params.given(), call_params.given())
            for row, request in enumerate(requests, first_row):
                try:
                    own = await off_loop(partial(samples, row, request), common + _size(request))
                except EndstopError as error:
                    yield [error] * self.sample_count(call_params, request)
                else:
                    yield (CompletionBuilder(self._checkpoint, sample) for sample in own)

        return builders

    def _prepare(
        self, backend: Backend, request: Request, call_params: SamplingParams
    ) -> PreparedRequest:
        context_length = backend.context_length
        return prepare(self._checkpoint, context_length, request, *self._layers, call_params)

    async def restored(
        self, backend: Backend, completions: list[Completion], params: ParamsLike
    ) -> Builders:
        for each in completions:
            settings = params if each.params is None else each.params.given()
            size = size_of(each.prompt_token_ids, each.token_ids, settings)
            try:
                builder = await off_loop(partial(self._restore, backend, each, params), size)
            except EndstopError as error:
                yield [error]
            else:
                yield [builder]

    def _restore(
        self, backend: Backend, completion: Completion, params: ParamsLike
    ) -> CompletionBuilder:
        prompt = completion.prompt_token_ids
        if params is not None:
            given = as_params(params)
            lora = (completion.lora or None) if given.lora is None else given.lora
            request = Request(prompt, n=1, seed=completion.seed, lora=lora)
            prepared = self._prepare(backend, request, given)
        elif completion.params is not None:  # resolved already, so no other layer applies
            request = Request(prompt, completion.params)
            prepared = prepare(self._checkpoint, backend.context_length, request)
        else:
            raise SettingError("This completion does not hold its settings. Give them as params.")
        row, seed = completion.request_index, prepared.resolved.seed
        sample, *_ = prepared.samples(row, seed, backend.replays_seeds)
        assert isinstance(sample.reply, ChatReplyReader)
        rebuilt = replace(sample.reply, **getattr(completion, "reading", {}))
        reply = getattr(completion, "reply_reader", rebuilt)  # which knows the tools
        sample = replace(sample, index=completion.index, reply=reply)
        builder = CompletionBuilder(self._checkpoint, sample)
        builder.restore(completion)
        return builder

    async def scorings(
        self,
        backend: Backend,
        prompts: Prompts | Completions,
        continuations: Continuations | None,
        call_params: SamplingParams,
    ) -> list[Scoring]:
        modes = backend.forced_modes if isinstance(backend, Forcible) else ()

        def plan(request: Request, continuation: Any, own: SamplingParams | None) -> Scoring:
            layers = self._layers if own is None else [own]
            model = self._checkpoint, backend.context_length
            sample = prepare(*model, request, *layers, call_params).sample
            return Scoring.of(*model, sample, continuation, modes)

        plans = []
        for number, each in enumerate(to_score(prompts, continuations, call_params)):
            with naming_continuation(number):
                plans.append(
                    await off_loop(partial(plan, *each), _size(each[0]) + size_of(each[1]))
                )
        return plans

    def sample_count(self, call_params: SamplingParams, request: Request) -> int:
        own = request.resolved if isinstance(request, PreparedRequest) else request.params
        by_precedence = (own, call_params, self._params)
        return next((layer.n for layer in by_precedence if "n" in layer.model_fields_set), 1)


def _size(request: Request) -> int:
    """Of the work of preparing it."""
    if isinstance(request, PreparedRequest):
        return 0
    if request.tools:  # even a small schema can take long to become a grammar
        return LARGE
    return size_of(request.prompt, request.chat_template_kwargs, request.params.given())

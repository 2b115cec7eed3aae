"""`AsyncLLM`: the contract on any backend, for asyncio."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, Self, overload

from endstop import forking
from endstop.backends.adapters import OUTSIDE_ENGINES
from endstop.backends.completion_builder import CompletionBuilder
from endstop.backends.continuation import LeasingBackend
from endstop.backends.driver import Driver
from endstop.backends.expected import FIRST_VERSION
from endstop.backends.protocol import Backend, Forcible, Opening, Weights, operable, updatable
from endstop.backends.registry import open_backend
from endstop.call import AsyncStream, Builders, Call, Result
from endstop.chat.recognition import FamilyLike
from endstop.chat.reply import ChatReplyReader
from endstop.checkpoint import Checkpoint
from endstop.config import load_config
from endstop.contract.completion import Completion
from endstop.contract.errors import EndstopError, EngineError, GenerationError, SettingError
from endstop.contract.names import quote
from endstop.contract.params import ParamsLike, SamplingParams, as_params
from endstop.contract.request import Prompts, Request, as_requests
from endstop.contract.sample import Sample
from endstop.contract.seeds import row_seed
from endstop.off_loop import LARGE, off_loop, size_of
from endstop.prepare import PreparedRequest, Preparer, prepare
from endstop.score import Continuations, Score, Scoring, paired

ModelLike = str | os.PathLike[str] | Checkpoint
WeightsLike = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]

_SECONDS_TO_ASK = 5


class AsyncLLM:
    """A model on a backend. `params` is the layer of settings with the lowest precedence.

    `options` go to the backend; docs/api.md lists them.
    """

    def __init__(
        self,
        model: ModelLike,
        backend: str | Backend = "local",
        url: str | Sequence[str] | None = None,
        params: ParamsLike = None,
        strict: bool = False,
        checkpoint_defaults: bool = False,
        *,
        max_model_len: int | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
        chat_format: FamilyLike | None = None,
        **options: Any,
    ) -> None:
        self.params = as_params(params)
        if max_model_len is not None and (type(max_model_len) is not int or max_model_len < 2):
            raise SettingError(f"max_model_len should be 2 or more, not {max_model_len!r}.")
        if not isinstance(model, Checkpoint):
            model = Checkpoint.load(
                model,
                revision=revision,
                trust_remote_code=trust_remote_code,
                chat_template=chat_template,
                chat_format=chat_format,
            )
        elif chat_format is not None:
            raise SettingError("With a Checkpoint, give chat_format to Checkpoint.load.")
        self.checkpoint = model
        self._layers = [model.sampling_defaults] if checkpoint_defaults else []
        self._layers.append(self.params)
        self._strict, self._closed, self._is_inherited = strict, False, False
        self._arrivals = self._updates = 0
        self.last_version: str | None = None  # of the last update that it made or was told of
        self._open: Callable[[], Backend]  # called again in a forked child
        if isinstance(backend, str):
            urls = url if isinstance(url, str | None) else ",".join(url)
            opening = Opening(model, urls, max_model_len, self.params, options)
            self._open = partial(open_backend, backend, opening)
            if backend == "local":
                self._open = partial(forking.open_embedded_engine, self._open)
            self._begin()
            if urls is None and backend in ("local", *OUTSIDE_ENGINES):
                self._open = partial(forking.refuse, backend)
        else:
            self._open = lambda: backend
            self._begin()
        forking.call_in_child(self._inherit)

    def _begin(self) -> None:
        """Make all that belongs to one process."""
        self.backend = self._open()
        self._driver = Driver(self.backend, self.checkpoint, self._strict)
        self._calls: dict[Call, asyncio.Future[list[Result]] | None] = {}
        self._start_lock = asyncio.Lock()
        self._started = self._is_inherited = False

    def _inherit(self) -> None:
        forking.never_free(self.backend, self._calls)
        self._calls, self._is_inherited = {}, True

    def _check_usable(self) -> None:
        if self._closed:
            raise EngineError("This LLM is closed. Make a new one.")
        if self._is_inherited:
            self._begin()

    def _new_call(self, streamed: bool) -> Call:
        if self._is_inherited:
            self._check_usable()
        return Call(self._driver, streamed)

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Build from a config file. `overrides` replace its model, backend and other arguments."""
        return cls(**load_config(path).llm_arguments(**overrides))

    @overload
    async def generate(
        self,
        prompts: Prompts,
        params: ParamsLike = None,
        *,
        return_exceptions: Literal[False] = False,
        **settings: Any,
    ) -> list[Completion]: ...

    @overload
    async def generate(
        self,
        prompts: Prompts,
        params: ParamsLike = None,
        *,
        return_exceptions: bool,
        **settings: Any,
    ) -> list[Result]: ...

    async def generate(
        self,
        prompts: Prompts,
        params: ParamsLike = None,
        *,
        return_exceptions: bool = False,
        **settings: Any,
    ) -> list[Completion] | list[Result]:
        """Every sample of every prompt, in prompt order and then by `index`.

        If some requests fail, the rest finish and a `GenerationError` holds them all. With
        `return_exceptions`, each failed sample's error stands in its place instead.
        """
        requests, call_params = as_requests(prompts), as_params(params, **settings)
        call = self._new_call(streamed=False)
        results = await self._run(call, self._admit(requests, call_params))
        if return_exceptions or all(isinstance(result, Completion) for result in results):
            return results
        owners = (i for i, each in enumerate(requests) for _ in range(self._n(call_params, each)))
        failures = zip(owners, results, strict=True)
        raise GenerationError({i: e for i, e in failures if isinstance(e, EndstopError)}, results)

    def stream(self, prompts: Prompts, params: ParamsLike = None, **settings: Any) -> AsyncStream:
        """The deltas of every sample, as they come."""
        builders = self._admit(as_requests(prompts), as_params(params, **settings))
        call = self._new_call(streamed=True)
        return AsyncStream(call, partial(self._run, call, builders))

    async def score(
        self,
        prompts: Prompts,
        continuations: Continuations,
        params: ParamsLike = None,
        **settings: Any,
    ) -> list[Score]:
        """The logprobs that each continuation would have had if it was sampled with these settings.

        Give one continuation for each prompt, or several for one prompt. They are token ids, or
        text that is encoded by itself.
        """
        pairs = paired(as_requests(prompts), continuations)
        await self.start()
        call_params, backend = as_params(params, **settings), self.backend
        modes = backend.forced_modes if isinstance(backend, Forcible) else ()

        def plan(request: Request, continuation: Any) -> Scoring:
            sample = self._prepare(request, call_params).sample
            return Scoring.of(self.checkpoint, backend.context_length, sample, continuation, modes)

        plans = [
            await off_loop(partial(plan, *each), _size(each[0]) + size_of(each[1]))
            for each in pairs
        ]

        async def builders() -> Builders:
            for each in plans:
                yield [CompletionBuilder(self.checkpoint, each.sample)]

        results = await self._run(self._new_call(streamed=False), builders)
        return [each.score(result) for each, result in zip(plans, results, strict=True)]

    async def resume(self, completion: Completion, params: ParamsLike = None) -> Completion:
        """Carry an aborted completion on to its end.

        `params` is needed only for a completion rebuilt from stored fields: give the settings
        of the call and the request that made it.
        """
        if not isinstance(completion, Completion):
            raise SettingError(f"resume takes one Completion, not {quote(completion)}.")
        if completion.finish_reason != "abort":
            raise SettingError(
                f"Only an aborted completion can be resumed; this one ended as "
                f"{completion.finish_reason!r}."
            )
        call = self._new_call(streamed=False)
        [result] = await self._run(call, partial(self._restored, completion, params))
        if isinstance(result, EndstopError):
            raise result
        return result

    async def update_weights(self, weights: WeightsLike, version: str | None = None) -> str:
        """Load a folder, or tensors by name, and return their version. The default counts from 1.

        Requests in flight go on with the new weights.
        """
        await self.start()
        version = str(self._updates + 1 if version is None else version)
        backend, given = updatable(self.backend), _as_weights(weights)
        try:
            await backend.update_weights(given, version)
        except EngineError as error:
            if isinstance(given, Path) and not os.path.exists(given):
                error.add_note(f"There is no folder {given} on this machine. Check the path.")
            raise
        self._updates, self.last_version = self._updates + 1, version
        return version

    @property
    def is_paused(self) -> bool:
        return self._driver.pause.is_on

    async def pause_generation(self) -> None:
        """Take every sample off the engine. They wait with their tokens, and so do new ones."""
        await self.start()
        was_paused, pause = self.is_paused, self._driver.pause
        await pause.begin()
        if not was_paused and isinstance(self.backend, LeasingBackend):
            # vLLM labels tokens only at a request's end, which these requests did not reach.
            with suppress(EngineError, TimeoutError):
                async with asyncio.timeout(_SECONDS_TO_ASK):
                    pause.version_before = await self.backend.sole_version()

    async def resume_generation(self, version: str | None = None) -> None:
        """End the pause. A `version` declares that someone else has changed the weights.

        Later tokens then carry it, and the old prefix cache is not used. If that fails, the pause
        goes on.
        """
        await self.start()
        pause = self._driver.pause
        if version is not None:
            if str(version) in ("", FIRST_VERSION):
                raise SettingError(f"version cannot be {str(version)!r}. Give the trainer's step.")
            backend = operable(self.backend)
            await pause.begin()
            await backend.declare_update(label := str(version))
            # So that a later update's default version is not this one again.
            self._updates = max(self._updates + 1, int(label) if label.isdecimal() else 0)
            self.last_version = label
        pause.end()

    async def abort(self) -> None:
        """End everything in flight. Each sample comes back as `abort`, with its tokens."""
        for call in self._calls:
            call.abort()
        if running := list(filter(None, self._calls.values())):
            await asyncio.wait(running)

    async def start(self) -> None:
        """Reach the engine now. Otherwise the first request does."""
        self._check_usable()
        if not self._started:
            async with self._start_lock:
                if not self._started:
                    await self.backend.start()
                    self._started = True

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await self.abort()
            if not self._is_inherited:
                await self.backend.close()

    aclose = close

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, call: Call, builders: Callable[[], Builders]) -> list[Result]:
        self._calls[call] = None  # so that an abort reaches it while the backend starts
        try:
            await self.start()
            self._calls[call] = running = asyncio.create_task(call.run(builders()))
            return await running
        finally:
            del self._calls[call]

    def _admit(
        self, requests: list[Request], call_params: SamplingParams
    ) -> Callable[[], Builders]:
        """Number the requests now. They are prepared once the backend's context length is known."""
        first_arrival = self._arrivals
        self._arrivals += len(requests)

        @cache
        def shared() -> Preparer:
            context_length = self.backend.context_length
            return Preparer(self.checkpoint, context_length, *self._layers, call_params)

        def samples(row: int, request: Request) -> list[Sample]:
            seed = request.params.seed
            if seed is None and call_params.seed is not None:
                seed = row_seed(call_params.seed, row)
            elif seed is None and self.params.seed is not None:
                seed = row_seed(self.params.seed, first_arrival + row)
            if isinstance(request, PreparedRequest):
                prepared = request
            elif request.params.model_fields_set:
                prepared = self._prepare(request, call_params)
            else:
                prepared = shared().prepare(request)
            return prepared.samples(row, seed, self.backend.replays_seeds)

        async def builders() -> Builders:
            common = size_of(self.params.given(), call_params.given())
            for row, request in enumerate(requests):
                try:
                    own = await off_loop(partial(samples, row, request), common + _size(request))
                except EndstopError as error:
                    yield [error] * self._n(call_params, request)
                else:
                    yield (CompletionBuilder(self.checkpoint, sample) for sample in own)

        return builders

    def _prepare(self, request: Request, call_params: SamplingParams) -> PreparedRequest:
        context_length = self.backend.context_length
        return prepare(self.checkpoint, context_length, request, *self._layers, call_params)

    async def _restored(self, completion: Completion, params: ParamsLike) -> Builders:
        settings = params if completion.params is None else completion.params.given()
        size = size_of(completion.prompt_token_ids, completion.token_ids, settings)
        yield [await off_loop(partial(self._restore, completion, params), size)]

    def _restore(self, completion: Completion, params: ParamsLike) -> CompletionBuilder:
        prompt = completion.prompt_token_ids
        if params is not None:
            prepared = self._prepare(Request(prompt, n=1, seed=completion.seed), as_params(params))
        elif completion.params is not None:  # resolved already, so no other layer applies
            request = Request(prompt, completion.params)
            prepared = prepare(self.checkpoint, self.backend.context_length, request)
        else:
            raise SettingError("This completion does not hold its settings. Give them as params.")
        row, seed = completion.request_index, prepared.resolved.seed
        sample, *_ = prepared.samples(row, seed, self.backend.replays_seeds)
        assert isinstance(sample.reply, ChatReplyReader)
        rebuilt = replace(sample.reply, **getattr(completion, "reading", {}))
        reply = getattr(completion, "reply_reader", rebuilt)  # which knows the tools
        sample = replace(sample, index=completion.index, reply=reply)
        builder = CompletionBuilder(self.checkpoint, sample)
        builder.restore(completion)
        return builder

    def _n(self, call_params: SamplingParams, request: Request) -> int:
        own = request.resolved if isinstance(request, PreparedRequest) else request.params
        by_precedence = (own, call_params, self.params)
        return next((layer.n for layer in by_precedence if "n" in layer.model_fields_set), 1)


def _size(request: Request) -> int:
    """Of the work of preparing it."""
    if isinstance(request, PreparedRequest):
        return 0
    if request.tools:  # even a small schema can take long to become a grammar
        return LARGE
    return size_of(request.prompt, request.chat_template_kwargs, request.params.given())


def _as_weights(weights: WeightsLike) -> Weights:
    if isinstance(weights, str | os.PathLike):
        return Path(weights).expanduser().absolute()
    if not isinstance(weights, Iterable):
        raise SettingError(
            "weights should be a folder, a state_dict() or named_parameters(), "
            f"not a {type(weights).__name__}."
        )
    return dict(weights)

"""`AsyncLLM`: the contract on any backend, for asyncio."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, Self, cast, overload

from endstop import forking
from endstop.admission import Admission
from endstop.backends.adapters import OUTSIDE_ENGINES
from endstop.backends.completion_builder import CompletionBuilder
from endstop.backends.continuation import LeasingBackend
from endstop.backends.driver import Driver
from endstop.backends.expected import FIRST_VERSION, step_of
from endstop.backends.given_weights import WeightsLike, absolute, as_weights
from endstop.backends.protocol import Backend, MaybeInvariant, Opening, operable, updatable
from endstop.backends.registry import open_backend
from endstop.call import AsyncStream, Builders, Call, Result
from endstop.chat.recognition import FamilyLike
from endstop.checkpoint import Checkpoint
from endstop.config import load_config
from endstop.contract.completion import Completion
from endstop.contract.errors import EndstopError, EngineError, GenerationError, SettingError
from endstop.contract.lora import Lora
from endstop.contract.names import quote
from endstop.contract.params import ParamsLike, SamplingParams, as_params
from endstop.contract.request import Prompts, as_requests
from endstop.groups import (
    Group,
    Groups,
    GroupsLike,
    as_groups,
    first_finished,
    request_of,
    warn_of_another_adapter,
)
from endstop.score import Completions, Continuations, Score, naming_continuation

ModelLike = str | os.PathLike[str] | Checkpoint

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
        tokenizer: str | os.PathLike[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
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
                tokenizer=tokenizer,
                chat_template_kwargs=chat_template_kwargs,
            )
        elif chat_format is not None:
            raise SettingError("With a Checkpoint, give chat_format to Checkpoint.load.")
        elif tokenizer or chat_template_kwargs:
            name = "tokenizer" if tokenizer else "chat_template_kwargs"
            raise SettingError(f"With a Checkpoint, give {name} to Checkpoint.load.")
        self.checkpoint = model
        self._admission = Admission(model, self.params, checkpoint_defaults)
        self._strict, self._closed, self._is_inherited = strict, False, False
        self._updates = 0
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
            loras = self.loras
            self._begin()
            self._driver.loras.loaded.update(loras)

    def _new_call(self, streamed: bool, keeps_tokens: bool = False) -> Call:
        if self._is_inherited:
            self._check_usable()
        return Call(self._driver, streamed, keeps_tokens)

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
        results = await self._run(call, self._admission.admit(self.backend, requests, call_params))
        if return_exceptions or all(isinstance(result, Completion) for result in results):
            return results
        counts = (self._admission.sample_count(call_params, each) for each in requests)
        owners = (i for i, count in enumerate(counts) for _ in range(count))
        failures = zip(owners, results, strict=True)
        raise GenerationError({i: e for i, e in failures if isinstance(e, EndstopError)}, results)

    def stream(self, prompts: Prompts, params: ParamsLike = None, **settings: Any) -> AsyncStream:
        """The deltas of every sample, as they come."""
        requests, call_params = as_requests(prompts), as_params(params, **settings)
        call = self._new_call(streamed=True)
        builders = self._admission.admit(self.backend, requests, call_params)
        return AsyncStream(call, partial(self._run, call, builders))

    async def score(
        self,
        prompts: Prompts | Completions,
        continuations: Continuations | None = None,
        params: ParamsLike = None,
        **settings: Any,
    ) -> list[Score]:
        """The logprobs that each continuation would have had if it was sampled with these settings.

        Give one continuation for each prompt, or several for one prompt. Or give completions
        alone, whose own settings then take the place of this LLM's.
        """
        await self.start()
        call_params = as_params(params, **settings)
        plans = await self._admission.scorings(self.backend, prompts, continuations, call_params)

        async def builders() -> Builders:
            for each in plans:
                yield [CompletionBuilder(self.checkpoint, each.sample)]

        scores = []
        for number, result in enumerate(await self._run(self._new_call(streamed=False), builders)):
            with naming_continuation(number):
                scores.append(plans[number].score(result))
        return scores

    @overload
    async def resume(self, completion: Completion, params: ParamsLike = None) -> Completion: ...

    @overload
    async def resume(
        self, completion: Iterable[Completion], params: ParamsLike = None
    ) -> list[Completion]: ...

    async def resume(
        self, completion: Completion | Iterable[Completion], params: ParamsLike = None
    ) -> Completion | list[Completion]:
        """Carry an aborted completion on to its end, or all the aborted ones of a list at once.

        `params` is needed only for a completion rebuilt from stored fields: give the settings
        of the call and the request that made it. It keeps its adapter unless they name another.
        """
        batch = _to_resume(completion)
        results = await self._resumed(self._new_call(streamed=False), batch, params)
        errors = {i: each for i, each in enumerate(results) if isinstance(each, EndstopError)}
        if errors:
            is_one = isinstance(completion, Completion)
            raise errors[0] if is_one else GenerationError(errors, results)
        done = cast(list[Completion], results)
        return done[0] if isinstance(completion, Completion) else done

    async def _resumed(
        self, call: Call, batch: list[Completion], params: ParamsLike = None
    ) -> list[Result]:
        aborted = [each for each in batch if each.finish_reason == "abort"]
        builders = partial(self._admission.restored, self.backend, aborted, params)
        results = iter(await self._run(call, builders))
        return [next(results) if each.finish_reason == "abort" else each for each in batch]

    async def first_groups(
        self, k: int, groups: GroupsLike, params: ParamsLike = None, **settings: Any
    ) -> Groups:
        """Run all the groups until `k` have finished. Returns those, and the rest.

        A group is a prompt with its `n` samples. The rest keep their tokens and settings: give
        them to the next call, beside new prompts, and they go on.
        """
        call_params = as_params(params, **settings)

        def start(row: int, group: Group) -> tuple[Call, Awaitable[list[Result]]]:
            call = self._new_call(streamed=False, keeps_tokens=True)
            if group.completions:
                warn_of_another_adapter(group, call_params.lora)
                return call, self._resumed(call, group.completions)
            builders = self._admission.admit(self.backend, [request_of(group)], call_params, row)
            return call, self._run(call, builders)

        return await first_finished(k, as_groups(groups), start)

    async def update_weights(self, weights: WeightsLike, version: str | None = None) -> str:
        """Load a folder, or tensors by name, and return their version. The default counts from 1.

        Requests in flight go on with the new weights.
        """
        await self.start()
        if version is None and str(self._updates + 1) == self.last_version:
            self._updates += 1  # the caller gave that number to the weights before these
        version = str(self._updates + 1 if version is None else version)
        backend, given = updatable(self.backend), as_weights(weights)
        try:
            await backend.update_weights(given, version)
        except EngineError as error:
            if isinstance(given, Path) and not os.path.exists(given):
                error.add_note(f"There is no folder {given} on this machine. Check the path.")
            raise
        self._updates, self.last_version = self._updates + 1, version
        return version

    @property
    def batch_invariant(self) -> bool:
        """Whether a logprob is the same bits in any batch, and in `score`."""
        return isinstance(self.backend, MaybeInvariant) and self.backend.batch_invariant

    @property
    def loras(self) -> Mapping[str, Lora]:
        """The loaded LoRA adapters, by name. Each has a `version` and a `folder`."""
        return MappingProxyType(self._driver.loras.loaded)

    async def load_lora(
        self, name: str, folder: str | os.PathLike[str], version: str | None = None
    ) -> str:
        """Load a PEFT folder as the adapter that `lora=name` chooses, and return its version.

        It replaces one of that name, and requests in flight go on with the new one.
        """
        if not SamplingParams(lora=name).lora:
            raise SettingError("A LoRA adapter needs a name.")
        if not isinstance(folder, str | os.PathLike):
            raise SettingError(f"Give a PEFT adapter's folder, not a {type(folder).__name__}.")
        await self.start()
        label = None if version is None else str(version)
        return (await self._driver.loras.load(name, absolute(folder), label)).version

    async def unload_lora(self, name: str) -> None:
        """Its samples in flight come back as `abort`, with their tokens."""
        await self.start()
        await self._driver.loras.unload(name)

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
            self._updates = max(self._updates + 1, step_of(label) or 0)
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


def _to_resume(given: Completion | Iterable[Completion]) -> list[Completion]:
    if isinstance(given, Completion) and given.finish_reason != "abort":
        raise SettingError(
            f"Only an aborted completion can be resumed; this one ended as {given.finish_reason!r}."
        )
    batch = list(given) if isinstance(given, Iterable) else [given]
    for each in batch:
        if not isinstance(each, Completion):
            given_instead = (
                "Groups. Give their completions" if isinstance(each, Group) else quote(each)
            )
            raise SettingError(
                f"resume takes one Completion or a list of them, not {given_instead}."
            )
    return batch

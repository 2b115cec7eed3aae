"""What a backend is: token ids in, token ids and logprobs out. It never handles text."""

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from endstop.checkpoint import Checkpoint
from endstop.contract.errors import RefusedError
from endstop.contract.lora import Lora
from endstop.contract.params import SamplingParams
from endstop.contract.sample import Chunk, Sample
from endstop.contract.support import Verdict
from endstop.grammar.grammar import Grammar


@dataclass(frozen=True)
class Opening:
    """What a backend is opened with."""

    checkpoint: Checkpoint
    url: str | None = None
    max_model_len: int | None = None
    params: SamplingParams = field(default_factory=SamplingParams)  # the LLM's own layer
    options: dict[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, slots=True)
class Job:
    """One sample for a backend to generate, with its compiled grammar."""

    sample: Sample
    grammar: Grammar | None = None
    streamed: bool = False  # whether someone is waiting for each token
    strict: bool = False  # whether to emulate exactly even at the cost of a request for each token
    goes_on_later: bool = False  # whether a later job may carry on from this one's output


Weights = Path | Mapping[str, Any]  # a folder, or tensors by name


class Backend(Protocol):
    """What an engine must offer for an `LLM` to run on it."""

    name: str
    context_length: int  # known once started
    # Whether a token's noise depends only on the seed and its position. Then every sample is
    # given a seed, and a resumed one comes out as if it had not been interrupted.
    replays_seeds: bool  # known once started

    async def start(self) -> None:
        """Get ready for requests. Called before the first one, and again only if it fails."""

    async def review(self, job: Job) -> Iterable[Verdict]:
        """A verdict on each setting of the job that is not native.

        A setting after `extra` in `SamplingParams`, such as `cache_salt`, needs a verdict even if
        it is native. Without one, the backend is taken not to know it.
        """

    def generate(self, job: Job) -> AsyncGenerator[Chunk, None]:
        """Yield the tokens after `job.sample.output_token_ids`.

        It may run past the contract's end or stop short of it; the driver handles both. Closing
        the generator must abort the request in the engine.
        """

    async def close(self) -> None:
        """Free what the backend holds."""


@runtime_checkable
class Checkable(Protocol):
    """A backend whose health a pool can check."""

    async def check_health(self) -> None:
        """Raise `EngineUnavailableError` if it is down. If it is frozen, fail its requests too."""

    async def weight_version(self) -> str | None:
        """The version that the engine says it has, if it can tell."""


@runtime_checkable
class Updatable(Protocol):
    """A backend that can load new weights."""

    async def update_weights(self, weights: Weights, version: str) -> None:
        """Load the weights and clear the prefix cache. Later tokens report this version."""


@runtime_checkable
class Operable(Protocol):
    """A backend that a server can watch, and whose weights a trainer can change by itself."""

    async def check_ready(self, thoroughly: bool) -> None:
        """Raise `EngineError` if it could not serve. Without `thoroughly`, being alive will do."""

    async def declare_update(self, version: str) -> None:
        """Someone else has changed the weights. Label later tokens, and drop the prefix cache."""


@runtime_checkable
class LoraCapable(Protocol):
    """A backend that samples with the LoRA adapter in `job.sample.lora`."""

    async def load_lora(self, lora: Lora) -> None:
        """Load it beside the others."""

    async def unload_lora(self, lora: Lora) -> None:
        """Free it. No sample has it any more."""


@runtime_checkable
class Forcible(Protocol):
    """A backend that takes a sample's `forced_token_ids` in place of its own draws."""

    @property
    def forced_modes(self) -> Sequence[str]:
        """The logprob modes that are best scored in this way."""


@runtime_checkable
class MaybeInvariant(Protocol):
    """A backend that can tell whether a token's logits are the same bits in any batch."""

    batch_invariant: bool


def updatable(backend: Backend) -> Updatable:
    if not isinstance(backend, Updatable):
        raise RefusedError(
            f"The {backend.name} backend cannot update its weights. Restart it on them."
        )
    return backend


def lora_capable(backend: Backend) -> LoraCapable:
    if not isinstance(backend, LoraCapable):
        raise RefusedError(
            f"The {backend.name} backend refuses LoRA adapters. Merge it into the model."
        )
    return backend


def operable(backend: Backend) -> Operable:
    if not isinstance(backend, Operable):
        raise RefusedError(
            f"The {backend.name} backend cannot be told of an update. Resume without a version."
        )
    return backend

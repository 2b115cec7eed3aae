"""What a backend is: token ids in, token ids and logprobs out. It has no opinion on text."""

from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from endstop.checkpoint import Checkpoint
from endstop.contract.params import SamplingParams
from endstop.contract.sample import Chunk, Sample
from endstop.contract.support import Verdict

if TYPE_CHECKING:
    from endstop.grammar.compiled import Grammar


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
    sample: Sample
    grammar: "Grammar | None" = None
    streamed: bool = False  # whether someone is waiting for each token


class Backend(Protocol):
    name: str
    context_length: int  # known once started
    # Whether a token's noise depends only on the seed and its position. Then every sample is
    # given a seed, and a resumed one comes out as if it had not been interrupted.
    replays_seeds: bool

    async def start(self) -> None:
        """Get ready for requests. Called before the first one, and again only if it fails."""

    async def review(self, job: Job) -> Iterable[Verdict]:
        """A verdict on each setting of the job that is not native."""

    def generate(self, job: Job) -> AsyncGenerator[Chunk, None]:
        """Yield the tokens after `job.sample.output_token_ids`.

        It may run past the contract's end or stop short of it; the driver mends both. Closing
        the generator must abort the request in the engine.
        """

    async def close(self) -> None:
        """Free what the backend holds."""

"""The embedded engine as a backend."""

import weakref
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from endstop.backends.options import parse_options
from endstop.backends.protocol import Job
from endstop.checkpoint import Checkpoint
from endstop.contract.errors import EngineError, SettingError
from endstop.contract.sample import Chunk
from endstop.contract.support import Support, Verdict
from endstop.engine.options import EngineOptions

try:
    from endstop.engine.engine import Engine
    from endstop.engine.sequence import Sequence
    from endstop.engine.thread import EngineThread
except ModuleNotFoundError as error:
    raise EngineError(
        f"The local backend needs {error.name}. Install Endstop's 'local' extra."
    ) from None


class LocalBackend:
    name = "local"
    replays_seeds = True

    def __init__(
        self, checkpoint: Checkpoint, url: str | None, max_model_len: int | None, **options: Any
    ) -> None:
        if url is not None:
            raise SettingError("url needs a backend: say which engine is serving there.")
        parsed = parse_options(EngineOptions, self.name, options)
        engine = Engine(checkpoint, parsed, checkpoint.usable_context(max_model_len))
        self.context_length = engine.context_length
        self.thread = EngineThread(engine)
        weakref.finalize(self, self.thread.stop).atexit = False

    async def start(self) -> None:
        """The constructor has loaded the model."""

    def review(self, job: Job) -> Iterator[Verdict]:
        params = job.sample.params
        if params.beam_width > 1:
            yield Verdict("beam_width", Support.REFUSED, "it has no beam search", "sample with n")
        if params.extra:
            yield Verdict("extra", Support.REFUSED, "it has no settings of its own", "leave it out")

    def generate(self, job: Job) -> AsyncGenerator[Chunk, None]:
        return self.thread.generate(Sequence(job.sample, job.grammar))

    async def close(self) -> None:
        self.thread.close()  # waits for one step at most

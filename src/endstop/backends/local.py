"""The embedded engine as a backend."""

import asyncio
import weakref
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path

from endstop.backends.adapters import OUTSIDE_ENGINES
from endstop.backends.options import parse_options
from endstop.backends.protocol import Job, Opening, Weights
from endstop.checkpoint.weight_files import check_weight_folder
from endstop.contract.errors import CheckpointError, EngineError, SettingError
from endstop.contract.lora import Lora
from endstop.contract.sample import Chunk
from endstop.contract.support import Support, Verdict
from endstop.engine.options import EngineOptions

try:
    from endstop.engine.assembly import build_engine
    from endstop.engine.lora import LoraLayers, read_matrices
    from endstop.engine.model import load_model
    from endstop.engine.sequence import Sequence
    from endstop.engine.thread import EngineThread
    from endstop.engine.weights import WholeModel
except ModuleNotFoundError as error:
    raise EngineError(
        f"The local backend needs {error.name}. Install Endstop's 'local' extra."
    ) from None


class LocalBackend:
    """The embedded engine, running in a thread of this process."""

    name = "local"
    replays_seeds = True
    forced_modes = ("raw", "tempered", "processed")

    def __init__(self, opening: Opening) -> None:
        if opening.url is not None:
            raise SettingError(f"url needs a backend, one of: {', '.join(OUTSIDE_ENGINES)}.")
        parsed = self._options = parse_options(EngineOptions, self.name, opening.options)
        checkpoint = self._checkpoint = opening.checkpoint
        engine = build_engine(checkpoint, parsed, checkpoint.usable_context(opening.max_model_len))
        self.context_length = engine.context_length
        self.batch_invariant = engine.runner.is_batch_invariant
        self.thread = EngineThread(engine)
        self._loras: dict[Lora, LoraLayers] = {}
        weakref.finalize(self, self.thread.stop).atexit = False

    async def start(self) -> None:
        """The constructor has loaded the model."""

    async def review(self, job: Job) -> list[Verdict]:
        params = job.sample.params
        if params.beam_width > 1 and job.sample.output_token_ids:
            return [Verdict("beam_width", Support.REFUSED, "a search cannot resume", "start anew")]
        if params.extra:
            return [Verdict("extra", Support.REFUSED, "it has no settings of its own", "drop it")]
        if params.return_routed_experts and not self.thread.engine.routing.is_on:
            reason = "this model has no experts, or does not show which it chooses"
            return [Verdict("return_routed_experts", Support.REFUSED, reason, "leave it out")]
        return [Verdict(name, Support.NATIVE) for name in params.given()]

    def generate(self, job: Job) -> AsyncGenerator[Chunk, None]:
        lora = self._loras[job.sample.lora] if job.sample.lora else None
        return self.thread.generate(Sequence(job.sample, job.grammar, self._checkpoint, lora))

    async def load_lora(self, lora: Lora) -> None:
        matrices = await asyncio.to_thread(read_matrices, lora.folder)

        def fit() -> None:
            self._loras[lora] = self.thread.engine.lora_layers(matrices)

        await self.thread.between_steps(fit)

    async def unload_lora(self, lora: Lora) -> None:
        del self._loras[lora]

    async def update_weights(self, weights: Weights, version: str) -> None:
        if isinstance(weights, Path):
            if not weights.is_dir():
                raise CheckpointError(f"There is no folder {str(weights)!r}. Check the path.")
            await asyncio.to_thread(check_weight_folder, weights, layers=False)
            on_cpu = self._options.model_copy(update={"device": "cpu"})
            own = self._checkpoint
            load = partial(load_model, str(weights), on_cpu, own.trust_remote_code)
            if not (weights / "config.json").exists():  # as prime-rl saves, and engines accept
                load = partial(load, own.revision, config_of=own.model)
            weights = WholeModel((await asyncio.to_thread(load)).state_dict())
        update = partial(self.thread.engine.update_weights, weights, version)
        await self.thread.between_steps(update)

    async def declare_update(self, version: str) -> None:
        await self.thread.between_steps(partial(self.thread.engine.begin_version, version))

    async def check_ready(self, thoroughly: bool) -> None:
        self.thread.check_running()

    async def close(self) -> None:
        self.thread.close()  # waits for one step at most

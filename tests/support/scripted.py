"""A backend that says what it is told to, with faults on request."""

import asyncio

from endstop.contract.sample import Chunk


class ScriptedBackend:
    """Emits `script` whatever the stops are. The logprob at position i is -(i + 1)."""

    name = "scripted"
    context_length = 256
    replays_seeds = False

    def __init__(self, script, step=1, quits_after=None, hangs_at=None, verdicts=()):
        self.script, self.step = list(script), step
        self.quits_after, self.hangs_at, self.verdicts = quits_after, hangs_at, verdicts
        self.running = self.emitted = 0
        self.seeds = []

    async def start(self):
        pass

    async def close(self):
        pass

    async def review(self, job):
        return self.verdicts

    async def generate(self, job):
        start = len(job.sample.output_token_ids)
        stop = min(len(self.script), start + (self.quits_after or len(self.script)))
        self.seeds.append(job.sample.params.seed)
        self.running += 1
        try:
            for at in range(start, stop, self.step):
                await asyncio.sleep(3600 if at == self.hangs_at and at > start else 0)
                positions = range(at, min(stop, at + self.step))
                self.emitted += len(positions)
                yield Chunk([self.script[i] for i in positions], [-(i + 1.0) for i in positions])
        finally:
            self.running -= 1

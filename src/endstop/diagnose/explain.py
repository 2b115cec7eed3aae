"""What each backend and path is sent for some settings, and what the engine would do unaided."""

import asyncio
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from endstop.backends.adapters import load_adapter
from endstop.backends.outside.bans import Bans
from endstop.backends.outside.connection import Connection
from endstop.backends.outside.leg_planner import LegPlanner
from endstop.backends.outside.logprob_modes import mode_to_ask_for
from endstop.backends.outside.review import review
from endstop.backends.phases import for_the_backend
from endstop.backends.protocol import Job, Opening
from endstop.checkpoint import Checkpoint
from endstop.contract.params import FILTERS, SamplingParams
from endstop.contract.request import Request
from endstop.contract.support import Support, Verdict
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar.cache import GrammarCache
from endstop.prepare import prepare

_ROOM = 987_654_321  # stands for the room left in the context
_PLACEHOLDERS = {"token_ids", "prompt", "input_ids"}


class _UnknownCheckpoint(Checkpoint):
    """Byte tokens with no EOS, and placeholders for the rest."""

    def __init__(self) -> None:
        Vocabulary.__init__(self, [bytes([byte]) for byte in range(256)], [], [])
        self.model, self.model_vocab_size = "<model>", sys.maxsize
        self.tokenizer = SimpleNamespace(
            eos_token_id="<the tokenizer's EOS>", chat_template=None, added_tokens_decoder={}
        )

    def encode(self, text: str, add_bos: bool = False) -> list[int]:
        return []


def explain(
    params: SamplingParams, backends: list[str], checkpoint: Checkpoint | None
) -> list[dict[str, Any]]:
    """Without a checkpoint, the payloads lack its EOS ids and the ids of bad words."""
    model = checkpoint or _UnknownCheckpoint()
    sample = prepare(model, _ROOM + 1, Request([0], params)).sample
    job = Job(sample, asyncio.run(GrammarCache(model).get(sample.params, sample.reasoning)))
    return [_explain_path(params, b, *path, job) for b in backends for path in _paths(b, model)]


def _paths(backend: str, checkpoint: Checkpoint) -> Iterator[tuple[str, Connection]]:
    """Connections that are never started, so nothing is reached."""
    adapter = load_adapter(backend)
    if adapter.in_process:
        yield "in process", adapter.in_process(Opening(checkpoint, options={"engine": object()}))
    for route in (adapter.server.route, *adapter.server.other_routes):
        server = adapter.server(Opening(checkpoint, "http://127.0.0.1"))
        server.route = route
        yield f"POST {route}", server


def _explain_path(
    given: SamplingParams, backend: str, path: str, connection: Connection, job: Job
) -> dict[str, Any]:
    dialect, params = connection.dialect, job.sample.params
    # An engine-wide mode is taken to be the engine's default.
    default = next(iter(dialect.logprob_stages))
    mode = mode_to_ask_for(dialect, job.sample) if dialect.picks_logprobs_mode else default
    worst_last = sorted(review(dialect, job, mode), key=lambda v: list(Support).index(v.support))
    verdicts = {verdict.setting: verdict for verdict in worst_last}
    payload = None
    if all(verdict.support is not Support.REFUSED for verdict in verdicts.values()):
        leg = LegPlanner(dialect, for_the_backend(job)).leg(Bans(job, 0), params.seed)
        payload = _with_placeholders(connection.payload(leg))
    sent, settings = dialect.spell(params), []
    for name in dict.fromkeys([*given.given(), *verdicts]):
        verdict, value = verdicts.get(name, Verdict(name, Support.NATIVE)), getattr(given, name)
        field = dialect.settings[name].field
        number = sent.get(field or "") if payload and name != "min_tokens" else None
        row = {
            "setting": name,
            "value": value,
            "status": str(verdict.support),
            "why": verdict.reason,
        }
        row["sent_as"] = (
            f"{field}={number}" if isinstance(number, int | float) and number != _ROOM else ""
        )
        settings.append(
            row | {"unaided": load_adapter(backend).unaided.get(_topic(name, value), "")}
        )
    return {"backend": backend, "path": path, "payload": payload, "settings": settings}


def _topic(setting: str, value: Any) -> str:
    """The key of `Adapter.unaided` that tells what becomes of this value, if any does."""
    if setting == "top_k" and value in (-1, 0):
        return f"top_k {value}"
    if (setting, value) in [("temperature", 0), ("top_k", 1), ("greedy", True)]:
        return "greedy"
    if setting in FILTERS and value not in (0, 1):
        return "filters"
    return "logprobs" if setting == "logprobs_mode" else setting


def _with_placeholders(payload: dict[str, Any]) -> dict[str, Any]:
    def shown(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _with_placeholders(value)
        if name in _PLACEHOLDERS or name == "rid":
            return "<a request id>" if name == "rid" else "<the prompt's ids>"
        return "<the room in the context>" if value in (_ROOM, _ROOM + 1) else value

    return {name: shown(name, value) for name, value in payload.items()}

"""What each backend and path is sent for some settings, and what the engine would do unaided."""

import asyncio
from types import SimpleNamespace
from typing import Any, cast

from endstop.backends.adapters import load_adapter
from endstop.backends.outside.bans import Bans
from endstop.backends.outside.connection import Connection
from endstop.backends.outside.leg_planner import LegPlanner
from endstop.backends.outside.logprob_modes import mode_to_ask_for
from endstop.backends.outside.review import review
from endstop.backends.protocol import Job, Opening
from endstop.checkpoint import Checkpoint
from endstop.contract.layers import resolve
from endstop.contract.params import FILTERS, SamplingParams
from endstop.contract.request import Request
from endstop.contract.sample import Sample
from endstop.contract.support import Support
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar.cache import GrammarCache
from endstop.prepare import prepare

_ROOM = 987_654_321  # stands for the room left in the context
_PLACEHOLDERS = {"token_ids", "prompt", "input_ids"}


def explain(
    params: SamplingParams, backends: list[str], checkpoint: Checkpoint | None
) -> list[dict[str, Any]]:
    """Without a checkpoint, the payloads lack its EOS ids and the ids of bad words."""
    job = _job(resolve(params), checkpoint)
    return [
        _explain_path(params, b, *path, job) for b in backends for path in _paths(b, checkpoint)
    ]


def _job(params: SamplingParams, checkpoint: Checkpoint | None) -> Job:
    vocabulary = checkpoint or Vocabulary([bytes([byte]) for byte in range(256)], [], [])
    if checkpoint:
        sample = prepare(checkpoint, _ROOM + 1, Request([0], params)).sample
    else:
        stops, fitted = frozenset(params.stop_token_ids), {"max_tokens": params.max_tokens or _ROOM}
        sample = Sample(
            prompt_token_ids=[0],
            params=params.model_copy(update=fitted),
            stop_set=stops,
            ending_ids=stops,
        )
    return Job(sample, asyncio.run(GrammarCache(vocabulary).get(params)))


def _paths(backend: str, checkpoint: Checkpoint | None) -> list[tuple[str, Connection]]:
    """Connections that are never started, so nothing is reached."""
    unknown = SimpleNamespace(
        model="<model>",
        tokenizer=SimpleNamespace(eos_token_id="<the tokenizer's EOS>"),
        eos_token_ids=frozenset(),
        special_token_ids=frozenset(),
        plain_texts={},
    )
    model, adapter = checkpoint or cast(Checkpoint, unknown), load_adapter(backend)
    paths: list[tuple[str, Connection]] = []
    if adapter.in_process:
        wrapping = Opening(model, options={"engine": object()})
        paths.append(("in process", adapter.in_process(wrapping)))
    for route in (adapter.server.route, *adapter.server.other_routes):
        server = adapter.server(Opening(model, "http://127.0.0.1"))
        server.route = route
        paths.append((f"POST {route}", server))
    return paths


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
        leg = LegPlanner(dialect, job).leg(Bans(job, 0), params.seed)
        payload = _with_placeholders(connection.payload(leg))
    sent, settings = dialect.spell(params), []
    for name in dict.fromkeys([*given.given(), *verdicts]):
        verdict, value = verdicts.get(name), getattr(given, name)
        field = dialect.settings[name].field
        is_plain = isinstance(sent.get(field or ""), int | float) and sent[field or ""] != _ROOM
        settings.append(
            {
                "setting": name,
                "value": value,
                "status": str(verdict.support if verdict else Support.NATIVE),
                "why": verdict.reason if verdict else "",
                "sent_as": f"{field}={sent[field or '']}"
                if is_plain and payload and name != "min_tokens"
                else "",
                "unaided": load_adapter(backend).unaided.get(_topic(name, value), ""),
            }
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

"""Probes for the settings that a hidden worker or a router may drop. None rests on luck."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from endstop.backends.outside import dialect as d
from endstop.backends.outside.connection import Connection
from endstop.backends.outside.leg_planner import FORCING_BIAS
from endstop.backends.outside.probing import ask, is_refusal
from endstop.contract.errors import EngineError
from endstop.contract.model_input import ModelInput
from endstop.contract.params import SamplingParams
from endstop.contract.sample import Chunk
from endstop.contract.seeds import fresh_seed
from endstop.contract.support import Support
from endstop.grammar.ebnf import one_token_of

Narrowing = Callable[[d.Dialect], d.Dialect]  # the dialect may change while a probe runs

_DRAWS, _TOP_K, _MOST_PAIRS = 32, 5, 3
_ENOUGH_NATS = 16  # luck gives this much over three pairs under once in 50,000 times


@dataclass(frozen=True)
class Probe:
    """One setting's probe, and the requests that need it."""

    run: Callable[[Connection], Awaitable[Narrowing]]
    is_needed: Callable[[SamplingParams], object]


def _unchanged(dialect: d.Dialect) -> d.Dialect:
    return dialect


def _letters(connection: Connection) -> list[int]:
    """Two ordinary tokens. A model gives at most one of them by itself."""
    return [connection.checkpoint.encode(letter)[-1] for letter in "qz"]


async def _can_force(connection: Connection, by: Callable[[int], dict[str, Any]]) -> bool:
    for token in _letters(connection):
        try:
            if (await ask(connection, temperature=0.0, **by(token))).token_ids != [token]:
                return False
        except EngineError as error:
            if not is_refusal(error):
                raise
            return False
    return True


async def _logit_bias(connection: Connection) -> Narrowing:
    if await _can_force(connection, lambda token: {"logit_bias": {token: FORCING_BIAS}}):
        return _unchanged
    dropped = d.refused("its router drops it", "give the workers' own URLs, or leave it out")
    return lambda dialect: dialect.changed(
        {"logit_bias": dropped}, allows_by="grammar" if dialect.has("grammar") else "nothing"
    )


async def _grammar(connection: Connection) -> Narrowing:
    """Whether grammars work and may name tokens, which XGrammar before 0.2 refuses."""
    if await _can_force(connection, lambda token: {"grammar": one_token_of([token], False)}):
        return _unchanged
    return d.Dialect.without_grammars


async def _draws(connection: Connection, **settings: Any) -> Chunk:
    """A run of one character is dull to any model, and is a die to the probe model."""
    prompt = ModelInput(connection.checkpoint.encode("~")[-1:] * _DRAWS)
    flat = {"temperature": 2.0, "top_k": _TOP_K, "logprobs": _TOP_K, "ignore_eos": True}
    return await ask(connection, prompt, max_tokens=_DRAWS, **flat | settings)


def _surprise(first: Chunk, second: Chunk) -> float:
    """The least improbability, in nats, of two independent samples agreeing for this long.

    In any logprob mode, the token of rank r has a probability of at most 1 / r.
    """
    nats = 0.0
    for token, other, top in zip(
        first.token_ids, second.token_ids, first.top_logprobs or (), strict=False
    ):
        if token != other:
            break
        nats += math.log([*top, token].index(token) + 1)
    return nats


async def _replays(connection: Connection, seeded: bool) -> bool:
    """Pairs add up, since rounding in another batch may part one pair early."""
    nats = 0.0
    for _ in range(_MOST_PAIRS):
        seed = fresh_seed() if seeded else None
        nats += _surprise(*await asyncio.gather(*(_draws(connection, seed=seed) for _ in "ab")))
        if nats >= _ENOUGH_NATS:
            return True
    return False


async def _seed(connection: Connection) -> Narrowing:
    if await _replays(connection, seeded=True):
        return _unchanged
    why = "requests with one seed were not seen to repeat, as on SGLang 0.5"
    way_out = "start SGLang with --enable-deterministic-inference, or leave it out"
    return lambda dialect: dialect.doubting("seed", why, way_out)


async def _min_p(connection: Connection) -> Narrowing:
    if await _replays(connection, seeded=False):
        return lambda dialect: dialect.changed({"min_p": MIN_P_KILLS})
    chunk = await _draws(connection, min_p=0.99)
    pairs = zip(chunk.logprobs or (), chunk.top_logprobs or (), strict=False)
    if all(logprob > max(top.values(), default=logprob) - 0.1 for logprob, top in pairs):
        return _unchanged
    why = "it was seen to be ignored, as under SGLang 0.5's speculative decoding"
    return lambda dialect: dialect.doubting("min_p", why)


async def _routed_experts(connection: Connection) -> Narrowing:
    if (await ask(connection, temperature=0.0, return_routed_experts=True)).routed_experts:
        return _unchanged
    way_out = "start it on a MoE model with --enable-return-routed-experts, and give its own URL"
    entry = d.refused("it was seen to give none", way_out)
    return lambda dialect: dialect.changed({"return_routed_experts": entry})


MIN_P_KILLS = d.Entry(
    Support.REFUSED,
    "min_p",
    "it runs in deterministic mode, where min_p ends SGLang 0.5's scheduler",
    "leave it out, or use SGLang 1.0 at its own URL",
)
PROBES = {
    "logit_bias": Probe(_logit_bias, lambda params: True),  # much is emulated with it
    "grammar": Probe(_grammar, lambda p: p.constraint or p.bad_words or p.min_tokens),
    "seed": Probe(_seed, lambda params: params.seed is not None and params.temperature),
    "min_p": Probe(_min_p, lambda params: params.min_p and params.temperature),
    "return_routed_experts": Probe(_routed_experts, lambda params: params.return_routed_experts),
}

"""What one TensorRT-LLM engine honours. That depends on its release and on its flags."""

import json
import math
import re
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from endstop.backends.outside import dialect as d
from endstop.backends.outside.connection import Connection
from endstop.backends.outside.probing import is_refusal, run_whole
from endstop.checkpoint import Checkpoint
from endstop.contract.errors import EngineError
from endstop.contract.limits import MAX_LOGIT_BIAS
from endstop.contract.model_input import ModelInput
from endstop.contract.params import SamplingParams
from endstop.grammar.ebnf import followed_by, has_unicode_ranges, names_tokens

OUTPUT_PENALTIES = ("presence_penalty", "frequency_penalty")
_PENALTIES = (*OUTPUT_PENALTIES, "repetition_penalty")
COUNTS_THE_PROMPT = {
    name: d.approximate(name, "it counts the prompt as well as the output")
    for name in OUTPUT_PENALTIES
}
# The first releases whose default sampler is sure to have these. Earlier ones ignore them.
_HAS_PENALTIES_AND_MIN_P, _HAS_SEEDS = "1.3.0rc24", "1.3.0rc25"
_MAY_HAVE_PENALTIES = "1.3.0rc21"  # before it, only the C++ sampler has them
_READS_UNICODE_RANGES = "1.2.1"  # the oldest that is known to pin an XGrammar from 0.1.30 on

_TOKEN, _LENGTH = 40, 3  # a probe's prompt repeats an id that every vocabulary has
_OVERWHELMING = 1000.0  # beyond any gap between logits. The engine has no range for penalties.
_ODD_TEXT = "7q3z9k5x"
_STAGGERS = 32
_engines_staggered = count(secrets.randbelow(_STAGGERS))


@dataclass(frozen=True, kw_only=True)
class Features:
    """What `start` finds out about an engine."""

    version: str | None
    penalties: bool
    prompt_ignore_length: bool
    grammars: bool
    logit_bias: bool = True
    cpp_sampler: bool = False  # TRTLLMSampler, which older releases offer beside the default
    drafts: bool = False


def features_of_object(package: Any, args: Any) -> Features:
    """Read, and never probed: a trainer's engine may have given up its memory for now."""
    version = getattr(package, "__version__", None)
    cpp_sampler = "TRTLLMSampler" in str(getattr(args, "sampler_type", None))
    return Features(
        version=version,
        penalties=cpp_sampler or bool(_is_from(version, _HAS_PENALTIES_AND_MIN_P)),
        prompt_ignore_length="prompt_ignore_length" in package.SamplingParams.__dataclass_fields__,
        # Its llguidance backend takes Lark, not EBNF.
        grammars=getattr(args, "guided_decoding_backend", None) == "xgrammar",
        cpp_sampler=cpp_sampler,
        drafts=getattr(args, "speculative_config", None) is not None,
    )


async def features_of_server(
    connection: Connection, checkpoint: Checkpoint, version: str | None
) -> Features:
    """A server tells no flags, so they are seen in greedy requests of three tokens.

    A setting is pushed both ways. An engine that ignores it answers alike, whatever the model.
    """
    ask = partial(_ask, connection)
    await stagger(connection, version)  # first, so that a server that takes nothing is an error

    async def counts_tokens() -> bool:
        repeated = await ask(frequency_penalty=-_OVERWHELMING)
        varied = await ask(frequency_penalty=_OVERWHELMING)
        return len(set(repeated)) == 1 and len(set(varied)) == _LENGTH

    async def takes_prompt_ignore_length() -> bool:
        return bool(await ask(extra={"prompt_ignore_length": 1}))

    async def adds_bias() -> bool:
        # Some releases size the bias by the tokenizer's base vocabulary, and one that is shorter
        # than the logits fails the whole batch. Naming the last id makes those refuse it first.
        last = {checkpoint.model_vocab_size - 1: 0.0}
        raised = await ask(logit_bias=last | {_TOKEN: MAX_LOGIT_BIAS})
        lowered = await ask(logit_bias=last | {_TOKEN: -MAX_LOGIT_BIAS})
        return set(raised) == {_TOKEN} and _TOKEN not in lowered

    async def follows_grammar() -> bool:
        token_ids = await ask(grammar=f'root ::= "{_ODD_TEXT}"', ignore_eos=False)
        pieces = checkpoint.token_bytes
        text = b"".join(pieces[token] for token in token_ids if token < len(pieces))
        return len(text) >= _LENGTH and _ODD_TEXT.encode().startswith(text[: len(_ODD_TEXT)])

    penalties = await _passes(counts_tokens)
    return Features(
        version=version,
        penalties=penalties,
        prompt_ignore_length=penalties and await _passes(takes_prompt_ignore_length),
        grammars=await _passes(follows_grammar),
        logit_bias=await _passes(adds_bias),
        cpp_sampler=penalties and _is_from(version, _MAY_HAVE_PENALTIES) is False,
    )


async def stagger(connection: Connection, version: str | None) -> None:
    """Draw some tokens: another number for each engine, if it may ignore seeds.

    Such an engine draws from one stream that starts at seed 42. Left in step, fresh replicas would
    give the same samples.
    """
    ahead = 0 if _is_from(version, _HAS_SEEDS) else next(_engines_staggered) % _STAGGERS
    await _ask(connection, temperature=1.0, max_tokens=1 + ahead)


def narrowed(dialect: d.Dialect, features: Features, checkpoint: Checkpoint) -> d.Dialect:
    """From the dialect of the newest release, with a grammar backend, to this engine's."""
    settings: dict[str, d.Entry] = {}
    upgrade = f"leave it out, or use TensorRT-LLM {_HAS_PENALTIES_AND_MIN_P} or later"
    if not features.penalties:
        why = "its sampler ignores penalties"
        settings |= dict.fromkeys(_PENALTIES, d.refused(why, f"{upgrade} with no draft model"))

    has_min_p = _is_from(features.version, _HAS_PENALTIES_AND_MIN_P)
    if has_min_p is False and not features.penalties:
        settings["min_p"] = d.refused("its sampler ignores min_p", upgrade)
    elif not has_min_p:
        settings["min_p"] = d.approximate("min_p", "it may ignore min_p", upgrade)
    if not (_is_from(features.version, _HAS_SEEDS) or features.cpp_sampler):
        settings["seed"] = d.approximate("seed", f"before {_HAS_SEEDS} it ignores seeds")

    if not features.logit_bias:
        why = "its server ignores a bias, or cannot take one for this model's vocabulary"
        settings["logit_bias"] = d.refused(why, "leave it out, or run it in process")
    if not features.grammars:
        settings |= d.constraints(d.CHECKED_ON_THE_CLIENT)
    if features.cpp_sampler:
        why = "its TRTLLMSampler has a mode of its own"
        settings["logprobs"] = d.approximate("logprobs", why, "set sampler_type to TorchSampler")
    if features.drafts:
        why, way_out = "speculative decoding may ignore it", "leave out speculative_config"
        edits = {"logit_bias", "min_p", *_PENALTIES}
        sent = [name for name in edits if settings.get(name, dialect.settings[name]).field]
        settings |= {name: d.approximate(name, why, way_out) for name in sent}
    if features.penalties and not features.prompt_ignore_length:
        settings |= COUNTS_THE_PROMPT
    return dialect.changed(
        settings,
        allows_by="list" if features.logit_bias else "nothing",
        grammar_text=partial(_without_token_rules, checkpoint, features.version),
    )


def _without_token_rules(
    checkpoint: Checkpoint, version: str | None, ebnf: str, ending_ids: frozenset[int]
) -> str | None:
    """Every release pins an XGrammar that has no `Token(...)`, so an ending is named by its text.

    Other tokens that spell it are drawn again. That is rare only for a special token's text.
    """
    endings = ending_ids - {checkpoint.tokenizer.eos_token_id}  # it allows that one by itself
    if names_tokens(ebnf) or not endings <= checkpoint.special_token_ids:
        return None
    if has_unicode_ranges(ebnf) and not _is_from(version, _READS_UNICODE_RANGES):
        return None
    texts = (checkpoint.token_bytes[token].decode() for token in sorted(endings))
    return followed_by(ebnf, (json.dumps(text, ensure_ascii=False) for text in texts))


async def _ask(connection: Connection, **settings: Any) -> list[int]:
    params = SamplingParams(max_tokens=_LENGTH, temperature=0, ignore_eos=True)
    leg = d.Leg(ModelInput([_TOKEN] * 4), params.model_copy(update=settings))
    return (await run_whole(connection, leg)).token_ids


async def _passes(probe: Callable[[], Awaitable[bool]]) -> bool:
    try:
        return await probe()
    except EngineError as error:
        if is_refusal(error):
            return False
        raise


def _is_from(version: str | None, first: str) -> bool | None:
    """Whether this is the release `first` or a later one, if that is known."""
    ours, theirs = _release(version or ""), _release(first)
    return ours >= theirs if ours else None


def _release(version: str) -> tuple[float, ...]:
    parts = re.match(r"(\d+)\.(\d+)\.(\d+)(?:rc(\d+))?", version)
    return tuple(float(part or math.inf) for part in parts.groups()) if parts else ()

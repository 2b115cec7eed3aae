"""llama.cpp's `llama-server`, by /completion."""

import math
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from endstop.backends.outside import dialect as d
from endstop.backends.outside.adapter import Adapter, Fields, RawApi
from endstop.backends.outside.connection import likeliest, with_extra
from endstop.backends.outside.server_connection import Reading, ServerConnection
from endstop.backends.protocol import Opening
from endstop.contract.errors import EngineError
from endstop.contract.layers import is_in_use
from endstop.contract.model_input import ModelInput
from endstop.contract.params import CONSTRAINTS, FILTERS, Kind, SamplingParams
from endstop.contract.sample import Chunk
from endstop.contract.support import Support
from endstop.grammar.ebnf import as_gbnf, has_repeats_over, names_tokens

_COUNTS_THE_PROMPT = "it counts the prompt as well as the output"
DIALECT = d.Dialect(
    settings={
        **d.ON_THE_CLIENT,
        **d.same_names("temperature", "top_k", "top_p", "min_p", "seed"),
        "max_tokens": d.native("n_predict"),
        "min_tokens": d.emulated("a first leg bans the stop set by bias"),
        "repetition_penalty": d.native("repeat_penalty"),
        "presence_penalty": d.approximate("presence_penalty", _COUNTS_THE_PROMPT),
        "frequency_penalty": d.approximate("frequency_penalty", _COUNTS_THE_PROMPT),
        "logit_bias": d.native("logit_bias"),
        "stop_token_ids": d.emulated("matched on the ids"),
        # llama.cpp's ignore_eos bans EOS, which crashes the server once a grammar allows no more.
        "ignore_eos": d.emulated("the request goes on after each EOS"),
        "logprobs": d.Entry(Support.NATIVE),
        "prompt_logprobs": d.refused("it does not return them"),
        **d.constraints(d.emulated("translated to GBNF", "grammar")),
    },
    quirks=(
        d.Quirk(
            "grammar",
            Support.APPROXIMATE,
            lambda p: p.constraint and is_in_use(p, Kind.FILTER),
            "it filters before it applies a grammar, not after",
            f"turn off {', '.join(FILTERS)}",
        ),
    ),
    top_k_off=0,
    seed_modulus=2**32 - 1,  # the last value asks for a random seed
    penalties_forget_the_prompt=False,
    allows_by="bias",
    # Its streams leave out the ids of tokens that end inside a character.
    max_leg_tokens=16,
    logprob_stages={"raw": d.MODE_STAGES["raw"]},
)
_MAX_REPEATS = 1999  # it unrolls a repeat, and rejects a longer one
_ORDER = ["penalties", "temperature", "top_k", "top_p", "min_p"]
# Its default parser of the text answers 500 if the output is not valid UTF-8.
_PARSER_OF_NOTHING = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'


class Server(ServerConnection):
    """`llama-server`, by /completion."""

    name = "llamacpp"
    route = "/completion"

    def __init__(self, opening: Opening) -> None:
        super().__init__(opening)
        self.dialect = DIALECT.changed(grammar_text=self._gbnf)

    async def start(self) -> None:
        properties = await self.http.json("/props")
        self.context_length = properties["default_generation_settings"]["n_ctx"] - 1
        # A sample keeps its slot, and so its cached prompt, from one leg to the next.
        self.concurrency = properties["total_slots"]

    async def tokenize(self, text: str) -> list[int] | None:
        return list((await self.http.json("/tokenize", {"content": text}))["tokens"])

    def payload(self, leg: d.Leg) -> dict[str, Any]:
        params = leg.params
        fields = self.dialect.spell(params) | {
            "prompt": leg.prompt_token_ids,
            "samplers": _ORDER,
            "repeat_last_n": len(leg.prompt_token_ids) + (params.max_tokens or 0),
            "logit_bias": [list(pair) for pair in (params.logit_bias or {}).items()],
            "n_probs": 0 if params.logprobs is None else max(1, params.logprobs),
            "mirostat": 0,
            "dynatemp_range": 0,
            "ignore_eos": False,
            "return_tokens": True,
            "cache_prompt": True,
            "chat_parser": _PARSER_OF_NOTHING,
            "response_fields": ["tokens", "completion_probabilities"],
        }
        return with_extra(fields, leg, self.dialect)

    def read(self, event: Any, reading: Reading) -> None:
        """Tokens that end inside a character have no entry. They get NaN, which `run` replaces."""
        entries = deque(event.get("completion_probabilities") or ())
        for token in event["tokens"]:
            entry = entries.popleft() if entries and entries[0]["id"] == token else {}
            top = [(each["id"], each["logprob"]) for each in entry.get("top_logprobs", ())]
            reading.chunk.token_ids.append(token)
            reading.logprobs.append(entry.get("logprob", math.nan))
            reading.top_logprobs.append(likeliest(top, reading.top_count or 0))

    async def run(self, leg: d.Leg) -> AsyncGenerator[Chunk, None]:
        [chunk] = [each async for each in super().run(leg)]
        if leg.params.logprobs is not None and chunk.logprobs and chunk.top_logprobs:
            for place, token in enumerate(chunk.token_ids):
                if math.isnan(chunk.logprobs[place]) or token not in self.checkpoint.plain_texts:
                    prefix = leg.prompt_token_ids + chunk.token_ids[:place]
                    scores = await self._scores_after(prefix, token)
                    chunk.logprobs[place] = scores[token]
                    chunk.top_logprobs[place] = likeliest(scores.items(), leg.params.logprobs)
        yield chunk

    async def _scores_after(self, prefix: list[int], token: int) -> dict[int, float]:
        """Forces a whole character, whose entry lists the raw logprobs of the other tokens."""
        [whole] = self.checkpoint.encode("a")[-1:]
        forced = SamplingParams(max_tokens=1, temperature=0)
        payload = self.payload(d.Leg(ModelInput(prefix), forced)) | {"logit_bias": [[whole, 1e4]]}
        for count in (100, self.checkpoint.model_vocab_size):
            reply = await self.http.json(self.route, payload | {"n_probs": count})
            top = reply["completion_probabilities"][0]["top_logprobs"]
            if token in (scores := {each["id"]: each["logprob"] for each in top}):
                return scores
        raise EngineError(f"llama.cpp gives no logprob for token id {token}. Leave logprobs out.")

    def _gbnf(self, ebnf: str, ending_ids: frozenset[int]) -> str | None:
        """Naming a token that is only part of a character ends the server's process."""
        named = ending_ids - self.checkpoint.eos_token_ids
        whole = named <= self.checkpoint.plain_texts.keys() | self.checkpoint.special_token_ids
        fits = whole and not (names_tokens(ebnf) or has_repeats_over(ebnf, _MAX_REPEATS))
        return as_gbnf(ebnf, named) if fits else None


def _raw_constraint(name: str, value: Any) -> Fields | None:
    return None if name in ("regex", "choice") or "Token(" in value else {name: value}


def _hazard(settings: Mapping[str, Any], vocab_size: int) -> str | None:
    is_fatal = settings.get("ignore_eos") and settings.keys() & CONSTRAINTS
    return "it ends llama.cpp's process" if is_fatal else None


RAW_API = RawApi(
    owners=("llamacpp",),
    renamed={"repetition_penalty": "repeat_penalty"},
    constraint=_raw_constraint,
    hazard=_hazard,
)
UNAIDED = {
    "top_k null": "40",
    "top_k -1": "Off",
    "top_k 0": "Off",
    "greedy": "Greedy at temperature 0",
    "filters": "Applies top-k, top-p, min-p, and temperature last",
    "logprobs": "Raw, but missing inside a character and at a stop",
    "stop": "The earliest start wins. Misses a special token's text",
    "stop_token_ids": "Ignored",
    "min_tokens": "Ignored",
    "omitted": "Temperature 0.8, top_k 40, top_p 0.95, min_p 0.05 and no token limit",
}
ADAPTER = Adapter(DIALECT, Server, None, RAW_API, UNAIDED)

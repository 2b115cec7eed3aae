"""Dynamo's frontend. Which engine is behind it is hidden, so what any of them needs is sent."""

from dataclasses import replace
from typing import Any

from endstop.backends.adapters import sglang, vllm
from endstop.backends.adapters.sglang.dialects import REPETITION_PENALTY, TOP_K_WITH_TOP_P
from endstop.backends.outside import dialect as d
from endstop.backends.outside.adapter import Adapter, Fields, RawApi
from endstop.backends.outside.connection import with_extra
from endstop.backends.outside.server_connection import Reading, ServerConnection
from endstop.contract.support import Support
from endstop.grammar.ebnf import text_with_endings

DIALECT = d.Dialect(
    settings={
        **d.ON_THE_CLIENT,
        **d.same_names("max_tokens", "top_k", "top_p", "min_p", "seed"),
        **d.same_names("stop_token_ids", "ignore_eos", "logprobs"),
        "temperature": d.native("temperature", 0, 2),
        # Dynamo's min_tokens may pass over a stop token and leave it in the ids.
        "min_tokens": d.emulated("a stop token that comes too early is drawn again"),
        "repetition_penalty": replace(
            REPETITION_PENALTY, note="an SGLang worker counts the output but not the prompt"
        ),
        "presence_penalty": d.native("presence_penalty", -2, 2),
        "frequency_penalty": d.native("frequency_penalty", -2, 2),
        "logit_bias": d.refused("its frontend does not pass it to the worker"),
        "prompt_logprobs": d.refused("its frontend does not return them"),
        "cache_salt": d.Entry(Support.NATIVE),
        **d.constraints(d.emulated("with a rule added for each stop id", "guided_grammar")),
    },
    quirks=(
        replace(TOP_K_WITH_TOP_P, reason="an SGLang worker measures top_p before top_k's cut"),
        replace(
            vllm.MIN_P_WITH_TOP_P, reason="a vLLM worker applies min_p before top_p, not after"
        ),
    ),
    untested=frozenset({"seed", "min_p", "grammar"}),
    top_k_off=-1,
    needs_seed=True,  # a deterministic SGLang worker gives every unseeded request the same one
    max_stop_ids=32,
    ignore_eos_drops_stops=True,
    grammar_text=text_with_endings,
    allows_by="grammar",
    # Raw logprobs come after the edits on SGLang and TensorRT-LLM workers.
    logprob_stages=d.MODE_STAGES | {"raw": d.RAW_AFTER_EDITS},
)
_ASKS_FOR_IDS: Fields = {"extra_fields": ["completion_token_ids"]}


class Server(ServerConnection):
    """Dynamo's frontend, by /v1/completions."""

    name = "dynamo"
    dialect = DIALECT
    route = "/v1/completions"

    async def start(self) -> None:
        self.context_length = (await self.find_model()).get("context_window")
        self.dialect = DIALECT

    async def tokenize(self, text: str) -> list[int] | None:
        body: Fields = {"model": self.model_name, "prompt": text, "max_tokens": 1}
        body["nvext"] = {"extra_fields": ["prompt_token_ids"]}
        reply = await self.http.json(self.route, body)
        return (reply.get("nvext") or {}).get("prompt_token_ids")

    def payload(self, leg: d.Leg) -> dict[str, Any]:
        fields = self.dialect.spell(leg.params) | {
            "model": self.model_name,
            "prompt": leg.prompt_token_ids,
            "stream": leg.streamed,
            "return_tokens_as_token_ids": True,
            "nvext": _ASKS_FOR_IDS | leg.salt_field(),
        }
        return with_extra(fields, leg, self.dialect)

    def read(self, event: Any, reading: Reading) -> None:
        reading.chunk.token_ids += (event.get("nvext") or {}).get("completion_token_ids") or ()
        for choice in event["choices"]:
            if choice.get("logprobs"):
                reading.add_openai_logprobs(choice["logprobs"])
            reading.finish(choice.get("finish_reason"))


RAW_API = RawApi(
    owners=("nvidia",),
    added=lambda _: {"nvext": _ASKS_FOR_IDS},
    token_ids=lambda reply, _: (reply.get("nvext") or {}).get("completion_token_ids"),
    constraint=lambda name, value: {f"guided_{name.removesuffix('_schema')}": value},
    hazard=sglang.RAW_API.hazard,  # the worker may be SGLang
)
UNAIDED = {
    "top_k null": "Left to the worker",
    "top_k -1": "Off",
    "top_k 0": "Off",
    "greedy": "Temperature 0 goes to the worker. nvext.greed_sampling samples",
    "filters": "As in the worker",
    "logprobs": "As in the worker",
    "stop": "Up to 32. List order wins. Misses special tokens. Dropped under ignore_eos",
    "stop_token_ids": "Up to 32, and dropped under ignore_eos",
    "min_tokens": "May pass over a stop token and leave it in the ids",
    "omitted": "Left to the worker",
}
ADAPTER = Adapter(DIALECT, Server, None, RAW_API, UNAIDED)

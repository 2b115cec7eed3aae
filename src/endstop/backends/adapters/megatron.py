"""Megatron: a user's running engine or `InferenceClient`, and its text generation server.

Its stop words match one tokenization only, so none is ever sent.
"""

import asyncio
import inspect
import itertools
from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from typing import Any

from endstop.backends.outside import dialect as d
from endstop.backends.outside.adapter import Adapter, RawApi
from endstop.backends.outside.connection import likeliest, with_extra
from endstop.backends.outside.in_process import InProcessConnection
from endstop.backends.outside.server_connection import Reading, ServerConnection
from endstop.backends.protocol import Opening
from endstop.contract.errors import EngineError, SettingError
from endstop.contract.sample import Chunk
from endstop.contract.support import Support

_BOTH_FILTERS = d.Quirk(
    "top_p",
    Support.REFUSED,
    lambda params: params.top_k and params.top_p < 1,
    "top_k with top_p fails an assertion in its torch sampler, which ends every request",
    "use one of them, or give sampling_backend='flashinfer' if the engine runs that",
)
_TOP_LOGPROBS = d.Quirk(
    "logprobs",
    Support.REFUSED,
    lambda params: params.logprobs,
    "above 0, it names the top tokens by text, not by id",
    "ask for logprobs=0",
)
DIALECT = d.Dialect(
    settings={
        **d.ON_THE_CLIENT,
        **d.same_names("max_tokens", "temperature", "top_k", "top_p"),
        **d.same_names("seed", "stop_token_ids", "ignore_eos", "logprobs"),
        "min_tokens": d.emulated("a stop token that comes too early is drawn again"),
        "bad_words": d.emulated("a banned token is drawn again"),
        "prompt_logprobs": d.refused("they fail an assertion in an engine with default settings"),
    },
    quirks=(_BOTH_FILTERS, _TOP_LOGPROBS),
    top_k_off=0,
    greedy={"temperature": 1.0, "top_k": 1},  # 0.19 divides by a temperature of 0
    # Its server's streams carry no ids, and only the client of 0.21 can abort.
    max_leg_tokens=256,
    logprob_stages={mode: d.MODE_STAGES[mode] for mode in ("raw", "processed")},
    greedy_is_a_filter=True,
)
# Far from the ids that the engine's owner counts up from 0.
_REQUEST_IDS = itertools.count(1 << 30)


def _take_sampler(opening: Opening) -> tuple[Opening, str | None]:
    """The opening without its `sampling_backend` option, and that option."""
    options = dict(opening.options)
    sampler = options.pop("sampling_backend", None)
    if sampler not in (None, "torch", "flashinfer"):
        raise SettingError(f"sampling_backend should be 'torch' or 'flashinfer', not {sampler!r}.")
    return replace(opening, options=options), sampler


def _dialect_for(has_stop_ids_and_seeds: bool, sampler: str | None) -> d.Dialect:
    dialect = DIALECT
    if sampler == "flashinfer":
        seed = d.approximate(None, "its flashinfer sampler fails a request with a seed")
        dialect = dialect.changed({"seed": seed}, quirks=(_TOP_LOGPROBS,))
    if not has_stop_ids_and_seeds:
        old = {"seed": d.approximate(None, "this version has no seeds", "use 0.21 or later")}
        dialect = dialect.changed(old | {"stop_token_ids": d.emulated("matched on the ids")})
    return dialect


def _fields(dialect: d.Dialect, leg: d.Leg) -> dict[str, Any]:
    # Only 0 means off in every version: 0.19 takes a top_p of 1 beside top_k as a second filter.
    return dialect.spell(leg.params) | {"top_p": leg.params.top_p % 1}


def _tops(rows: list[dict[str, float]] | None, count: int | None) -> list[dict[int, float]]:
    """Without ids, so fit only for finding out the logprob mode."""
    return [likeliest(enumerate(row.values()), count or 0) for row in rows or () if row]


class Server(ServerConnection):
    """Megatron's text generation server."""

    name = "megatron"
    dialect = DIALECT
    route = "/v1/completions"

    def __init__(self, opening: Opening) -> None:
        opening, self._sampler = _take_sampler(opening)
        super().__init__(opening)

    async def start(self) -> None:
        # A version that has stop ids refuses a negative one, and the others ignore the field.
        try:
            await self.http.json(self.route, self._one_token([0]) | {"stop_token_ids": [-1]})
            has_stop_ids = False
        except EngineError as error:
            if error.status != 400:
                raise
            has_stop_ids = True
        self.dialect = _dialect_for(has_stop_ids, self._sampler)

    async def tokenize(self, text: str) -> list[int] | None:
        reply = await self.http.json(self.route, self._one_token(text))
        return list(reply["choices"][0]["prompt_token_ids"])

    def payload(self, leg: d.Leg) -> dict[str, Any]:
        fields = _fields(self.dialect, leg) | {"prompt": leg.prompt_token_ids}
        return with_extra(fields, leg, self.dialect)

    def read(self, event: Any, reading: Reading) -> None:
        [choice] = event["choices"]
        reading.chunk.token_ids += choice["generation_token_ids"]
        if reading.top_count is not None:
            reading.logprobs += choice["generation_log_probs"]
            reading.top_logprobs += _tops(choice["logprobs"]["top_logprobs"], reading.top_count)

    @staticmethod
    def _one_token(prompt: str | list[int]) -> dict[str, Any]:
        return {"prompt": prompt, "max_tokens": 1, "top_p": 0.0, **DIALECT.greedy}


class InProcess(InProcessConnection):
    """A running Megatron engine or `InferenceClient`, in this process."""

    name = "megatron"
    dialect = DIALECT

    def __init__(self, opening: Opening) -> None:
        opening, self._sampler = _take_sampler(opening)
        super().__init__(opening)

    async def start(self) -> None:
        self._params_class = self.require("megatron.core.inference.sampling_params").SamplingParams
        context = getattr(self.engine, "context", None)  # an engine has one, and a client not
        config = getattr(context, "config", None)
        self.context_length = getattr(context, "max_sequence_length", None)
        self.logprobs_mode = getattr(config, "logprobs_mode", "").removesuffix("_logprobs") or None
        sampler = getattr(config, "sampling_backend", self._sampler)
        self.dialect = _dialect_for("seed" in self._params_class.__dataclass_fields__, sampler)
        if hasattr(self.engine, "add_request_streaming"):
            self.dialect = self.dialect.changed(max_leg_tokens=None)

    def owner_loop(self) -> asyncio.AbstractEventLoop | None:
        return getattr(self.engine, "_loop", None)

    def payload(self, leg: d.Leg) -> dict[str, Any]:
        fields = _fields(self.dialect, leg)
        top_count = fields.pop("logprobs", None)
        fields["num_tokens_to_generate"] = fields.pop("max_tokens")
        fields |= {
            "termination_id": -1 if fields.pop("ignore_eos") else None,
            "return_log_probs": top_count is not None,
            "top_n_logprobs": top_count or 0,
            "skip_prompt_log_probs": True,  # or asking for logprobs fails an assertion
        }
        return with_extra(fields, leg, self.dialect)

    async def run_here(self, leg: d.Leg) -> AsyncGenerator[Chunk, None]:
        engine, prompt = self.engine, list(leg.prompt_token_ids)
        params = self._params_class(**self.payload(leg))
        if not hasattr(engine, "add_request_streaming"):
            numbered = "request_id" in inspect.signature(engine.add_request).parameters
            arguments = (next(_REQUEST_IDS), prompt, params) if numbered else (prompt, params)
            # The engine would fail on a cancelled future.
            yield _final_chunk(await asyncio.shield(engine.add_request(*arguments)), 0, leg)
            return
        stream, seen = engine.add_request_streaming(prompt, params), 0
        try:
            async for item in stream:
                if "final" in item:
                    yield _final_chunk(item["final"], seen, leg)
                elif leg.streamed:
                    partial = item["partial"]
                    seen += len(partial["new_tokens"])
                    yield Chunk(list(partial["new_tokens"]), partial.get("new_log_probs"))
        finally:
            await stream.aclose()


def _final_chunk(result: Any, seen: int, leg: d.Leg) -> Chunk:
    """From a request, a serialised one, or 0.19's record of a request's parts."""
    result = result.merge() if hasattr(result, "merge") else result

    def get(name: str) -> Any:
        value: Any = result.get(name) if isinstance(result, dict) else getattr(result, name, None)
        if isinstance(value, list | tuple) and len(value) == 2 and value[0] == "tensor":
            return value[1]
        return value.tolist() if hasattr(value, "tolist") else value

    if "FAILED" in str(get("status")):
        events = [each if isinstance(each, dict) else vars(each) for each in get("events") or ()]
        causes = [str(each["payload"]) for each in events if "ERROR" in str(each["type"])]
        raise EngineError(f"Megatron failed the request: {'; '.join(causes) or 'no reason given'}")
    tops = _tops(get("generated_top_n_logprobs"), leg.params.logprobs)
    logprobs = list(get("generated_log_probs") or ())
    return Chunk(list(get("generated_tokens")), logprobs, tops).sliced(seen)


def _hazard(settings: Mapping[str, Any], vocab_size: int) -> str | None:
    top_k = settings.get("top_k") or 0
    if top_k >= vocab_size or (top_k > 0 and settings.get("top_p", 1) < 1):
        return "top_k with top_p, or over the vocabulary, stops Megatron's engine"
    return "they fail an assertion in Megatron" if "prompt_logprobs" in settings else None


RAW_API = RawApi(
    added=lambda settings: {"top_p": settings.get("top_p", 1.0) % 1},  # see `_fields`
    token_ids=lambda _, choice: choice.get("generation_token_ids"),
    hazard=_hazard,
)
UNAIDED = {
    "top_k null": "The server's default, then the checkpoint's",
    "top_k -1": "Off",
    "top_k 0": "Off",
    "greedy": "Greedy is top_k 1. In Python, 0.19 divides by a temperature of 0",
    "filters": "Top-k with top-p fails an assertion in the torch sampler. No min-p",
    "logprobs": "Raw, or processed for the whole engine; over HTTP the list starts with a null",
    "stop": "One tokenization only, and its ids and logprobs are stripped",
    "stop_token_ids": "From 0.21; ignored by 0.19's server",
    "min_tokens": "Ignored",
    "omitted": "The server's defaults, then generation_config.json's; 16 tokens on completions",
}
ADAPTER = Adapter(DIALECT, Server, InProcess, RAW_API, UNAIDED)

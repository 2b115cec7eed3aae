"""TensorRT-LLM: `LLM.generate_async` in process, and `trtllm-serve` by /v1/completions.

Its stop strings match one tokenization only, so none is ever sent. The dialects here are
the newest release's. `start` narrows them to the engine at hand, with features.py.
"""

import copy
import math
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import Any

from endstop.backends.adapters.trtllm import features
from endstop.backends.outside import dialect as d
from endstop.backends.outside.adapter import Adapter, Fields, RawApi, choice_as_regex
from endstop.backends.outside.connection import from_logprob_maps, with_extra
from endstop.backends.outside.in_process import InProcessConnection
from endstop.backends.outside.probing import run_whole
from endstop.backends.outside.server_connection import Reading, ServerConnection
from endstop.backends.protocol import Opening
from endstop.contract.errors import ContextLengthError, EngineError, RefusedError
from endstop.contract.limits import MAX_LOGIT_BIAS
from endstop.contract.sample import Chunk
from endstop.contract.support import Support

DIALECT = d.Dialect(
    settings={
        **d.ON_THE_CLIENT,
        **d.same_names("max_tokens", "temperature", "top_k", "top_p"),
        **d.same_names("min_p", "repetition_penalty", "logit_bias"),
        **d.same_names("stop_token_ids", "ignore_eos", "logprobs"),
        # TensorRT-LLM's min_tokens bans only end_id, not other stop ids.
        "min_tokens": d.emulated("a first leg bans the stop set by bias"),
        **d.same_names(*features.OUTPUT_PENALTIES),  # with prompt_ignore_length
        "seed": d.approximate("seed", "some versions use only the first seed in a batch"),
        "logprobs_mode": d.native("logprobs_mode"),
        "prompt_logprobs": d.refused("Endstop does not read them from it"),
        "cache_salt": d.Entry(Support.NATIVE),
        **d.constraints(d.emulated("with a rule added for each stop id", "guided_decoding")),
    },
    top_k_off=0,
    needs_seed=True,  # or every replica draws from a stream that starts at seed 42
    penalties_forget_the_prompt=False,  # prompt_ignore_length says where the output begins
    ignore_eos_drops_stops=True,
    allows_by="list",  # which is sent as a bias
    logprob_stages={"raw": d.RAW_AFTER_EDITS, "processed": d.MODE_STAGES["processed"]},
    picks_logprobs_mode=True,
    greedy_is_a_filter=True,
)
_NO_MODE = {"logprobs_mode": d.ON_THE_CLIENT["logprobs_mode"]}
SERVER_DIALECT = DIALECT.changed(
    {
        **_NO_MODE,
        "grammar": d.emulated("with a rule added for each stop id", "response_format"),
        "cache_salt": d.approximate(None, "its /v1/completions has none", "run it in process"),
    },
    quirks=(
        d.Quirk(
            "logprobs",
            Support.REFUSED,
            lambda params: params.logprobs,
            "its server names the top tokens by text, not by id",
            "ask for logprobs=0, or run it in process",
        ),
    ),
    logprob_stages={"raw": d.RAW_AFTER_EDITS},
    picks_logprobs_mode=False,
)
# Before `logprobs_mode` came, `logprobs=0` gave nothing, and a row held only the top tokens.
_TOP_LOGPROBS_ONLY = DIALECT.changed(
    _NO_MODE,
    quirks=(
        d.Quirk(
            "logprobs",
            Support.REFUSED,
            lambda params: params.logprobs is not None and params.temperature,
            "this release gives the top tokens' logprobs, but not the sampled token's",
            "use greedy, or TensorRT-LLM 1.3 or later",
        ),
    ),
    logprob_stages=SERVER_DIALECT.logprob_stages,
    picks_logprobs_mode=False,
)
_TOP_WITH_TIES = 8  # so that the greedy token is among them
_DEFAULT_MAX_NUM_TOKENS = 8192
# Without the first, it strips a stop id from the ids and leaves its logprob.
_IDS_AS_SAMPLED = {"include_stop_str_in_output": True, "detokenize": False}


class Server(ServerConnection):
    """`trtllm-serve`, by /v1/completions."""

    name = "trtllm"
    dialect = SERVER_DIALECT
    route = "/v1/completions"

    async def start(self) -> None:
        await self.find_model()
        version = (await self.info("/version")).get("version")
        probed = copy.copy(self)  # running samples keep their dialect meanwhile
        probed.dialect = SERVER_DIALECT.changed(features.COUNTS_THE_PROMPT)
        found = await features.features_of_server(probed, self.checkpoint, version)
        self.dialect = features.narrowed(SERVER_DIALECT, found, self.checkpoint)

    async def tokenize(self, text: str) -> list[int] | None:
        return list((await self.http.json("/_internal/tokenize", {"prompt": text}))["tokens"])

    def payload(self, leg: d.Leg) -> dict[str, Any]:
        fields = _spelled(self.dialect, leg)
        fields |= {"model": self.model_name, "prompt": leg.prompt_token_ids, "stream": leg.streamed}
        if "logprobs" in fields:
            fields["logprobs"] = 1  # it reads 0 as none
        if grammar := fields.get("response_format"):
            fields["response_format"] = {"type": "ebnf", "ebnf": grammar}
        return with_extra(fields, leg, self.dialect)

    async def run(self, leg: d.Leg) -> AsyncGenerator[Chunk, None]:
        with _explaining_refusals(leg):
            if leg.allowed_token_ids:
                yield await self._one_allowed_token(leg, leg.allowed_token_ids)
                return
            async with aclosing(super().run(leg)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def _one_allowed_token(self, leg: d.Leg, allowed: list[int]) -> Chunk:
        """Its bias ends at ±100. Lowering all other ids makes a large request, so it comes last."""

        async def draw(bias: dict[int, float]) -> Chunk:
            params = leg.params.model_copy(update={"logit_bias": bias})
            return await run_whole(self, replace(leg, params=params, allowed_token_ids=None))

        bias = {token: (leg.params.logit_bias or {}).get(token, 0.0) for token in allowed}
        if leg.params.repetition_penalty == 1:  # or it would scale the lift too
            highest = max(bias.values())
            bias = {token: MAX_LOGIT_BIAS - (highest - value) for token, value in bias.items()}
            if (chunk := await draw(bias)).token_ids[0] in bias:
                return chunk
        every_id = range(self.checkpoint.model_vocab_size)
        return await draw(dict.fromkeys(every_id, -MAX_LOGIT_BIAS) | bias)

    def read(self, event: Any, reading: Reading) -> None:
        for choice in event["choices"]:
            reading.chunk.token_ids += choice.get("token_ids") or ()
            if choice.get("logprobs"):
                reading.logprobs += choice["logprobs"]["token_logprobs"]
            reading.finish(choice.get("finish_reason"))


class InProcess(InProcessConnection):
    """TensorRT-LLM's `LLM`, in this process."""

    name = "trtllm"
    dialect = DIALECT

    def start_engine(self, opening: Opening, arguments: dict[str, Any]) -> Any:
        checkpoint = opening.checkpoint
        length = checkpoint.usable_context(opening.max_model_len)
        ours: Fields = {"model": checkpoint.model, "guided_decoding_backend": "xgrammar"}
        ours |= dict.fromkeys(("max_seq_len", "max_input_len"), length)
        if length > (arguments.get("max_num_tokens") or _DEFAULT_MAX_NUM_TOKENS):
            ours["enable_chunked_prefill"] = True
        return self.require("tensorrt_llm").LLM(**ours | arguments)

    async def start(self) -> None:
        self.tokenizer = self.engine.tokenizer
        package, args = self.require("tensorrt_llm"), getattr(self.engine, "args", None)
        self.context_length = getattr(args, "max_seq_len", None)
        has_modes = "logprobs_mode" in package.SamplingParams.__dataclass_fields__
        found = features.features_of_object(package, args)
        base = DIALECT if has_modes else _TOP_LOGPROBS_ONLY
        self.dialect = features.narrowed(base, found, self.checkpoint)
        if self.owns_engine:
            await features.stagger(self, found.version)

    def payload(self, leg: d.Leg) -> dict[str, Any]:
        fields = _spelled(self.dialect, leg)
        if "logprobs" in fields and not self.dialect.has("logprobs_mode"):
            fields["logprobs"] = max(fields["logprobs"], _TOP_WITH_TIES)
        # It may have no tokenizer. Its grammars can end on the tokenizer's EOS only as end_id.
        fields["end_id"] = self.checkpoint.tokenizer.eos_token_id
        return with_extra(fields, leg, self.dialect)

    async def run_here(self, leg: d.Leg) -> AsyncGenerator[Chunk, None]:
        prompt, params = list(leg.prompt_token_ids), self._sampling_params(leg)
        with _explaining_refusals(leg):
            result = self.engine.generate_async(
                prompt, params, streaming=leg.streamed, **leg.salt_field()
            )
        try:
            seen = 0
            async for _ in result:  # each step is the same object, with longer lists
                [output] = result.outputs
                token_ids = list(output.token_ids[seen:])
                maps = (output.logprobs or [])[seen : seen + len(token_ids)]
                chunk = from_logprob_maps(token_ids, maps, leg.params.logprobs)
                chunk.aborted = output.finish_reason in ("cancelled", "timeout")
                seen += len(token_ids)
                yield chunk
            if getattr(result, "error", None):
                raise EngineError(f"TensorRT-LLM failed the request: {result.error}")
        finally:
            if not result.finished:
                result.abort()

    def _sampling_params(self, leg: d.Leg) -> Any:
        """A fresh object for each request, since the engine writes into it."""
        fields = self.payload(leg)
        bias, allowed = fields.pop("logit_bias", {}), leg.allowed_token_ids
        if bias or allowed:
            torch, size = self.require("torch"), self.checkpoint.model_vocab_size
            dense = fields["embedding_bias"] = torch.full((size,), -math.inf if allowed else 0.0)
            dense[allowed or []] = 0.0
            dense[list(bias)] += torch.tensor(list(bias.values()))
        if grammar := fields.get("guided_decoding"):
            guided = self.require("tensorrt_llm.llmapi").GuidedDecodingParams
            fields["guided_decoding"] = guided(grammar=grammar)
        return self.require("tensorrt_llm").SamplingParams(**fields)


def _spelled(dialect: d.Dialect, leg: d.Leg) -> Fields:
    fields = dialect.spell(leg.params) | _IDS_AS_SAMPLED
    counts_the_prompt = features.COUNTS_THE_PROMPT.items() <= dialect.settings.items()
    if any(map(fields.get, features.OUTPUT_PENALTIES)) and not counts_the_prompt:
        fields["prompt_ignore_length"] = len(leg.prompt_token_ids) - leg.resumed
    return fields


@contextmanager
def _explaining_refusals(leg: d.Leg) -> Iterator[None]:
    """For the limits that the engine tells only by refusing a request."""
    try:
        yield
    except Exception as error:
        if limit := re.search(r"should not exceed max_num_tokens \((\d+)\)", str(error)):
            raise ContextLengthError(
                f"The prompt, with any output that is resumed, has {len(leg.prompt_token_ids):,} "
                f"tokens, and TensorRT-LLM's max_num_tokens is {int(limit[1]):,}. Start it with "
                "enable_chunked_prefill, or with a higher max_num_tokens."
            ) from error
        if "logprobs is not supported" in str(error):
            raise RefusedError(
                "The trtllm backend refuses logprobs: this release's /v1/completions has none. "
                "Leave them out, or use TensorRT-LLM 1.3 or later."
            ) from error
        raise


def _raw_constraint(name: str, value: Any) -> Fields:
    name, value = choice_as_regex(name, value)
    kind = {"regex": "regex", "grammar": "ebnf"}.get(name)
    return {"response_format": {"type": kind or "json", kind or "schema": value}}


RAW_API = RawApi(constraint=_raw_constraint)
UNAIDED = {
    "top_k null": "Off, or greedy if temperature and top_p are null too; refused over HTTP",
    "top_k -1": "Raises ValueError",
    "top_k 0": "Off",
    "greedy": "Greedy at temperature 0, top_k 1, top_p 0 or min_p 1",
    "filters": "Top-k and top-p may be combined. 1.2.1 and 1.3.0rc14 ignore min_p",
    "logprobs": "Raw after bias and penalties, or processed in Python; 0 gives none over HTTP",
    "stop": "One tokenization stops the engine. Any other cuts the text, and the ids run on",
    "stop_token_ids": "Stripped from the ids, and dropped under ignore_eos",
    "min_tokens": "Bans only end_id, not other stop ids",
    "omitted": "Python: greedy and 32 tokens. HTTP: temperature 1 and the rest of the context",
}
ADAPTER = Adapter(DIALECT, Server, InProcess, RAW_API, UNAIDED)

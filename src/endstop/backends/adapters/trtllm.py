"""TensorRT-LLM: `LLM.generate_async` in process, and `trtllm-serve` by /v1/completions.

Its stop strings match one tokenization only, so none is ever sent.
"""

from collections.abc import AsyncGenerator
from typing import Any

from endstop.backends.outside import dialect as d
from endstop.backends.outside.adapter import Adapter, Fields, RawApi, choice_as_regex
from endstop.backends.outside.connection import from_logprob_maps, with_extra
from endstop.backends.outside.in_process import InProcessConnection
from endstop.backends.outside.server_connection import Reading, ServerConnection
from endstop.backends.protocol import Opening
from endstop.contract.errors import EngineError
from endstop.contract.sample import Chunk
from endstop.contract.support import Support
from endstop.grammar.ebnf import with_endings

DIALECT = d.Dialect(
    settings={
        **d.ON_THE_CLIENT,
        **d.same_names("max_tokens", "temperature", "top_k", "top_p"),
        **d.same_names("min_p", "repetition_penalty", "logit_bias"),
        **d.same_names("stop_token_ids", "ignore_eos", "logprobs"),
        # TensorRT-LLM's min_tokens bans only end_id, not other stop ids.
        "min_tokens": d.emulated("a first leg bans the stop set by bias"),
        **{
            name: d.approximate(name, "it may count the prompt as well as the output")
            for name in ("presence_penalty", "frequency_penalty")
        },
        "seed": d.approximate("seed", "some versions use only the first seed in a batch"),
        "logprobs_mode": d.native("logprobs_mode"),
        "prompt_logprobs": d.refused("Endstop does not read them from it"),
        "cache_salt": d.Entry(Support.NATIVE),
        **d.constraints(d.emulated("with a rule added for each stop id", "guided_decoding")),
    },
    top_k_off=0,
    ignore_eos_drops_stops=True,
    penalties_forget_the_prompt=False,
    grammar_text=with_endings,
    allows_by="grammar",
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
# Without the first, it strips a stop id from the ids and leaves its logprob.
_IDS_AS_SAMPLED = {"include_stop_str_in_output": True, "detokenize": False}


class Server(ServerConnection):
    """`trtllm-serve`, by /v1/completions."""

    name = "trtllm"
    dialect = SERVER_DIALECT
    route = "/v1/completions"

    async def start(self) -> None:
        await self.find_model()

    async def tokenize(self, text: str) -> list[int] | None:
        return list((await self.http.json("/_internal/tokenize", {"prompt": text}))["tokens"])

    def payload(self, leg: d.Leg) -> dict[str, Any]:
        fields = self.dialect.spell(leg.params) | _IDS_AS_SAMPLED
        fields |= {"model": self.model_name, "prompt": leg.prompt_token_ids, "stream": leg.streamed}
        if "logprobs" in fields:
            fields["logprobs"] = 1  # it reads 0 as none
        if grammar := fields.get("response_format"):
            fields["response_format"] = {"type": "ebnf", "ebnf": grammar}
        return with_extra(fields, leg, self.dialect)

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

    def __init__(self, opening: Opening) -> None:
        super().__init__(opening)
        self._checkpoint = opening.checkpoint

    def start_engine(self, opening: Opening, arguments: dict[str, Any]) -> Any:
        checkpoint = opening.checkpoint
        length = checkpoint.usable_context(opening.max_model_len)
        ours: Fields = {"model": checkpoint.model, "guided_decoding_backend": "xgrammar"}
        ours |= dict.fromkeys(("max_seq_len", "max_input_len"), length)
        return self.require("tensorrt_llm").LLM(**ours | arguments)

    async def start(self) -> None:
        self.tokenizer = self.engine.tokenizer
        self.context_length = getattr(getattr(self.engine, "args", None), "max_seq_len", None)
        if "logprobs_mode" not in self.require("tensorrt_llm").SamplingParams.__dataclass_fields__:
            self.dialect = DIALECT.changed(_NO_MODE, logprob_stages=SERVER_DIALECT.logprob_stages)

    def payload(self, leg: d.Leg) -> dict[str, Any]:
        fields = self.dialect.spell(leg.params) | _IDS_AS_SAMPLED
        # It may have no tokenizer. Its grammars can end on the tokenizer's EOS only as end_id.
        fields["end_id"] = self._checkpoint.tokenizer.eos_token_id
        return with_extra(fields, leg, self.dialect)

    async def run_here(self, leg: d.Leg) -> AsyncGenerator[Chunk, None]:
        prompt, params = list(leg.prompt_token_ids), self._sampling_params(leg)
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
        if bias := fields.pop("logit_bias", None):
            torch = self.require("torch")
            fields["embedding_bias"] = torch.zeros(self._checkpoint.model_vocab_size)
            fields["embedding_bias"][list(bias)] = torch.tensor(list(bias.values()))
        if grammar := fields.get("guided_decoding"):
            guided = self.require("tensorrt_llm.llmapi").GuidedDecodingParams
            fields["guided_decoding"] = guided(grammar=grammar)
        return self.require("tensorrt_llm").SamplingParams(**fields)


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
    "filters": "Top-k and top-p may be combined",
    "logprobs": "Raw after bias and penalties, or processed in Python; 0 gives none over HTTP",
    "stop": "One tokenization stops the engine. Any other cuts the text, and the ids run on",
    "stop_token_ids": "Stripped from the ids, and dropped under ignore_eos",
    "min_tokens": "Bans only end_id, not other stop ids",
    "omitted": "Python: greedy and 32 tokens. HTTP: temperature 1 and the rest of the context",
}
ADAPTER = Adapter(DIALECT, Server, InProcess, RAW_API, UNAIDED)

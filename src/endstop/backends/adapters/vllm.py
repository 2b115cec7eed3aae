"""vLLM: `AsyncLLM` in process, and `vllm serve` by its token route or by /v1/completions."""

import asyncio
import re
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from dataclasses import asdict
from typing import Any

from endstop.backends.outside import dialect as d
from endstop.backends.outside.adapter import Adapter, RawApi
from endstop.backends.outside.connection import from_logprob_maps, likeliest, with_extra
from endstop.backends.outside.in_process import InProcessConnection
from endstop.backends.outside.server_connection import Reading, ServerConnection, token_id_in
from endstop.backends.outside.versions import parse_version
from endstop.backends.protocol import Opening
from endstop.contract.errors import (
    EngineError,
    EnginePausedError,
    EngineUnavailableError,
    RefusedError,
    SettingError,
)
from endstop.contract.limits import MAX_LOGPROBS
from endstop.contract.sample import Chunk
from endstop.contract.support import Support, Verdict
from endstop.grammar.ebnf import names_tokens, text_with_endings

MIN_P_WITH_TOP_P = d.Quirk(
    "min_p",
    Support.APPROXIMATE,
    lambda params: params.min_p and params.top_p < 1,
    "it applies min_p before top_p, not after",
    "use one of them",
)
DIALECT = d.Dialect(
    settings={
        **d.ON_THE_CLIENT,
        **d.same_names("max_tokens", "min_tokens", "top_k", "top_p", "min_p", "repetition_penalty"),
        **d.same_names("logit_bias", "bad_words", "seed", "stop_token_ids", "ignore_eos"),
        "temperature": d.native("temperature", 0, 2),
        "presence_penalty": d.native("presence_penalty", -2, 2),
        "frequency_penalty": d.native("frequency_penalty", -2, 2),
        "stop": d.emulated("sent if there are up to 4, and matched again on the ids", "stop"),
        **d.same_names("logprobs", "prompt_logprobs"),
        "cache_salt": d.Entry(Support.NATIVE),
        **d.constraints(d.native("structured_outputs")),
    },
    quirks=(
        d.Quirk(
            "temperature",
            Support.APPROXIMATE,
            lambda params: 0 < params.temperature < 0.01,
            "it raises a temperature under 0.01 to 0.01",
            "use 0, or at least 0.01",
        ),
        MIN_P_WITH_TOP_P,
    ),
    top_k_off=-1,
    # Each replica starts its noise from seed 0, as does each data-parallel rank of 0.25, and a
    # group may be spread over them.
    needs_seed=True,
    max_stop_strings=4,
    # Its limit is 128, counted again after it adds the checkpoint's EOS ids. Passing it only then
    # ends the engine's input thread, and every later request hangs.
    max_stop_ids=112,
    max_bias_ids=1024,
    bans_stop_set=True,
    bans_stop_set_under_grammar=True,
    # It compiles EBNF against a vocabulary without special tokens, so none can be named.
    grammar_text=lambda ebnf, _: None if names_tokens(ebnf) else ebnf,
    allows_by="list",
    logprob_stages={mode: d.MODE_STAGES[mode] for mode in ("raw", "processed")},
)
_NEED_A_TOKENIZER = {name: d.ON_THE_CLIENT[name] for name in ("stop", "bad_words")}
_NEED_A_TOKENIZER["grammar"] = d.CHECKED_ON_THE_CLIENT
# `endstop serve` has the same route, and keeps the contract itself.
_ENDSTOP_SERVER = DIALECT.changed(
    {
        **d.same_names("logprobs_mode", "temperature"),
        "beam_width": d.refused("endstop serve gives a search only whole", "use the local backend"),
    },
    quirks=(),
    needs_seed=False,
    grammar_text=lambda ebnf, _: ebnf,
    budgets_grammars=True,
    allows_by="grammar",
    logprob_stages=d.MODE_STAGES,
    picks_logprobs_mode=True,
)
# What turns off the values of its config that `Dialect.spell` would leave out.
_CONFIG_OFF = {"n": 1, "beam_width": 1, "logit_bias": {}, "bad_words": [], "structured_outputs": {}}
# The client upholds these itself. An earlier release's server would refuse their names.
_LATER_CONFIG_OFF = {
    "thinking_budget": -1,
    "repetition_detection": {},
    "constraint_scope": "output",
    "stop_scope": "output",
}
TOKEN_ROUTE, COMPLETIONS_ROUTE = "/inference/v1/generate", "/v1/completions"
# The oldest releases whose token route is known to stream, and to give all the top logprobs.
_STREAMS_FROM, _WHOLE_TOP_LOGPROBS_FROM = (0, 25), (0, 35)
_GRAMMARS_KNOW_STOP_IDS_FROM = (0, 32)
_PROCESS_START = re.compile(r"^process_start_time_seconds\S* (\S+)$", re.MULTILINE)


def _sampling_params(dialect: d.Dialect, leg: d.Leg) -> dict[str, Any]:
    fields = dialect.spell(leg.params)
    if "structured_outputs" in fields:
        fields["structured_outputs"] = {"grammar": fields["structured_outputs"]}
    if dialect is _ENDSTOP_SERVER:
        fields = _CONFIG_OFF | fields
        fields["extra_args"] = {"endstop": {"logprobs_mode": fields.pop("logprobs_mode")}}
    if leg.allowed_token_ids:
        fields["allowed_token_ids"] = leg.allowed_token_ids
    # Its stop strings are searched in its text, so that text must hold all that ours does.
    return fields | {"skip_special_tokens": False, "spaces_between_special_tokens": False}


def _with_max_logprobs(dialect: d.Dialect, most: int) -> d.Dialect:
    names = ("logprobs", "prompt_logprobs") if most >= 0 else ()
    return dialect.changed({name: d.native(name, 0, most) for name in names})


def _dialect_for(version: tuple[int, ...]) -> d.Dialect:
    """Before 0.32, a grammar ends only on the tokenizer's EOS. An unknown version may be one."""
    if version >= _GRAMMARS_KNOW_STOP_IDS_FROM:
        return DIALECT
    return DIALECT.changed(grammar_text=text_with_endings)


class Server(ServerConnection):
    """`vllm serve`, by its token route if it has one, or else by /v1/completions."""

    name = "vllm"
    dialect = DIALECT
    route, other_routes = TOKEN_ROUTE, (COMPLETIONS_ROUTE,)
    loads_weights = True

    _cuts_top_logprobs = False  # its token route lists the sampled token in place of the last
    _most_logprobs: int | None = None  # once it has refused more
    _config_off: Mapping[str, Any] = {}

    async def start(self) -> None:
        card = await self.find_model()
        self.context_length, self.first_folder = card.get("max_model_len"), card.get("root")
        if card.get("owned_by") == "endstop":
            self.dialect, self.route, self._cuts_top_logprobs = _ENDSTOP_SERVER, TOKEN_ROUTE, False
            known = card.get("settings") or ()
            self._config_off = {k: v for k, v in _LATER_CONFIG_OFF.items() if k in known}
            return
        version = parse_version((await self.info("/version")).get("version"))
        self.is_routed = await self.router_workers() is not None
        dialect, route = _dialect_for(version), TOKEN_ROUTE
        # This stop string is refused just where there is no tokenizer.
        trial = {"token_ids": [0], "sampling_params": {"max_tokens": 1, "stop": ["."]}}
        try:
            if await self.http.optional(TOKEN_ROUTE, trial | {"model": self.model_name}) is None:
                route = COMPLETIONS_ROUTE
        except EnginePausedError:
            pass  # the request was valid
        except EngineError as error:
            if error.status != 400:
                raise
            dialect = dialect.changed(_NEED_A_TOKENIZER, max_stop_strings=0)
        if () < version < _STREAMS_FROM:
            route = COMPLETIONS_ROUTE
        if route == COMPLETIONS_ROUTE and version < _GRAMMARS_KNOW_STOP_IDS_FROM:
            dialect = dialect.changed({"bad_words": d.ON_THE_CLIENT["bad_words"]})  # not a field
        self.dialect, self.route, self._most_logprobs = dialect, route, None
        self._cuts_top_logprobs = version < _WHOLE_TOP_LOGPROBS_FROM

    async def tokenize(self, text: str) -> list[int] | None:
        if not self.dialect.has("stop"):
            return None
        body = {"model": self.model_name, "prompt": text, "add_special_tokens": False}
        with self.expecting_its_replies():
            return list((await self.http.json("/tokenize", body))["tokens"])

    async def boot_id(self) -> str | None:
        with suppress(EngineError):
            pages = await self.ask_engines(lambda http: http.text("/metrics"))
            starts = [found[1] for page in pages if (found := _PROCESS_START.search(page or ""))]
            if starts and len(starts) == len(pages):
                return " ".join(sorted(starts))
        return None

    async def weight_version(self) -> str | None:
        version = (await self.info("/weight_info")).get("weight_version")
        return None if version is None else str(version)

    async def pause(self) -> None:
        if self.dialect is _ENDSTOP_SERVER:
            raise RefusedError("endstop serve has no route for weights. Start it on the new ones.")
        await self.prepare_update(router_forwards=True)
        if await self.http.optional("/is_paused") is None:
            raise EngineError("To update its weights, start vLLM with VLLM_SERVER_DEV_MODE=1.")
        await self.http.json("/pause?mode=keep", {})

    async def load_weights(self, folder: str, version: str) -> None:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        await self.http.json("/collective_rpc", reload)
        await self.http.json("/reset_prefix_cache?reset_running_requests=true", {})
        await self.http.optional("/update_weight_version", {"new_version": version})

    async def resume(self) -> None:
        await self.http.json("/resume", {})

    async def set_weight_version(self, version: str) -> bool:
        return await self.tell_engines("/update_weight_version", {"new_version": version})

    async def clear_prefix_cache(self) -> bool:
        return await self.tell_engines("/reset_prefix_cache", {})

    def payload(self, leg: d.Leg) -> dict[str, Any]:
        return self._payload(self.route, leg)

    def _payload(self, route: str, leg: d.Leg) -> dict[str, Any]:
        fields = _sampling_params(self.dialect, leg)
        fields |= self._config_off if self.dialect is _ENDSTOP_SERVER else {}
        request = {"model": self.model_name, "stream": leg.streamed, **leg.salt_field()}
        if route == TOKEN_ROUTE:
            if self._cuts_top_logprobs and leg.params.logprobs:
                fields["logprobs"] += 1
            fields = with_extra(fields, leg, self.dialect)
            return request | {"token_ids": leg.prompt_token_ids, "sampling_params": fields}
        by_id = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        fields |= request | by_id | {"prompt": leg.prompt_token_ids, "return_weight_versions": True}
        return with_extra(fields, leg, self.dialect)

    def run(self, leg: d.Leg) -> AsyncGenerator[Chunk, None]:
        asks_for_one_more = self.route == TOKEN_ROUTE and self._cuts_top_logprobs
        if asks_for_one_more and leg.params.logprobs:
            return self._run_for_top_logprobs(leg, leg.params.logprobs)
        return super().run(leg)

    async def _run_for_top_logprobs(self, leg: d.Leg, count: int) -> AsyncGenerator[Chunk, None]:
        """Where one more is past its --max-logprobs, the other route gives them whole."""
        routes = [] if count == self._most_logprobs else [TOKEN_ROUTE]
        routes += [] if leg.params.bad_words else [COMPLETIONS_ROUTE]  # which lacks that field
        for route in routes:
            try:
                async with aclosing(self.send(route, self._payload(route, leg), leg)) as chunks:
                    async for chunk in chunks:
                        yield chunk
                return
            except EngineError as error:
                if route == TOKEN_ROUTE and error.status == 400 and "logprobs" in str(error):
                    self._most_logprobs = count
                elif route == TOKEN_ROUTE or error.status != 404:
                    raise
        raise RefusedError(
            f"The vllm backend refuses logprobs: this server cannot give the top {count} exactly. "
            "Ask for fewer, or raise its --max-logprobs."
        )

    def read_done(self, reading: Reading) -> None:
        reading.finish("abort")  # 0.25 drops each event without a token, as an abort's is

    def read(self, event: Any, reading: Reading) -> None:
        chunk, top_count = reading.chunk, reading.top_count
        for choice in event["choices"]:
            chunk.token_ids += choice["token_ids"] or ()
            logprobs = choice.get("logprobs")
            if logprobs and "content" not in logprobs:
                reading.add_openai_logprobs(logprobs)
            elif logprobs:
                for each in logprobs["content"] or ():
                    reading.logprobs.append(each["logprob"])
                    if top_count:
                        pairs = [(_token_id(top), top["logprob"]) for top in each["top_logprobs"]]
                        reading.top_logprobs.append(likeliest(pairs, top_count))
            if choice.get("approximate"):
                chunk.verdicts = _endstop_verdicts(choice)
            if choice.get("finish_reason"):
                reading.finish(choice["finish_reason"])
                extras = ("weight_versions", "routed_experts")
                chunk.extra = {name: choice[name] for name in extras if choice.get(name)}
            if (count := reading.leg.params.prompt_logprobs) is not None:
                rows = (event.get("prompt_logprobs") or choice["prompt_logprobs"])[1:]
                values = [{int(t): each["logprob"] for t, each in row.items()} for row in rows]
                _add_prompt_logprobs(chunk, reading.leg, values, count)


def _endstop_verdicts(choice: dict[str, Any]) -> list[Verdict]:
    """What `endstop serve` says of its own backend."""
    texts = "the Endstop server's own backend is inexact here", "follow the warning in its log"
    actual = {"logprobs_mode": choice.get("logprobs_mode")}
    return [Verdict(s, Support.APPROXIMATE, *texts, actual.get(s)) for s in choice["approximate"]]


def _token_id(entry: dict[str, Any]) -> int:
    return int(entry["token_id"]) if "token_id" in entry else token_id_in(entry["token"])


def _add_prompt_logprobs(
    chunk: Chunk, leg: d.Leg, rows: list[dict[int, float]], count: int
) -> None:
    chunk.prompt_logprobs = [row[t] for t, row in zip(leg.prompt_token_ids[1:], rows, strict=True)]
    chunk.prompt_top_logprobs = [likeliest(row.items(), count) for row in rows]


class InProcess(InProcessConnection):
    """vLLM's `AsyncLLM`, in this process."""

    name = "vllm"
    dialect = DIALECT
    loads_weights = True

    def start_engine(self, opening: Opening, arguments: dict[str, Any]) -> Any:
        mode = "raw" if opening.params.logprobs_mode == "raw" else "processed"
        ours = {"model": opening.checkpoint.model, "max_model_len": opening.max_model_len}
        ours |= {"logprobs_mode": f"{mode}_logprobs", "max_logprobs": MAX_LOGPROBS}
        engine_arguments = self.require("vllm").AsyncEngineArgs(**ours | arguments)
        return self.require("vllm.v1.engine.async_llm").AsyncLLM.from_engine_args(engine_arguments)

    async def start(self) -> None:
        if not hasattr(self.engine, "output_handler"):
            raise SettingError("engine should be a vLLM AsyncLLM; its blocking LLM cannot stream.")
        config = self.engine.model_config
        self.context_length, self.first_folder = config.max_model_len, config.model
        if config.logprobs_mode.endswith("_logprobs"):
            self.logprobs_mode = config.logprobs_mode.removesuffix("_logprobs")
        dialect = _dialect_for(parse_version(self.require("vllm").__version__))
        self.dialect = _with_max_logprobs(dialect, config.max_logprobs)
        if config.skip_tokenizer_init:
            self.dialect = self.dialect.changed(_NEED_A_TOKENIZER, max_stop_strings=0)
        else:
            self.tokenizer = getattr(self.engine, "tokenizer", None)

    async def pause(self) -> None:
        await self.on_engine_loop(self.engine.pause_generation(mode="keep"))

    async def load_weights(self, folder: str, version: str) -> None:
        async def load(engine: Any) -> None:
            await engine.collective_rpc("reload_weights", kwargs={"weights_path": folder})
            await engine.reset_prefix_cache(reset_running_requests=True)
            if hasattr(engine, "update_weight_version"):
                await engine.update_weight_version(version)

        await self.on_engine_loop(load(self.engine))

    async def resume(self) -> None:
        await self.on_engine_loop(self.engine.resume_generation())

    async def check_health(self) -> None:
        if self.engine.errored:
            raise EngineUnavailableError("vLLM's engine has died. Check its log.")

    def owner_loop(self) -> asyncio.AbstractEventLoop | None:
        handler = self.engine.output_handler
        return handler and handler.get_loop()  # type: ignore[no-any-return]

    def payload(self, leg: d.Leg) -> dict[str, Any]:
        fields = _sampling_params(self.dialect, leg) | {"detokenize": bool(leg.params.stop)}
        return with_extra(fields, leg, self.dialect)

    async def run_here(self, leg: d.Leg) -> AsyncGenerator[Chunk, None]:
        api, fields = self.require("vllm.sampling_params"), self.payload(leg)
        if grammar := fields.get("structured_outputs"):
            fields["structured_outputs"] = api.StructuredOutputsParams(**grammar)
        kind = api.RequestOutputKind.DELTA if leg.streamed else api.RequestOutputKind.FINAL_ONLY
        params = api.SamplingParams(**fields, output_kind=kind)
        prompt = {"prompt_token_ids": list(leg.prompt_token_ids), **leg.salt_field()}
        # Closing its generator aborts the request.
        async with aclosing(self._generate(prompt, params)) as results:
            async for result in results:
                [output] = result.outputs
                if output.finish_reason == "error":
                    raise EngineError(
                        "vLLM ended the request with the finish reason 'error'. Check its log."
                    )
                token_ids = list(output.token_ids)
                chunk = from_logprob_maps(token_ids, output.logprobs or (), leg.params.logprobs)
                chunk.aborted = output.finish_reason == "abort"
                if spans := getattr(output, "weight_versions", None):
                    chunk.extra["weight_versions"] = list(map(asdict, spans))
                if (count := leg.params.prompt_logprobs) is not None:
                    rows = list(result.prompt_logprobs)[1:]
                    values = [{t: each.logprob for t, each in row.items()} for row in rows]
                    _add_prompt_logprobs(chunk, leg, values, count)
                yield chunk

    async def _generate(self, prompt: dict[str, Any], params: Any) -> AsyncGenerator[Any, None]:
        retryable = getattr(self.require("vllm.exceptions"), "RetryableRequestError", ())
        try:
            async with aclosing(self.engine.generate(prompt, params, uuid.uuid4().hex)) as results:
                async for result in results:
                    yield result
        except retryable as error:
            kind = EnginePausedError if await self.engine.is_paused() else EngineUnavailableError
            raise kind(f"vllm: {error}") from error


RAW_API = RawApi(
    owners=("vllm", "endstop"),
    renamed={"thinking_budget": "thinking_token_budget"},
    later_settings=("thinking_budget", "repetition_detection"),
    added=lambda _: {"return_token_ids": True},
    constraint=lambda name, value: {"structured_outputs": {name.removesuffix("_schema"): value}},
)
UNAIDED = {
    "top_k null": "The checkpoint's value on OpenAI routes; an error elsewhere",
    "top_k -1": "Off",
    "top_k 0": "Off",
    "greedy": "Greedy at temperature 0, where it refuses n above 1",
    "filters": "Applies temperature, min-p, top-k, then top-p on what is left",
    "logprobs": "Raw, or processed for the whole engine; at most 20",
    "stop": "Up to 4. Misses a special token's text. Equal ends go by list order",
    "stop_token_ids": "Up to 128, and kept under ignore_eos",
    "min_tokens": "Bans EOS even under ignore_eos",
    "omitted": "OpenAI routes take generation_config.json's values; 16 tokens on completions",
}
ADAPTER = Adapter(DIALECT, Server, InProcess, RAW_API, UNAIDED)

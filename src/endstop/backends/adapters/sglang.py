"""SGLang: `Engine` in process, and /generate. Both take and give the same dicts."""

import asyncio
import json
import re
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from endstop.backends.outside import dialect as d
from endstop.backends.outside.adapter import Adapter, Fields, RawApi, choice_as_regex
from endstop.backends.outside.connection import likeliest, with_extra
from endstop.backends.outside.in_process import InProcessConnection
from endstop.backends.outside.server_connection import Reading, ServerConnection
from endstop.backends.protocol import Opening
from endstop.contract.errors import EngineError, EngineUnavailableError
from endstop.contract.sample import Chunk
from endstop.contract.support import Support
from endstop.grammar.ebnf import with_endings

TOP_K_WITH_TOP_P = d.Quirk(
    "top_p",
    Support.APPROXIMATE,
    lambda params: params.top_k and params.top_p < 1,
    "SGLang measures top_p before top_k's cut, so more tokens survive",
    "use one of them",
)
_OUTPUT_ONLY = "it counts the output but not the prompt", "use presence_penalty"
REPETITION_PENALTY = d.Entry(Support.APPROXIMATE, "repetition_penalty", *_OUTPUT_ONLY, 0, 2)
DIALECT = d.Dialect(
    settings={
        **d.ON_THE_CLIENT,
        **d.same_names("temperature", "top_k", "top_p", "min_p"),
        **d.same_names("logit_bias", "stop_token_ids", "ignore_eos"),
        "max_tokens": d.native("max_new_tokens"),
        "min_tokens": d.native("min_new_tokens"),
        "repetition_penalty": REPETITION_PENALTY,
        "presence_penalty": d.native("presence_penalty", -2, 2),
        "frequency_penalty": d.native("frequency_penalty", -2, 2),
        "seed": d.native("sampling_seed"),
        "stop": d.emulated("sent if there are up to 32, and matched again on the ids", "stop"),
        "logprobs": d.Entry(Support.NATIVE),
        "prompt_logprobs": d.Entry(Support.NATIVE),
        "cache_salt": d.Entry(Support.NATIVE),
        **d.constraints(d.emulated("with a rule added for each stop id", "ebnf")),
    },
    quirks=(TOP_K_WITH_TOP_P,),
    top_k_off=-1,
    max_stop_strings=32,
    ignore_eos_drops_stops=True,
    bans_stop_set=True,  # beside a grammar that ends early, it would leave no token to sample
    grammar_text=with_endings,
    allows_by="bias",
    logprob_stages={"tempered": d.MODE_STAGES["tempered"], "raw": d.RAW_AFTER_EDITS},
)
_INCREMENTAL_FLAGS = ("incremental_streaming_output", "stream_output")  # new name, old name
_PAUSE = {"mode": "retract"}  # it cannot flush its cache while a request holds a part of it
_NO_SALT = d.approximate(None, "its version is unknown, or has none", "use 0.5.18 or later")
_DETERMINISTIC = "start it with --enable-deterministic-inference"
_IGNORED_SEED = d.approximate(None, "this version ignores seeds", _DETERMINISTIC)


def _dialect_for(info: dict[str, Any]) -> d.Dialect:
    """From the server's arguments and version."""
    dialect = DIALECT
    # 0.x accepts a seed even where it ignores it, so only the version shows this.
    if str(info.get("version")).startswith("0.") and not info.get("enable_deterministic_inference"):
        dialect = dialect.changed({"seed": _IGNORED_SEED})
    if tuple(map(int, re.findall(r"\d+", str(info.get("version"))))) < (0, 5, 18):
        dialect = dialect.changed({"cache_salt": _NO_SALT})
    if info.get("skip_tokenizer_init"):
        client_only = {"stop": d.ON_THE_CLIENT["stop"], "grammar": d.CHECKED_ON_THE_CLIENT}
        dialect = dialect.changed(client_only, max_stop_strings=0, bans_stop_set=False)
    return dialect


def _context_length(info: dict[str, Any]) -> int | None:
    """It keeps a few tokens of its context in reserve, and reports only the longest prompt."""
    longest_prompt: int | None = info.get("max_req_input_len")
    return longest_prompt


def _request(dialect: d.Dialect, leg: d.Leg) -> dict[str, Any]:
    params, fields = leg.params, dialect.spell(leg.params)
    if params.logit_bias:
        fields["logit_bias"] = {str(token): bias for token, bias in params.logit_bias.items()}
    scores_prompt = params.prompt_logprobs is not None
    return {
        "rid": uuid.uuid4().hex,
        "input_ids": list(leg.prompt_token_ids),
        **({} if dialect.settings["cache_salt"] is _NO_SALT else leg.salt_field()),
        "sampling_params": with_extra(fields, leg, dialect),
        "stream": leg.streamed,
        "return_logprob": scores_prompt or params.logprobs is not None,
        "logprob_start_len": 0 if scores_prompt else -1,
        "top_logprobs_num": params.logprobs or params.prompt_logprobs or 0,
    }


def _update(folder: str, version: str) -> dict[str, Any]:
    return {"model_path": folder, "weight_version": version, "flush_cache": True}


def _read(event: dict[str, Any], reading: Reading, incremental: bool) -> None:
    meta, token_ids, chunk = event["meta_info"], event.get("output_ids") or [], reading.chunk
    start, top_count = 0 if incremental else reading.seen, reading.top_count
    if len(token_ids) < start:
        raise EngineError(
            "SGLang's stream is incremental, though its /server_info does not say so. "
            "Give the url of the server itself, not a router's."
        )
    # Under load an event's ids run ahead of its metadata, so no count in there can be relied on.
    end = len(token_ids)
    if top_count is not None:
        end = min(end, len(meta.get("output_token_logprobs") or ()))
        reading.logprobs += [each[0] for each in meta["output_token_logprobs"][start:end]]
    if top_count:
        reading.top_logprobs += _tops(meta["output_top_logprobs"][start:end], top_count)
    chunk.token_ids += token_ids[start:end]
    reading.seen += end - start
    if (count := reading.leg.params.prompt_logprobs) is not None:
        chunk.prompt_logprobs = [each[0] for each in meta["input_token_logprobs"][1:]]
        chunk.prompt_top_logprobs = _tops(meta["input_top_logprobs"][1:], count) if count else None
    if finish := meta.get("finish_reason"):
        if finish["type"] == "abort" and (status := finish.get("status_code")):
            kind = EngineUnavailableError if status >= 500 else EngineError
            error = kind(f"SGLang aborted the request: {finish.get('message')}")
            error.status = status
            raise error
        reading.finish(finish["type"])
        extras = ("weight_versions", "routed_experts")
        chunk.extra = {name: meta[name] for name in extras if meta.get(name)}


def _tops(rows: list[Any], count: int) -> list[dict[int, float]]:
    return [likeliest([(each[1], each[0]) for each in row], count) for row in rows]


class Server(ServerConnection):
    """SGLang's server, by /generate."""

    name = "sglang"
    dialect = DIALECT
    route = "/generate"
    loads_weights = True

    async def start(self) -> None:
        info = await self.http.optional("/server_info")
        info = info or await self.http.optional("/get_server_info") or {}
        self.dialect, self.context_length = _dialect_for(info), _context_length(info)
        self._incremental = any(map(info.get, _INCREMENTAL_FLAGS))

    async def tokenize(self, text: str) -> list[int] | None:
        return await self.tokenize_by_route(text) if self.dialect.has("stop") else None

    def payload(self, leg: d.Leg) -> dict[str, Any]:
        return _request(self.dialect, leg)

    def read(self, event: Any, reading: Reading) -> None:
        _read(event, reading, self._incremental)

    async def weight_version(self) -> str | None:
        return (await self.http.optional("/model_info") or {}).get("weight_version")

    async def load_weights(self, folder: str, version: str) -> None:
        """From 1.0, the server needs --admin-api-key, and that as our api_key."""
        await self.http.json("/pause_generation", _PAUSE)
        try:
            await self.http.json("/update_weights_from_disk", _update(folder, version))
        finally:
            await self.http.json("/continue_generation", {})

    def abandon(self, payload: dict[str, Any]) -> None:
        # It notices a dropped connection only after some seconds.
        self.http.post_later("/abort_request", {"rid": payload["rid"]})


class InProcess(InProcessConnection):
    """SGLang's `Engine`, in this process."""

    name = "sglang"
    dialect = DIALECT
    loads_weights = True

    def start_engine(self, opening: Opening, arguments: dict[str, Any]) -> Any:
        ours = {"model_path": opening.checkpoint.model, "context_length": opening.max_model_len}
        return self.require("sglang").Engine(**ours | arguments)

    async def start(self) -> None:
        manager, arguments = self.engine.tokenizer_manager, self.engine.server_args
        flags = ("enable_deterministic_inference", "skip_tokenizer_init", *_INCREMENTAL_FLAGS)
        info = {name: getattr(arguments, name, False) for name in flags}
        info["version"] = self.require("sglang").__version__
        info["max_req_input_len"] = manager.max_req_input_len
        self.dialect, self.context_length = _dialect_for(info), _context_length(info)
        self._incremental = any(map(info.get, _INCREMENTAL_FLAGS))
        self.tokenizer = manager.tokenizer

    async def load_weights(self, folder: str, version: str) -> None:
        inputs = self.require("sglang.srt.managers.io_struct")
        update = inputs.UpdateWeightFromDiskReqInput(**_update(folder, version))

        async def load(manager: Any) -> None:
            await manager.pause_generation(inputs.PauseGenerationReqInput(**_PAUSE))
            try:
                succeeded, message, *_ = await manager.update_weights_from_disk(update)
            finally:
                await manager.continue_generation(inputs.ContinueGenerationReqInput())
            if not succeeded:
                raise EngineError(f"SGLang did not load the weights: {message}")

        await self.on_engine_loop(load(self.engine.tokenizer_manager))

    def owner_loop(self) -> asyncio.AbstractEventLoop | None:
        # Its first request ties it to a loop. A user's engine must stay on its own.
        tied: asyncio.AbstractEventLoop | None = self.engine.tokenizer_manager.event_loop
        return tied or (None if self.owns_engine else self.engine.loop)

    def payload(self, leg: d.Leg) -> dict[str, Any]:
        return _request(self.dialect, leg)

    async def run_here(self, leg: d.Leg) -> AsyncGenerator[Chunk, None]:
        request, reading = self.payload(leg), Reading(leg)
        try:
            reply = await self.engine.async_generate(**request)
            if not leg.streamed:
                _read(reply, reading, self._incremental)
                yield reading.chunk
                return
            async with aclosing(reply) as events:
                try:
                    async for event in events:
                        _read(event, reading, self._incremental)
                        yield reading.take()
                finally:
                    self._abort(request, reading)  # while it still knows the request
        finally:
            self._abort(request, reading)

    def _abort(self, request: dict[str, Any], reading: Reading) -> None:
        if not reading.finished:
            reading.finished = True
            self.engine.tokenizer_manager.abort_request(request["rid"])


def _raw_constraint(name: str, value: Any) -> Fields:
    name, value = choice_as_regex(name, value)
    return {name: json.dumps(value) if name == "json_schema" else value}


def _hazard(settings: Mapping[str, Any], vocab_size: int) -> str | None:
    bans_everything = "choice" in settings and settings.get("min_tokens")
    return "min_tokens with a choice leaves SGLang no token" if bans_everything else None


RAW_API = RawApi(
    owners=("sglang",),
    renamed={"include_stop_str_in_output": "no_stop_trim", "grammar": "ebnf"},
    added=lambda _: {"return_token_ids": True},
    constraint=_raw_constraint,
    hazard=_hazard,
)
UNAIDED = {
    "top_k null": "Off, but a 400 on /v1/completions",
    "top_k -1": "Off",
    "top_k 0": "Refused, unless temperature is 0",
    "greedy": "Temperature 0 becomes temperature 1 with top_k 1",
    "filters": "Applies temperature, then each filter on the uncut distribution",
    "logprobs": "After temperature, bias and grammar, before the filters",
    "stop": "Up to 32. Within a token, list order wins",
    "stop_token_ids": "Dropped under ignore_eos, and masked by a grammar",
    "min_tokens": "Stop strings still end the request inside it",
    "omitted": "Chat takes generation_config.json's values; 128 tokens, or 16 on completions",
}
ADAPTER = Adapter(DIALECT, Server, InProcess, RAW_API, UNAIDED)

"""`vllm serve`, by its token route or by /v1/completions."""

import base64
import io
import re
import warnings
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import Any

import numpy as np

from endstop.backends.adapters.vllm.dialects import (
    DIALECT,
    ENDSTOP_SERVER,
    GRAMMARS_KNOW_STOP_IDS_FROM,
    NEED_A_TOKENIZER,
    dialect_for,
    with_masks,
)
from endstop.backends.adapters.vllm.wire import (
    LATER_CONFIG_OFF,
    add_prompt_logprobs,
    sampling_params,
)
from endstop.backends.outside import dialect as d
from endstop.backends.outside import plugin_wire
from endstop.backends.outside.connection import likeliest, with_extra
from endstop.backends.outside.plugin_planner import with_plugin
from endstop.backends.outside.replay import add_routed_experts
from endstop.backends.outside.server_connection import Reading, ServerConnection, token_id_in
from endstop.backends.outside.versions import parse_version
from endstop.contract.errors import (
    EngineError,
    EnginePausedError,
    RefusedError,
)
from endstop.contract.lora import Lora
from endstop.contract.sample import Chunk
from endstop.contract.support import Support, Verdict

TOKEN_ROUTE, COMPLETIONS_ROUTE = "/inference/v1/generate", "/v1/completions"
# The oldest releases whose token route is known to stream, and to give all the top logprobs.
_STREAMS_FROM, _WHOLE_TOP_LOGPROBS_FROM = (0, 25), (0, 35)
_PLUGIN_FROM = (0, 35)
_NEEDS_FOR_LORA = (
    "vLLM needs --enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and a folder that it can read."
)
_PROCESS_START = re.compile(r"^process_start_time_seconds\S* (\S+)$", re.MULTILINE)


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
            self.dialect, self.route, self._cuts_top_logprobs = ENDSTOP_SERVER, TOKEN_ROUTE, False
            known = card.get("settings") or ()
            self._config_off = {k: v for k, v in LATER_CONFIG_OFF.items() if k in known}
            return
        version = parse_version((await self.info("/version")).get("version"))
        self.is_routed = await self.router_workers() is not None
        dialect, route = await self._try_token_route(dialect_for(version))
        if route == COMPLETIONS_ROUTE and version >= _PLUGIN_FROM:
            await self._check_for_unreachable_plugin()
        if () < version < _STREAMS_FROM:
            route = COMPLETIONS_ROUTE
        if route == COMPLETIONS_ROUTE and version < GRAMMARS_KNOW_STOP_IDS_FROM:
            dialect = dialect.changed({"bad_words": d.ON_THE_CLIENT["bad_words"]})  # not a field
        if self.is_routed:
            dialect = dialect.changed({"lora": d.NO_LORA_BEHIND_A_ROUTER})
        self.dialect, self.route, self._most_logprobs = dialect, route, None
        self._cuts_top_logprobs = version < _WHOLE_TOP_LOGPROBS_FROM

    async def _try_token_route(self, dialect: d.Dialect) -> tuple[d.Dialect, str]:
        """Without a tokenizer it refuses the stop string, and with the plug-in the hello."""
        hello = {plugin_wire.ORDER_KEY: plugin_wire.HELLO}
        # Under --return-sampling-mask, it answers 500 unless there is a temperature and a top-k.
        trial = {"max_tokens": 1, "temperature": 1.0, "top_k": 1, "extra_args": hello}
        for params in (trial | {"stop": ["."]}, trial):
            request = {"model": self.model_name, "token_ids": [0], "sampling_params": params}
            try:
                reply = await self.http.optional(TOKEN_ROUTE, request)
            except EnginePausedError:
                break  # the request was valid
            except EngineError as error:
                if error.status == 403 and "--enable-scale-out" in str(error):
                    return dialect, COMPLETIONS_ROUTE
                if error.status != 400:
                    raise
                if protocol := re.search(rf"{plugin_wire.GREETING} (\d+)", str(error)):
                    plugin_wire.check_protocol(int(protocol[1]), self.description)
                    return with_plugin(dialect), TOKEN_ROUTE
                dialect = dialect.changed(NEED_A_TOKENIZER, max_stop_strings=0)
                continue
            if reply is None:
                return dialect, COMPLETIONS_ROUTE
            with self.expecting_its_replies():
                if any(choice.get("sampling_mask") for choice in reply["choices"]):
                    dialect = with_masks(dialect, self.checkpoint.model_vocab_size)
            break
        return dialect, TOKEN_ROUTE

    async def _check_for_unreachable_plugin(self) -> None:
        """/v1/completions would not bring the plug-in's records back."""
        hello = {"vllm_xargs": {plugin_wire.ORDER_KEY: plugin_wire.HELLO}}
        try:
            request = {"model": self.model_name, "prompt": [0], "max_tokens": 1}
            await self.http.json(COMPLETIONS_ROUTE, request | hello)
        except EngineError as error:
            if plugin_wire.GREETING in str(error):
                warnings.warn(
                    f"{self.description} has Endstop's plug-in, which is not used without "
                    f"{TOKEN_ROUTE}. Start it with --enable-scale-out, and give its own URL.",
                    stacklevel=2,
                )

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
        if self.dialect is ENDSTOP_SERVER:
            raise RefusedError("Update endstop serve through its own route, POST /update_weights.")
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

    async def load_lora(self, lora: Lora) -> None:
        body = {"lora_name": lora.key, "lora_path": lora.folder}
        try:
            await self.http.text("/v1/load_lora_adapter", body)
        except EngineError as error:
            if error.status not in (404, 405, 500):
                raise
            raise EngineError(f"{error} {_NEEDS_FOR_LORA}") from None

    async def unload_lora(self, lora: Lora) -> None:
        await self.http.text("/v1/unload_lora_adapter", {"lora_name": lora.key})

    async def set_weight_version(self, version: str) -> bool:
        return await self.tell_engines("/update_weight_version", {"new_version": version})

    async def clear_prefix_cache(self) -> bool:
        return await self.tell_engines("/reset_prefix_cache", {})

    def payload(self, leg: d.Leg) -> dict[str, Any]:
        return self._payload(self.route, leg)

    def _payload(self, route: str, leg: d.Leg) -> dict[str, Any]:
        fields = sampling_params(self.dialect, leg)
        fields |= self._config_off if self.dialect is ENDSTOP_SERVER else {}
        model = self.model_name
        if leg.model_input.lora:
            model = leg.model_input.lora.key
            fields.pop("lora", None)  # endstop serve refuses one that disagrees with `model`
        request = {"model": model, "stream": leg.streamed, **leg.salt_field()}
        request |= {"priority": leg.params.priority} if leg.params.priority else {}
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
            if reading.wants_masks:
                reading.masks += choice.get("sampling_mask") or ()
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
                if reading.leg.params.return_routed_experts and "routed_experts" in chunk.extra:
                    npy_file = io.BytesIO(base64.b64decode(chunk.extra.pop("routed_experts")))
                    add_routed_experts(chunk, reading.leg, np.load(npy_file))
            if (count := reading.prompt_top_count) is not None:
                rows = (event.get("prompt_logprobs") or choice["prompt_logprobs"])[1:]
                values = [{int(t): each["logprob"] for t, each in row.items()} for row in rows]
                add_prompt_logprobs(chunk, reading.leg, values, count)


def _endstop_verdicts(choice: dict[str, Any]) -> list[Verdict]:
    """What `endstop serve` says of its own backend."""
    texts = "the Endstop server's own backend is inexact here", "follow the warning in its log"
    actual = {"logprobs_mode": choice.get("logprobs_mode")}
    return [Verdict(s, Support.APPROXIMATE, *texts, actual.get(s)) for s in choice["approximate"]]


def _token_id(entry: dict[str, Any]) -> int:
    return int(entry["token_id"]) if "token_id" in entry else token_id_in(entry["token"])

"""A Dynamo worker that passes requests to a running SGLang server.

Dynamo's own SGLang worker needs an older SGLang and listens on every interface. This one hands on
the same fields, so the real frontend runs over real sampling and real grammars.
Usage: dynamo_worker.py MODEL SGLANG_URL
"""

import asyncio
import json
import sys
import uuid

import aiohttp
from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime

MODEL, SGLANG = sys.argv[1:]
SAMPLING = "temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty"


def sglang_request(request):
    options, stops = request["sampling_options"], request["stop_conditions"]
    guided = options.get("guided_decoding") or {}
    stop_ids = {*(stops.get("stop_token_ids_hidden") or ()), *(stops.get("stop_token_ids") or ())}
    params = {name: options.get(name) for name in SAMPLING.split()} | {
        "sampling_seed": options.get("seed"),
        "max_new_tokens": stops.get("max_tokens"),
        "min_new_tokens": stops.get("min_tokens"),
        "ignore_eos": stops.get("ignore_eos"),
        "stop_token_ids": sorted(stop_ids) or None,
        "ebnf": guided.get("grammar"),
        "regex": guided.get("regex"),
        "json_schema": guided.get("json") and json.dumps(guided["json"]),
    }
    top_count = request["output_options"].get("logprobs")
    return {
        "rid": uuid.uuid4().hex,
        "input_ids": request["token_ids"],
        "sampling_params": {name: value for name, value in params.items() if value is not None},
        "cache_salt": (request.get("routing") or {}).get("cache_salt"),
        "stream": True,
        "return_logprob": top_count is not None,
        "top_logprobs_num": top_count or 0,
    }


def output(event, sent):
    meta = event["meta_info"]
    piece = {"token_ids": event["output_ids"][sent:]}
    if meta.get("output_token_logprobs"):
        piece["log_probs"] = [each[0] for each in meta["output_token_logprobs"][sent:]]
    if meta.get("output_top_logprobs"):
        piece["top_logprobs"] = [
            [
                {"rank": rank, "token_id": token, "logprob": logprob}
                for rank, (logprob, token, _) in enumerate(row, 1)
                if logprob is not None
            ]
            for row in meta["output_top_logprobs"][sent:]
        ]
    if finish := meta["finish_reason"]:
        piece["finish_reason"] = {"abort": "cancelled"}.get(finish["type"], finish["type"])
    return piece


async def main():
    session = aiohttp.ClientSession(read_bufsize=1 << 22)

    async def generate(request, context):
        body, sent = sglang_request(request), 0
        try:
            async with session.post(f"{SGLANG}/generate", json=body) as response:
                if not response.ok:
                    raise ValueError(await response.text())
                async for line in response.content:
                    if context.is_stopped():
                        return
                    if line.startswith(b"data: {"):
                        event = json.loads(line[6:])
                        if "error" in event:
                            raise ValueError(event["error"]["message"])
                        yield output(event, sent)
                        sent = len(event["output_ids"])
        finally:
            await session.post(f"{SGLANG}/abort_request", json={"rid": body["rid"]})

    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    endpoint = runtime.endpoint("dynamo.model.generate")
    routes = ModelType.Chat | ModelType.Completions
    await register_model(
        ModelInput.Tokens, routes, endpoint, MODEL, MODEL, worker_type=WorkerType.Aggregated
    )
    await endpoint.serve_endpoint(generate)


asyncio.run(main())

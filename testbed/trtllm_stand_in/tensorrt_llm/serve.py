"""The stand-in for `trtllm-serve`.

Usage: python -m tensorrt_llm.serve MODEL PORT [NAME=VALUE ...], with the arguments of `LLM`.
"""

import json
import sys

import torch
import yaml
from aiohttp import web
from pydantic import BaseModel, ConfigDict

from tensorrt_llm import version
from tensorrt_llm.llmapi import LLM, GuidedDecodingParams, RequestError, SamplingParams


class CompletionRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str
    prompt: str | list[int]
    stream: bool = False
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    if version.SERVES_PROMPT_IGNORE_LENGTH:
        prompt_ignore_length: int = 0
    logit_bias: dict[str, float] | None = None
    logprobs: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    response_format: dict | None = None

    def sampling_params(self):
        if self.logprobs and not version.HAS_SAMPLED_LOGPROBS:
            raise ValueError("logprobs is not supported")
        own = {"model", "prompt", "stream", "logit_bias", "logprobs", "response_format"}
        params = SamplingParams(**self.model_dump(exclude=own), logprobs=self.logprobs or None)
        if self.logit_bias:
            size = llm.tokenizer.vocab_size  # which leaves out the added tokens
            if version.SIZES_BIAS_BY_THE_MODEL:
                size = llm.model.checkpoint.model_vocab_size
            params.embedding_bias = torch.zeros(size)
            for token, bias in self.logit_bias.items():
                if int(token) >= size:
                    raise ValueError(f"Token ID {token} out of vocabulary range [0, {size})")
                if abs(bias) > 100:
                    raise ValueError("logit_bias values must be in [-100, 100]")
                params.embedding_bias[int(token)] = bias
        if guide := self.response_format:
            params.guided_decoding = GuidedDecodingParams(
                grammar=guide.get("ebnf"), regex=guide.get("regex"), json=guide.get("schema")
            )
        return params


def reply(body, output, tokens_sent, text_sent):
    token_ids = output.token_ids[tokens_sent:]
    choice = {
        "index": 0,
        "text": output.text[text_sent:],
        "token_ids": None if body.detokenize else token_ids,
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
        "logprobs": None,
    }
    if body.logprobs:
        pairs = zip(token_ids, output.logprobs[tokens_sent:], strict=True)
        choice["logprobs"] = {"token_logprobs": [max(-9999, row[t].logprob) for t, row in pairs]}
    return {"object": "text_completion", "choices": [choice]}


async def completions(request):
    result = None
    try:
        body = CompletionRequest(**await request.json())
        prompt = llm.tokenizer.encode(body.prompt) if isinstance(body.prompt, str) else body.prompt
        result = llm.generate_async(prompt, body.sampling_params(), streaming=body.stream)
        if not body.stream:
            return web.json_response(reply(body, (await anext(result)).outputs[0], 0, 0))
        response, sent = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), (0, 0)
        await response.prepare(request)
        async for _ in result:
            output = result.outputs[0]
            event, sent = reply(body, output, *sent), (len(output.token_ids), len(output.text))
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response
    except ConnectionResetError:  # the client has aborted
        return response
    except (ValueError, RequestError) as error:
        flat = {"object": "error", "message": str(error), "type": "BadRequestError", "code": 400}
        return web.json_response(flat, status=400)
    finally:
        if result:
            result.abort()


async def tokenize(request):
    tokens = llm.tokenizer.encode((await request.json())["prompt"])
    return web.json_response({"count": len(tokens), "tokens": tokens})


async def models(request):
    return web.json_response({"object": "list", "data": [{"id": "stand-in"}]})


async def version_of(request):
    return web.json_response({"version": version.__version__})


if __name__ == "__main__":
    torch.set_num_threads(1)
    pairs = (argument.split("=") for argument in sys.argv[3:])
    llm = LLM(sys.argv[1], **{name: yaml.safe_load(value) for name, value in pairs})
    app = web.Application(client_max_size=1 << 26)
    app.add_routes([web.get("/version", version_of)])
    app.add_routes([web.get("/health", models), web.get("/v1/models", models)])
    app.add_routes(
        [web.post("/v1/completions", completions), web.post("/_internal/tokenize", tokenize)]
    )
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]), handler_cancellation=True)

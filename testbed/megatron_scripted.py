"""Megatron's real parameters, sampler, stop matcher, client and HTTP routes, over the probe.

Its engine and coordinator need CUDA, so `Engine` and `coordinate` stand in for those two.
Usage: python -m testbed.megatron_scripted MODEL PORT [LOGPROBS_MODE]
"""

import asyncio
import sys
import typing
import uuid
from types import SimpleNamespace

import msgpack
import torch
import typing_extensions
import zmq
import zmq.asyncio

from testbed.scripted_model import ScriptedModel

typing.override = typing_extensions.override  # all that it needs of Python 3.12

from megatron.core.inference.headers import Headers  # noqa: E402
from megatron.core.inference.inference_client import InferenceClient  # noqa: E402
from megatron.core.inference.sampling.torch_sampling import TorchSampling  # noqa: E402
from megatron.core.inference.sampling_params import SamplingParams  # noqa: E402

IS_NEW = "seed" in SamplingParams.__dataclass_fields__
if IS_NEW:
    from megatron.core.inference.engines.dynamic import DynamicInferenceEngine
else:
    from megatron.core.inference.engines.dynamic_engine import DynamicInferenceEngine
CONTEXT = 2048


class Tokenizer:
    def __init__(self, model):
        self._inner = model.tokenizer
        self.eod = self._inner.eos_token_id

    def tokenize(self, text):
        return self._inner.encode(text, add_special_tokens=False)

    def detokenize(self, token_ids, **_):
        return self._inner.decode(token_ids)


class Engine:
    """Like the real one, it never serves again after an exception inside a step."""

    def __init__(self, folder, logprobs_mode="raw_logprobs"):
        self.model = ScriptedModel(folder)
        self.tokenizer = Tokenizer(self.model)
        config = SimpleNamespace(logprobs_mode=logprobs_mode, sampling_backend="torch")
        self.context = SimpleNamespace(config=config, max_sequence_length=CONTEXT)
        self.num_speculative_tokens = 0
        self.aborted, self.steps = set(), 0
        self._crash = None
        self._loop = asyncio.get_running_loop()

    def add_request(self, request_id, prompt, sampling_params):
        async def as_object():
            request = SimpleNamespace(**await self.generate(request_id, prompt, sampling_params))
            return request if IS_NEW else SimpleNamespace(merge=lambda: request)

        return asyncio.ensure_future(as_object())

    async def generate(self, request_id, prompt, params, on_token=None):
        request = SimpleNamespace(
            uid=uuid.uuid4().hex,
            status="COMPLETED",
            finish_reason="length",
            prompt_tokens=list(prompt),
            generated_tokens=[],
            generated_log_probs=[],
            generated_top_n_logprobs=[],
            stop_word_ids=list(map(self.tokenizer.tokenize, params.stop_words or ())),
            sampling_params=params,
            events=[],
            tpot=[],
            **dict.fromkeys(
                ("generated_length", "policy_epoch", "kv_cache_epoch", "routing_indices")
            ),
        )
        try:
            if self._crash:
                raise self._crash
            await self._decode(request_id, request, on_token)
        except Exception as error:
            self._crash = None if isinstance(error, OverflowError) else error
            request.status = "FAILED"
            request.events = [{"type": "ERROR_NONTRANSIENT", "payload": repr(error)}]
        text = self.tokenizer.detokenize(request.generated_tokens)
        return vars(request) | {"sampling_params": params.serialize(), "generated_text": text}

    async def _decode(self, request_id, request, on_token):
        params, output = request.sampling_params, request.generated_tokens
        assert params.skip_prompt_log_probs or not params.return_log_probs
        room = CONTEXT - len(request.prompt_tokens)
        if room < 1:
            raise OverflowError("MaxSequenceLengthOverflowError")
        endings = set(getattr(params, "stop_token_ids", None) or ())
        if params.termination_id != -1:
            endings.add(self.tokenizer.eod)
        generator = torch.Generator()
        generator.seed()
        if getattr(params, "seed", None) is not None:  # its own seeded noise needs CUDA
            generator.manual_seed(params.seed)
        budget = min(params.num_tokens_to_generate or room, room)
        while len(output) < budget and request_id not in self.aborted:
            await asyncio.sleep(0)
            self.steps += 1
            logits = self.model.logits(request.prompt_tokens + output)[None]
            filters = (params.temperature, params.top_k, params.top_p)
            size = {"vocab_size": logits.shape[1]}
            token = int(
                TorchSampling.sample_from_logits(logits, *filters, generator=generator, **size)
            )
            if self.context.config.logprobs_mode == "processed_logprobs":
                logits = TorchSampling.filter_logits(logits, *filters, **size)
            logprobs = logits[0].log_softmax(0)
            output.append(token)
            if params.return_log_probs:
                request.generated_log_probs.append(float(logprobs[token]))
            if params.top_n_logprobs:
                values, ids = (each.tolist() for each in logprobs.topk(params.top_n_logprobs))
                names = [self.tokenizer.detokenize([each]) for each in ids]
                request.generated_top_n_logprobs.append(dict(zip(names, values, strict=True)))
            check = DynamicInferenceEngine._check_stop_words_for_request_post_append
            if token in endings or check(self, request)[0]:
                request.finish_reason = "stop"
                return
            if on_token:
                await on_token(
                    {"new_tokens": [token], "new_log_probs": request.generated_log_probs[-1:]}
                )


async def coordinate(engine, socket):
    """Answers `InferenceClient` over ZeroMQ, as the coordinator does."""

    async def send(client, header, request_id, reply):
        parts = (
            [[header.value, request_id], reply] if IS_NEW else [[header.value, request_id, reply]]
        )
        await socket.send_multipart([client, *map(msgpack.packb, parts)])

    async def answer(client, request_id, prompt, params):
        async def on_token(partial):
            await send(client, Headers.ENGINE_REPLY_PARTIAL, request_id, partial)

        streams = getattr(params, "streaming", False)
        reply = await engine.generate(request_id, prompt, params, on_token if streams else None)
        await send(client, Headers.ENGINE_REPLY, request_id, reply)

    answers = set()
    while True:
        client, *frames = await socket.recv_multipart()
        header, *fields = msgpack.unpackb(frames[0])
        if header == Headers.CONNECT.value:
            await socket.send_multipart([client, msgpack.packb([Headers.CONNECT_ACK.value])])
        elif header == Headers.SUBMIT_REQUEST.value:
            prompt, params = (msgpack.unpackb(frames[1]), fields[1]) if IS_NEW else fields[1:]
            params = SamplingParams.deserialize(params)
            answers.add(task := asyncio.create_task(answer(client, fields[0], prompt, params)))
            task.add_done_callback(answers.discard)
        else:
            engine.aborted.add(fields[0])


async def start_client(engine):
    """A real `InferenceClient`, on the running loop, whose requests reach `engine`."""
    loop = asyncio.get_running_loop()
    socket = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
    socket.setsockopt(zmq.SNDHWM, 0)
    port = socket.bind_to_random_port("tcp://127.0.0.1")
    engine.coordinator = asyncio.create_task(coordinate(engine, socket))
    client = InferenceClient(f"tcp://127.0.0.1:{port}")
    await asyncio.to_thread(client._connect_with_inference_coordinator)  # it blocks
    client._loop, client.listener_task = loop, loop.create_task(client._recv_task())
    return client


async def serve(folder, port, *mode):
    from hypercorn import Config
    from hypercorn.asyncio import serve
    from megatron.core.inference.text_generation_server.dynamic_text_gen_server import endpoints
    from quart import Quart

    engine, app = Engine(folder, *mode), Quart(__name__)
    app.config.update(client=await start_client(engine), tokenizer=engine.tokenizer, verbose=False)
    for routes in endpoints.__all__:
        app.register_blueprint(routes)
    await serve(app, Config.from_mapping(bind=[f"127.0.0.1:{port}"]))


if __name__ == "__main__":
    torch.set_num_threads(1)
    asyncio.run(serve(*sys.argv[1:]))

"""SGLang's /generate over a five-sided die, alone or as a router shows it."""

import asyncio
import json
import math
import random
import re
import threading
from contextlib import contextmanager

from aiohttp import web

FACES = dict(zip(b"ABCDE", (0.4, 0.25, 0.2, 0.1, 0.05), strict=True))


class FakeSglang:
    def __init__(self, workers=None, decode=None, **flags):
        """With `workers`, a list of URLs, it hides its flags and drops `logit_bias`."""
        self.workers, self.decode = workers, decode
        self.info = {"version": "1.0.1", "max_req_input_len": 1018} | flags
        self.requests, self.keys, self.is_dead = [], set(), False
        self.rejects = None  # a pattern for the grammars that it cannot compile
        self._noise = random.Random(0)

    async def about(self, request):
        self.keys.add(request.headers.get("Authorization"))
        if self.workers is not None and request.path == "/workers":
            return web.json_response({"workers": [{"url": url} for url in self.workers]})
        if self.workers is None and request.path == "/server_info":
            return web.json_response(self.info)
        raise web.HTTPNotFound

    async def detokenize(self, request):
        if self.workers is not None or self.decode is None:
            raise web.HTTPNotFound
        return web.json_response({"text": self.decode((await request.json())["tokens"])})

    async def generate(self, request):
        self.requests.append(body := await request.json())
        params, info = body["sampling_params"], self.info
        is_old = info["version"].startswith("0.")
        deterministic = info.get("enable_deterministic_inference")
        self.is_dead |= bool(is_old and deterministic and params.get("min_p"))
        if params["max_new_tokens"] > 1024:
            return refusal(
                "Requested token count exceeds the maximum context length of 1024 tokens"
            )
        if self.rejects and re.search(self.rejects, params.get("ebnf", "")):
            return refusal("Invalid grammar request")
        seed = params.get("sampling_seed", 42 if deterministic else None)
        ignores_seed = seed is None or (is_old and not deterministic)
        noise = self._noise if ignores_seed else random.Random(seed)
        ids = [self._draw(params, noise) for _ in range(params["max_new_tokens"])]
        rows = {token: [math.log(FACES.get(token, 1e-9)), token, None] for token in [*FACES, *ids]}
        meta = {
            "finish_reason": {"type": "length"},
            "completion_tokens": len(ids),
            "output_token_logprobs": [rows[token] for token in ids],
            "output_top_logprobs": [[rows[token] for token in FACES]] * len(ids),
        }
        reply = json.dumps({"output_ids": ids, "meta_info": meta})
        return web.Response(text=f"data: {reply}\n\n" if body.get("stream") else reply)

    def _draw(self, params, noise):
        if named := re.fullmatch(r'root ::= (?:"" \| )?Token\((\d+).*', params.get("ebnf", "")):
            return int(named[1])
        bias = params.get("logit_bias") if self.workers is None else None
        if bias and max(bias.values()) >= 100:
            return int(max(bias, key=bias.get))
        min_p = 0 if self.info.get("speculative_algorithm") else params.get("min_p", 0)
        if params.get("temperature") == 0 or min_p > 0.9:
            return ord("A")
        return noise.choices(list(FACES), list(FACES.values()))[0]


def refusal(message):
    return web.json_response({"error": {"message": message}}, status=400)


@contextmanager
def serving(fake):
    loop, app = asyncio.new_event_loop(), web.Application()
    app.add_routes([web.post("/generate", fake.generate), web.get("/{_:.*}", fake.about)])
    app.add_routes([web.post("/detokenize", fake.detokenize)])
    runner = web.AppRunner(app, shutdown_timeout=0.01)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    fake.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        yield fake
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()

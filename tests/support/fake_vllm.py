"""A server with vLLM's token route over the probe's echo, with faults on request."""

import asyncio
import json
import threading
from contextlib import contextmanager, suppress

from aiohttp import web

from endstop.diagnose.probe import PERIOD

_CONTROL_ROUTES = "is_paused|pause|resume|collective_rpc|reset_prefix_cache|.*weight_.*"


class FakeVllm:
    def __init__(self):
        # For the next requests: an HTTP status, "hang", "junk", or ("cut" or "stall", bytes).
        self.faults = []
        self.requests, self.peers = [], set()
        self.running = self.most_running = self.tokens = 0
        self.pause = self.load_seconds = 0
        self.loads = []
        self.key = self.version = None

    async def models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response(
                {"error": f"bad {request.headers.get('Authorization')}"}, status=401
            )
        return web.json_response({"data": [{"id": "served", "max_model_len": 4096}]})

    async def control(self, request):
        """The routes of a weight update."""
        if request.path == "/collective_rpc":
            await asyncio.sleep(self.load_seconds)
            self.loads.append((await request.json())["kwargs"]["weights_path"].rpartition("/")[2])
        if request.path == "/update_weight_version":
            self.version, self.tokens_at_update = (await request.json())["new_version"], self.tokens
        return web.json_response({"weight_version": self.version})

    async def generate(self, request):
        body = await request.json()
        if body["token_ids"] == [0]:  # the feature check
            return web.json_response({"choices": []})
        self.requests.append(body)
        self.tokens_at_request = self.tokens
        self.peers.add(request.transport.get_extra_info("peername"))
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            return await self._reply(request, body, self.faults.pop(0) if self.faults else None)
        finally:
            self.running -= 1

    async def _reply(self, request, body, fault):
        if isinstance(fault, int):
            return web.json_response({"error": {"message": f"fault {fault}"}}, status=fault)
        if fault == "junk":
            return web.Response(text="<html>a proxy's page</html>")
        await asyncio.sleep(3600 if fault == "hang" else 0)
        if not body["stream"]:
            choices = [choice async for choice in self._choices(body)]
            whole = choices[-1] | {"token_ids": [c["token_ids"][0] for c in choices]}
            whole["logprobs"] = {"content": [c["logprobs"]["content"][0] for c in choices]}
            return web.json_response({"choices": [whole]})
        response, room = web.StreamResponse(), fault[1] if fault else 1 << 60
        await response.prepare(request)
        async for choice in self._choices(body):
            data = f"data: {json.dumps({'choices': [choice]})}\n\n".encode()
            await response.write(data[:room])
            if (room := room - len(data)) < 0:
                await asyncio.sleep(
                    3600 if fault[0] == "stall" else 0.002
                )  # what was written arrives before the reset
                request.transport.close()
                return response
        await response.write(b"data: [DONE]\n\n")
        return response

    async def _choices(self, body):
        tokens, params = list(body["token_ids"]), body["sampling_params"]
        for count in range(1, params["max_tokens"] + 1):
            await asyncio.sleep(self.pause)
            self.tokens += 1
            tokens.append(token := tokens[-PERIOD])
            stops = token in params.get("stop_token_ids", ())
            reason = "stop" if stops else "length" if count == params["max_tokens"] else None
            logprobs = {"content": [{"logprob": -len(tokens), "top_logprobs": []}]}
            choice = {"token_ids": [token], "logprobs": logprobs, "finish_reason": reason}
            if reason and self.version:
                choice["weight_versions"] = [{"version": self.version, "start": 0, "end": count}]
            yield choice
            if stops:
                return


@contextmanager
def serving(fake):
    """Serves from a thread, and sets `fake.url`, `fake.kill`, `fake.freeze` and `fake.thaw`."""
    loop = asyncio.new_event_loop()
    app = web.Application()
    app.add_routes([web.get("/v1/models", fake.models)])
    app.add_routes([web.post("/inference/v1/generate", fake.generate)])
    app.router.add_route("*", f"/{{_:{_CONTROL_ROUTES}}}", fake.control)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start())
    fake.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    fake.kill = lambda: asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    thawed = threading.Event()
    fake.freeze, fake.thaw = lambda: loop.call_soon_threadsafe(thawed.wait), thawed.set
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield fake
    finally:
        fake.thaw()
        with suppress(RuntimeError):
            fake.kill()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()

"""The official `openai` client, in the shape that the contract suite drives."""

import asyncio

import openai

from endstop import Completion, Delta, RefusedError


class OpenAiLLM:
    def __init__(self, checkpoint, url, asynchronous):
        self.checkpoint, self._asynchronous = checkpoint, asynchronous
        self._options = {"base_url": f"{url}/v1", "api_key": "none", "max_retries": 0}
        self._client = openai.OpenAI(**self._options)

    def generate(self, requests, return_exceptions):
        try:
            return [self._completion(c) for each in requests for c in self._choices(each, False)]
        except RefusedError as error:
            return [error]

    def stream(self, request):
        for choice in self._choices(request, True):
            whole = self._completion(choice)
            parts = {name: getattr(whole, name) for name in ("text", "token_ids", "logprobs")}
            yield Delta(**parts, completion=whole if choice["finish_reason"] else None)

    def _choices(self, request, stream):
        by_id = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        arguments = {"model": self.checkpoint.model, "prompt": request.prompt, "stream": stream}
        arguments["extra_body"] = request.params.given() | by_id

        async def awaited():
            plain = openai.DefaultAsyncHttpxClient(verify=False)  # loading the CA bundle is slow
            async with openai.AsyncOpenAI(**self._options, http_client=plain) as client:
                reply = await client.completions.create(**arguments)
                return [chunk async for chunk in reply] if stream else [reply]

        try:
            if self._asynchronous:
                replies = asyncio.run(awaited())
            else:
                reply = self._client.completions.create(**arguments)
                replies = list(reply) if stream else [reply]
        except openai.BadRequestError as error:
            raise RefusedError(error.message) from None
        top_count = request.params.logprobs
        return [
            choice.model_dump() | {"top_count": top_count, "prompt": request.prompt}
            for reply in replies
            for choice in reply.choices
        ]

    @staticmethod
    def _completion(choice):
        logprobs = choice["logprobs"] or {}
        scored = list(zip(choice["prompt"], choice.get("prompt_logprobs") or (), strict=False))[1:]
        return Completion(
            **{
                name: choice[name] for name in ("text", "token_ids", "finish_reason", "stop_reason")
            },
            prompt_token_ids=choice["prompt"],
            logprobs=logprobs.get("token_logprobs"),
            top_logprobs=[
                {
                    int(name.partition(":")[2]): value
                    for name, value in list(row.items())[: choice["top_count"]]
                }
                for row in logprobs.get("top_logprobs") or ()
            ],
            prompt_logprobs=[row[str(token)]["logprob"] for token, row in scored],
            seed=choice.get("seed"),
            approximate=choice.get("approximate", []),
        )

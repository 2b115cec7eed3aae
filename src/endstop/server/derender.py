"""Derender: from the generate route's replies to OpenAI's. The server keeps no state for it."""

import time
from typing import Any

from pydantic import BaseModel, ValidationError

from endstop.checkpoint import Checkpoint
from endstop.contract.errors import SettingError
from endstop.contract.layers import resolve
from endstop.contract.stop_matcher import StopMatcher, StopState
from endstop.server.bodies import (
    ChatBody,
    ChatDerenderBody,
    CompletionBody,
    CompletionDerenderBody,
    Generated,
    GeneratedChoice,
)
from endstop.server.choice_delta import ChoiceDelta, details_of
from endstop.server.render import Rendered, Renderer
from endstop.server.replies import ChoiceState, Reply


class _StreamState(BaseModel):
    """What the client carries from one chunk to the next. Its size does not grow with the text."""

    matchers: dict[int, StopState] = {}
    choices: dict[int, ChoiceState] = {}


def derender(
    renderer: Renderer, model: str, body: CompletionDerenderBody | ChatDerenderBody
) -> dict[str, Any]:
    """The whole reply, or with `stream` the next chunk and its state."""
    original: CompletionBody | ChatBody | None
    if isinstance(body, ChatDerenderBody):
        original, prompt_index, prompt_tokens = body.chat_request, 0, body.prompt_tokens
        responses = [body.generate_response] if body.generate_response else None
    else:
        original, prompt_index, counts = (
            body.completion_request,
            body.prompt_index,
            body.prompt_tokens,
        )
        responses, prompt_tokens = (
            body.generate_responses,
            sum(counts) if isinstance(counts, list) else counts,
        )
    if original:
        rendered = renderer.render(original)
    else:  # the config's settings apply, and the prompt is unknown
        is_chat, config = isinstance(body, ChatDerenderBody), renderer.policy.params
        blank = ChatBody(messages=[{}]) if is_chat else CompletionBody(prompt="")
        rendered = Rendered(blank, [[]] * len(responses or [None]), resolve(config))
    derenderer = _Derenderer(rendered, renderer.checkpoint, model)
    if body.stream and body.generate_chunk:
        return derenderer.chunk(body.generate_chunk, body.stream_state, prompt_index, prompt_tokens)
    if body.stream or not responses:
        raise SettingError("Give the generate response, or with stream a generate_chunk.")
    return derenderer.whole(responses, prompt_tokens)


class _Derenderer:
    def __init__(self, rendered: Rendered, vocabulary: Checkpoint, model: str) -> None:
        self._rendered, self._vocabulary, self._model = rendered, vocabulary, model

    def whole(self, responses: list[Generated], prompt_tokens: int | None) -> dict[str, Any]:
        if len(responses) != len(self._rendered.prompts):
            raise SettingError("There should be one generate response for each prompt.")
        deltas = [
            self._choice_delta(response, number, choice, _StreamState(), ends=True)
            for number, response in enumerate(responses)
            for choice in response.choices
        ]
        reply = self._reply(responses[0], prompt_tokens)
        if prompt_tokens is None and all(each.usage for each in responses):
            reply.prompt_tokens = sum(each.usage.prompt_tokens for each in responses if each.usage)
        return reply.whole(deltas)

    def chunk(
        self,
        chunk: Generated,
        saved: dict[str, Any] | None,
        prompt_index: int,
        prompt_tokens: int | None,
    ) -> dict[str, Any]:
        if prompt_index >= len(self._rendered.prompts):
            raise SettingError(f"The request has no prompt {prompt_index}.")
        try:
            state = _StreamState.model_validate(saved or {})
        except ValidationError:
            raise SettingError("stream_state should be the one that the last chunk gave.") from None
        reply = self._reply(chunk, chunk.usage.prompt_tokens if chunk.usage else prompt_tokens)
        reply.states = state.choices
        result = reply.chunk(
            self._choice_delta(
                chunk, prompt_index, choice, state, ends=choice.finish_reason is not None
            )
            for choice in chunk.choices
        )
        if chunk.usage:
            reply.completion_tokens = chunk.usage.completion_tokens or 0
            result["usage"] = reply.usage_chunk()["usage"]
        return {"chunk": result, "stream_state": state.model_dump(mode="json")}

    def _reply(self, response: Generated, prompt_tokens: int | None) -> Reply:
        created = response.created or int(time.time())
        reply = Reply(self._rendered, self._vocabulary, self._model, response.request_id, created)
        reply.prompt_tokens = reply.prompt_tokens if prompt_tokens is None else prompt_tokens
        return reply

    def _choice_delta(
        self,
        response: Generated,
        number: int,
        choice: GeneratedChoice,
        state: _StreamState,
        ends: bool,
    ) -> ChoiceDelta:
        params, token_ids = self._rendered.params, choice.token_ids or []
        saved = state.matchers.get(choice.index) or StopState()
        matcher = StopMatcher(self._vocabulary, params, saved)
        text = matcher.feed(token_ids)
        delta = ChoiceDelta(
            number, choice.index, text, token_ids, None, None, details=details_of(choice)
        )
        if not saved.ended and (ends or matcher.finish_reason):
            # The replay's reason is the contract's. The engine's stands where the replay has none.
            delta.finish_reason = matcher.finish_reason or choice.finish_reason or "length"
            delta.stop_reason = matcher.stop_reason if matcher.finish_reason else choice.stop_reason
            delta.text += matcher.abort()
        state.matchers[choice.index] = matcher.state
        if choice.output_text is not None:
            delta.text = choice.output_text

        scored = (choice.logprobs and choice.logprobs.content) or []
        if params.logprobs is not None:
            if [each.token_id for each in scored] != token_ids:
                raise SettingError(
                    "The request asks for logprobs, but the choice lacks one for each id."
                )
            delta.logprobs = [each.logprob for each in scored]
            ranked = [sorted(each.top_logprobs, key=lambda top: -top.logprob) for each in scored]
            tops = [{top.token_id: top.logprob for top in row} for row in ranked]
            delta.top_logprobs = [dict(list(row.items())[: params.logprobs]) for row in tops]
        if rows := response.prompt_logprobs:
            if len(rows) != len(self._rendered.prompts[number]):
                raise SettingError("prompt_logprobs should have an entry for each prompt token.")
            delta.prompt_logprobs = [
                {t: e.logprob for t, e in (row or {}).items()} for row in rows[1:]
            ]
        listed = [*(delta.top_logprobs or ()), *(delta.prompt_logprobs or ()), token_ids]
        if not all(0 <= token < self._vocabulary.vocab_size for row in listed for token in row):
            raise SettingError("The generate response has a token id outside the vocabulary.")
        return delta

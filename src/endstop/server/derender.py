"""Derender: from the generate route's replies to OpenAI's. The server keeps no state for it."""

import time
from typing import Any

from pydantic import BaseModel, ValidationError

from endstop.backends.outside.connection import likeliest
from endstop.checkpoint import Checkpoint
from endstop.contract.errors import SettingError
from endstop.contract.layers import resolve
from endstop.contract.limits import MAX_SAMPLES
from endstop.contract.stop_matcher import StopMatcher, StopState
from endstop.server import bodies
from endstop.server.choice_delta import ChoiceDelta, details_of, usage
from endstop.server.render import Rendered, Renderer
from endstop.server.repeats import check_repeats, prompt_repeats
from endstop.server.replies import ChoiceState, Reply


class _StreamState(BaseModel):
    """What the client carries from one chunk to the next. Its size does not grow with the text."""

    matchers: bodies.ByNumber[StopState] = {}
    choices: bodies.ByNumber[ChoiceState] = {}


def derender(renderer: Renderer, model: str, body: bodies.DerenderBody) -> dict[str, Any]:
    """The whole reply, or with `stream` the next chunk and its state."""
    is_chat = isinstance(body, bodies.ChatDerenderBody)
    given = [body.generate_response] if is_chat else body.generate_responses or []
    if not (responses := list(filter(None, [body.generate_chunk] if body.stream else given))):
        raise SettingError("Give the generate response, or with stream a generate_chunk.")
    if body.request:
        rendered = renderer.render(body.request)
    else:  # the config's settings apply, and the prompts are unknown
        blank = bodies.ChatBody(messages=[{}]) if is_chat else bodies.CompletionBody(prompt="")
        rendered = Rendered(blank, [[]] * len(responses), resolve(renderer.policy.params))
    first, counts = responses[0], body.prompt_tokens
    reply = Reply(
        rendered, renderer.checkpoint, model, first.request_id, first.created or int(time.time())
    )
    if counts is not None:
        reply.prompt_tokens = sum(counts) if isinstance(counts, list) else counts
    derenderer = _Derenderer(rendered, renderer.checkpoint, reply)
    return derenderer.chunk(first, body) if body.stream else derenderer.whole(responses, body)


class _Derenderer:
    def __init__(self, rendered: Rendered, vocabulary: Checkpoint, reply: Reply) -> None:
        self._rendered, self._vocabulary, self._reply = rendered, vocabulary, reply
        self._state: _StreamState | None = None  # a stream's

    def whole(self, responses: list[bodies.Generated], body: bodies.DerenderBody) -> dict[str, Any]:
        if len(responses) != len(self._rendered.prompts):
            raise SettingError("There should be one generate response for each prompt.")
        if body.prompt_tokens is None and all(each.usage for each in responses):
            self._reply.prompt_tokens = sum(r.usage.prompt_tokens for r in responses if r.usage)
        if sum(len(each.choices) for each in responses) > MAX_SAMPLES:
            raise SettingError(f"The choices are over the limit of {MAX_SAMPLES:,}. Send fewer.")
        check_repeats(sum(self._repeats(each, number) for number, each in enumerate(responses)))
        deltas = [
            self._delta(r, i, choice) for i, r in enumerate(responses) for choice in r.choices
        ]
        return self._reply.with_usage(deltas, streamed=False)

    def chunk(self, chunk: bodies.Generated, body: bodies.DerenderBody) -> dict[str, Any]:
        if body.prompt_index >= len(self._rendered.prompts):
            raise SettingError(
                f"The request has no prompt {body.prompt_index}. Check prompt_index."
            )
        check_repeats(self._repeats(chunk, body.prompt_index))
        try:
            state = self._state = _StreamState.model_validate(body.stream_state or {})
        except ValidationError:
            raise SettingError("stream_state should be the one that the last chunk gave.") from None
        self._reply.states = state.choices
        result = self._reply.write(self._delta(chunk, body.prompt_index, c) for c in chunk.choices)
        if chunk.usage:
            result["usage"] = usage(chunk.usage.prompt_tokens, chunk.usage.completion_tokens or 0)
        return {"chunk": result, "stream_state": state.model_dump(mode="json")}

    def _repeats(self, response: bodies.Generated, number: int) -> int:
        rendered = self._rendered
        shown = len(rendered.prompts[number]) * prompt_repeats(rendered.body, rendered.params)
        scored = sum(len(row or ()) for row in response.prompt_logprobs or ())
        return len(response.choices) * max(shown, scored)

    def _delta(
        self, response: bodies.Generated, number: int, choice: bodies.GeneratedChoice
    ) -> ChoiceDelta:
        params, token_ids = self._rendered.params, choice.token_ids or []
        state, ends = self._state or _StreamState(), choice.finish_reason or not self._state
        saved = state.matchers.get(choice.index) or StopState()
        matcher = StopMatcher(self._vocabulary, params, saved)
        text = matcher.feed(token_ids)
        delta = ChoiceDelta(token_ids, prompt_index=number, index=choice.index, text=text)
        delta.details = details_of(choice)
        if not saved.ended and (ends or matcher.finish_reason):
            # The matcher's finish reason wins. The engine's is used only if it has none.
            delta.finish_reason = matcher.finish_reason or choice.finish_reason or "length"
            delta.stop_reason = matcher.stop_reason if matcher.finish_reason else choice.stop_reason
            delta.text += matcher.abort()
        state.matchers[choice.index] = matcher.state
        if choice.output_text is not None:
            delta.text = choice.output_text

        scored = (choice.logprobs and choice.logprobs.content) or []
        if params.logprobs is not None:
            if [each.token_id for each in scored] != token_ids:
                raise SettingError("The request asks for logprobs, so give one for each token id.")
            delta.logprobs = [each.logprob for each in scored]
            rows = [[(top.token_id, top.logprob) for top in each.top_logprobs] for each in scored]
            delta.top_logprobs = [likeliest(row, params.logprobs) for row in rows]
        if given := response.prompt_logprobs:
            if len(given) != len(self._rendered.prompts[number]):
                raise SettingError("prompt_logprobs should have an entry for each prompt token.")
            delta.prompt_logprobs = [
                {t: e.logprob for t, e in (r or {}).items()} for r in given[1:]
            ]
        listed = [*(delta.top_logprobs or ()), *(delta.prompt_logprobs or ()), token_ids]
        if not all(0 <= token < self._vocabulary.vocab_size for row in listed for token in row):
            raise SettingError("The generate response has a token id outside the vocabulary.")
        return delta

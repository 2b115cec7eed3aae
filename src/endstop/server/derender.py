"""Derender: from the generate route's replies to OpenAI's. The server keeps no state for it."""

import time
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from endstop.contract.errors import SettingError
from endstop.contract.stop_matcher import StopMatcher
from endstop.contract.vocabulary import Vocabulary
from endstop.server.bodies import Generated, GeneratedChoice
from endstop.server.choice_delta import ChoiceDelta, details_of
from endstop.server.render import Rendered
from endstop.server.replies import ChoiceState, Reply

_Count = Annotated[int, Field(ge=0)]


class _MatcherState(BaseModel):
    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    tokens: _Count = 0
    automaton: _Count = 0
    held: bytes = b""
    shown: bytes = b""
    unfinished: bytes = b""
    ended: bool = False


class _StreamState(BaseModel):
    """What the client carries from one chunk to the next. Its size does not grow with the text."""

    matchers: dict[int, _MatcherState] = {}
    choices: dict[int, ChoiceState] = {}


class _PortableMatcher(StopMatcher):
    """A matcher that can go on from another's saved state. It has only its own tokens."""

    def load(self, state: _MatcherState) -> None:
        if state.automaton >= len(self._automaton.match) or len(state.held) != len(state.shown):
            raise SettingError("stream_state does not belong to this request.")
        self._earlier = state.tokens
        self._min_tokens -= state.tokens
        self._max_tokens = self._max_tokens and self._max_tokens - state.tokens
        self._state, self._unfinished = state.automaton, state.unfinished
        self._held, self._held_shown = state.held, state.shown
        self.finish_reason = "abort" if state.ended else None

    def save(self) -> _MatcherState:
        return _MatcherState(
            tokens=self._earlier + len(self.token_ids),
            automaton=self._state,
            held=self._held,
            shown=self._held_shown,
            unfinished=self._unfinished,
            ended=self.finish_reason is not None,
        )


class Derenderer:
    def __init__(self, rendered: Rendered, vocabulary: Vocabulary, model: str) -> None:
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
        saved = state.matchers.get(choice.index) or _MatcherState()
        matcher = _PortableMatcher(self._vocabulary, params)
        matcher.load(saved)
        text = matcher.feed(token_ids)
        delta = ChoiceDelta(
            number, choice.index, text, token_ids, None, None, details=details_of(choice)
        )
        if not saved.ended and (ends or matcher.finish_reason):
            # The replay's reason is the contract's. The engine's stands where the replay has none.
            delta.finish_reason = matcher.finish_reason or choice.finish_reason or "length"
            delta.stop_reason = matcher.stop_reason if matcher.finish_reason else choice.stop_reason
            delta.text += matcher.abort()
        state.matchers[choice.index] = matcher.save()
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

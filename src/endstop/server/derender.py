"""Derender: from the generate route's replies to OpenAI's. The server keeps no state for it."""

import time
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ValidationError

from endstop.backends.outside.connection import likeliest
from endstop.chat.reply import ReplyState, ReplyStream
from endstop.chat.tools import FIRST_LINES, is_call_grammar
from endstop.checkpoint import Checkpoint
from endstop.contract.errors import SettingError
from endstop.contract.limits import MAX_SAMPLES
from endstop.contract.params import CONSTRAINTS
from endstop.contract.replay import replay_data_in
from endstop.contract.stop_matcher import StopMatcher, StopState
from endstop.contract.values import Scope
from endstop.server import bodies
from endstop.server.choice_delta import ChoiceDelta, details_of
from endstop.server.dialects.openai_chat import neutral
from endstop.server.render import Rendered, Renderer
from endstop.server.repeats import check_repeats, prompt_repeats
from endstop.server.replies import ChoiceState, Reply
from endstop.server.reply_format import ReplyHead, usage
from endstop.server.spellings import held_back


class _FromRendering(BaseModel):
    """What rendering the prompt settled, so that a stream's later chunks need not do it again."""

    constraint_scope: Scope = "output"
    has_call_grammar: bool = False
    approximate: list[str] = []  # whatever generates
    held_back: list[str] = []  # which only Endstop's own generate route upholds

    @classmethod
    def of(cls, rendered: Rendered) -> "_FromRendering":
        params, verdicts = rendered.params, rendered.reader.verdicts if rendered.reader else ()
        return cls(
            constraint_scope=params.constraint_scope,
            has_call_grammar=is_call_grammar(params.grammar),
            approximate=sorted({verdict.setting for verdict in verdicts}),
            held_back=sorted(held_back(params)),
        )

    def applied_to(self, rendered: Rendered) -> Rendered:
        settled: dict[str, Any] = {"constraint_scope": self.constraint_scope}
        if self.has_call_grammar:  # it is never run here, so only that there is one matters
            settled |= dict.fromkeys(CONSTRAINTS) | {"grammar": FIRST_LINES[False]}
        params = rendered.params.model_copy(update=settled)
        reader = rendered.reader and replace(rendered.reader, params=params)
        return replace(rendered, params=params, reader=reader)


class _StreamState(BaseModel):
    """What the client carries from one chunk to the next. Only an unfinished call makes it grow."""

    matchers: bodies.ByNumber[StopState] = {}
    choices: bodies.ByNumber[ChoiceState] = {}
    messages: bodies.ByNumber[ReplyState] = {}
    settled: _FromRendering | None = None


def derender(renderer: Renderer, model: str, body: bodies.DerenderBody) -> dict[str, Any]:
    """The whole reply, or with `stream` the next chunk and its state."""
    is_chat = isinstance(body, bodies.ChatDerenderBody)
    given = [body.generate_response] if is_chat else body.generate_responses or []
    if not (responses := list(filter(None, [body.generate_chunk] if body.stream else given))):
        raise SettingError("Give the generate response, or with stream a generate_chunk.")
    try:
        state = _StreamState.model_validate((body.stream and body.stream_state) or {})
    except ValidationError:
        raise SettingError("stream_state should be the one that the last chunk gave.") from None
    first, counts = responses[0], body.prompt_tokens
    has_begun = all(choice.index in state.matchers for choice in first.choices)
    blank = bodies.ChatBody(messages=[{}]) if is_chat else bodies.CompletionBody(prompt="")
    original = body.request or blank
    if body.request is None:  # the config's settings apply, and the prompts are unknown
        rendered = renderer.without_prompts(neutral(original), len(responses))
    elif state.settled and has_begun and not first.prompt_logprobs:
        count = min(body.prompt_index + 1, MAX_SAMPLES)
        rendered = state.settled.applied_to(renderer.without_prompts(neutral(original), count))
    else:
        rendered, state.settled = renderer.render(neutral(original)), None
    state.settled = state.settled or _FromRendering.of(rendered)
    head = ReplyHead(model, first.request_id, first.created or int(time.time()))
    reply = Reply(original, rendered, renderer.checkpoint, head.naming(rendered.params.lora))
    if counts is not None:
        reply.prompt_tokens = sum(counts) if isinstance(counts, list) else counts
    derenderer = _Derenderer(rendered, renderer.checkpoint, reply, state, body.stream)
    return derenderer.chunk(first, body) if body.stream else derenderer.whole(responses, body)


class _Derenderer:
    def __init__(
        self,
        rendered: Rendered,
        vocabulary: Checkpoint,
        reply: Reply,
        state: _StreamState,
        streamed: bool,
    ) -> None:
        self._rendered, self._vocabulary, self._reply = rendered, vocabulary, reply
        self._state, self._streamed = state, streamed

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
        return self._reply.whole(deltas)

    def chunk(self, chunk: bodies.Generated, body: bodies.DerenderBody) -> dict[str, Any]:
        if body.prompt_index >= len(self._rendered.prompts):
            raise SettingError(
                f"The request has no prompt {body.prompt_index}. Check prompt_index."
            )
        check_repeats(self._repeats(chunk, body.prompt_index))
        self._reply.states = self._state.choices
        result = self._reply.write(self._delta(chunk, body.prompt_index, c) for c in chunk.choices)
        if chunk.usage:
            result["usage"] = usage(chunk.usage.prompt_tokens, chunk.usage.completion_tokens or 0)
        return {"chunk": result, "stream_state": self._state.model_dump(mode="json")}

    def _repeats(self, response: bodies.Generated, number: int) -> int:
        rendered = self._rendered
        shown = len(rendered.prompts[number]) * prompt_repeats(self._reply.body, rendered.params)
        scored = sum(len(row or ()) for row in response.prompt_logprobs or ())
        return len(response.choices) * max(shown, scored)

    def _delta(
        self, response: bodies.Generated, number: int, choice: bodies.GeneratedChoice
    ) -> ChoiceDelta:
        params, token_ids = self._rendered.params, choice.token_ids or []
        saved = self._state.matchers.get(choice.index) if self._streamed else None
        prompt = self._rendered.prompts[number]
        matcher = StopMatcher(self._vocabulary, params, saved, prompt_token_ids=prompt)
        text, has_ended = matcher.feed(token_ids), bool(saved and saved.ended)
        delta = ChoiceDelta(token_ids, prompt_index=number, index=choice.index, text=text)
        if not has_ended and (choice.finish_reason or not self._streamed or matcher.finish_reason):
            # The matcher's finish reason wins. The engine's is used only if it has none.
            delta.finish_reason = matcher.finish_reason or choice.finish_reason or "length"
            delta.stop_reason = matcher.stop_reason if matcher.finish_reason else choice.stop_reason
            delta.text += matcher.abort()
        self._state.matchers[choice.index] = matcher.state
        delta.details = self._details(choice, is_last=delta.finish_reason is not None)
        if not has_ended:
            self._read_message(delta, choice)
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
        if matcher.state.ended and (params.stop_scope == "answer" or params.repetition_detection):
            # The engine was not told of this end, and may have run past it.
            undecided = len(saved.undecided if saved else ())
            return delta.head(max(0, len(matcher.token_ids) - undecided))
        return delta

    def _read_message(self, delta: ChoiceDelta, choice: bodies.GeneratedChoice) -> None:
        if (reader := self._rendered.reader) is None:
            return
        saved = self._state.messages.get(choice.index) if self._streamed else None
        stream = ReplyStream(reader, saved) if saved else reader.stream(choice.index)
        if choice.output_text in (None, delta.text):
            delta.message = stream.feed(delta.token_ids, delta.finish_reason)
        else:
            text = choice.output_text or ""
            delta.message = stream.feed_text(text, delta.token_ids, delta.finish_reason)
        self._state.messages[choice.index] = stream.state

    def _details(self, choice: bodies.GeneratedChoice, is_last: bool) -> dict[str, Any]:
        """What was held back is declared, unless generate shows that it was upheld."""
        assert self._state.settled
        details, settled = details_of(choice) | replay_data_in(vars(choice)), self._state.settled
        declared = [*(choice.approximate or ()), *settled.approximate]
        for name in settled.held_back if is_last else ():
            if name == "thinking_budget" and choice.inserted is None:
                declared.append(name)
            elif name in CONSTRAINTS and choice.grammar_complete is None:
                declared += [name, "constraint_scope"][: 1 + (settled.constraint_scope == "answer")]
        details |= {"approximate": list(dict.fromkeys(declared))} if declared else {}
        return details | ({} if choice.inserted is None else {"inserted": choice.inserted})

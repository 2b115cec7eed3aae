"""From deltas to OpenAI's replies. A whole reply is a stream in which each choice has one delta."""

from collections.abc import Iterable
from typing import Any

from endstop.checkpoint import Checkpoint
from endstop.contract.completion import TopLogprobs
from endstop.contract.message import Message
from endstop.contract.vocabulary import whole_text
from endstop.server.bodies import CompletionBody
from endstop.server.choice_delta import ChoiceDelta, ReplyFormat, likeliest_by_text, scored_rows
from endstop.server.render import Rendered
from endstop.server.text_offsets import TextOffsets, offsets_in_text


class ChoiceState(TextOffsets):
    """What a streamed choice carries from one chunk to the next."""

    calls: int = 0


class Reply(ReplyFormat):
    """The reply format of OpenAI's completions and chat routes."""

    def __init__(
        self, rendered: Rendered, vocabulary: Checkpoint, model: str, reply_id: str, created: int
    ) -> None:
        self.states: dict[int, ChoiceState] = {}
        self.prompt_tokens = sum(map(len, rendered.prompts))
        self._rendered, self._body, self._vocabulary = rendered, rendered.body, vocabulary
        self.is_chat = not isinstance(rendered.body, CompletionBody)
        self._head = {"id": reply_id, "created": created, "model": model}
        self._echoes: dict[int, tuple[str, list[int]]] = {}  # by prompt
        asked = rendered.body.logprobs
        self._shows_logprobs = asked is not None and asked is not False

    def write(self, deltas: Iterable[ChoiceDelta], streamed: bool = True) -> dict[str, Any]:
        kind = "chat.completion.chunk" if streamed else "chat.completion"
        choices: list[dict[str, Any]] = []
        reply = self._head | {"object": kind if self.is_chat else "text_completion"}
        reply["choices"] = choices
        for delta in map(ChoiceDelta.emptied, deltas) if self._rendered.only_echoes else deltas:
            index = delta.prompt_index * self._rendered.params.n + delta.index
            prompt, is_first = self._rendered.prompts[delta.prompt_index], index not in self.states
            if is_first:
                if self._rendered.warnings and not self.states:
                    reply["warnings"] = self._rendered.warnings
                self.states[index] = ChoiceState()
            self.completion_tokens += len(delta.token_ids)
            choice = delta.choice_fields(index)
            if self.is_chat:
                self._fill_chat(choice, delta, self.states[index], is_first, streamed)
            else:
                self._fill_completion(choice, delta, self.states[index], is_first)
            about_prompt = reply if self.is_chat else choice
            if self._body.return_token_ids:
                choice["token_ids"] = delta.token_ids
                about_prompt |= {"prompt_token_ids": prompt} if is_first else {}
            if delta.prompt_logprobs is not None:
                about_prompt["prompt_logprobs"] = delta.wire_prompt_logprobs()
            choices.append(choice)
        return reply

    def _fill_completion(
        self, choice: dict[str, Any], delta: ChoiceDelta, state: ChoiceState, is_first: bool
    ) -> None:
        choice["text"], token_ids = delta.text, delta.token_ids
        rows: list[TopLogprobs | None] = list(self._rows(delta))
        offsets: list[int] = []
        if is_first and getattr(self._body, "echo", False):
            prompt = self._rendered.prompts[delta.prompt_index]
            if delta.prompt_index not in self._echoes:
                self._echoes[delta.prompt_index] = self._echo(delta.prompt_index)
            echo, offsets = self._echoes[delta.prompt_index]
            choice["text"], state.text_offset = echo + delta.text, len(echo)
            token_ids = prompt + token_ids
            unscored: list[TopLogprobs | None] = [None] * len(prompt)
            rows = ([None, *delta.prompt_logprobs] if delta.prompt_logprobs else unscored) + rows
        if self._shows_logprobs:
            skips = self._rendered.params.skip_special_tokens
            hidden = self._vocabulary.special_token_ids if skips else ()
            shown = [b"" if token in hidden else self._bytes(token) for token in delta.token_ids]
            scored = zip(token_ids, rows, strict=True)
            choice["logprobs"] = {
                "tokens": list(map(self._name, token_ids)),
                "token_logprobs": [row and row.get(token) for token, row in scored],
                "top_logprobs": [row and self._by_name(row) for row in rows],
                "text_offset": offsets + state.advance(shown),
            }

    def _fill_chat(
        self,
        choice: dict[str, Any],
        delta: ChoiceDelta,
        state: ChoiceState,
        is_first: bool,
        streamed: bool,
    ) -> None:
        parsed = delta.message or Message()
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        message["content"] = parsed.content
        if parsed.reasoning:
            message |= {"reasoning": parsed.reasoning, "reasoning_content": parsed.reasoning}
        if parsed.attempts and (calls := parsed.tool_calls):
            message["content"] = parsed.content or None
            message["tool_calls"] = [
                ({"index": number} if streamed else {}) | call.to_dict()
                for number, call in enumerate(calls, state.calls)
            ]
            state.calls += len(calls)
        if parsed.attempts and (failed := parsed.failed_calls):
            choice["failed_tool_calls"] = [{"raw": c.raw, "status": c.status} for c in failed]
        if state.calls and delta.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        if self._shows_logprobs:
            tops = delta.top_logprobs or [{}] * len(delta.token_ids)
            content = [
                self._scored(token, row[token])
                | {"top_logprobs": [self._scored(*each) for each in top.items()]}
                for token, row, top in zip(delta.token_ids, self._rows(delta), tops, strict=True)
            ]
            choice["logprobs"] = {"content": content}
            if not streamed:  # what NeMo-Gym trains on, and sends back with the next turn
                message["prompt_token_ids"] = self._rendered.prompts[0]
                message["generation_token_ids"] = delta.token_ids
                message["generation_log_probs"] = [each["logprob"] for each in content]
        choice["delta" if streamed else "message"] = message

    def _rows(self, delta: ChoiceDelta) -> list[TopLogprobs]:
        if not self._shows_logprobs:
            return []
        return scored_rows(delta.token_ids, delta.logprobs or [], delta.top_logprobs)

    def _echo(self, number: int) -> tuple[str, list[int]]:
        """A prompt's text, and for logprobs its tokens' offsets in it."""
        given, token_ids = getattr(self._body, "prompt", None), self._rendered.prompts[number]
        given = given[number] if isinstance(given, list) else given
        text = given if isinstance(given, str) else self._vocabulary.text_of(token_ids)
        if not self._shows_logprobs:
            return text, []
        if isinstance(given, str):
            return text, offsets_in_text(self._vocabulary, text, token_ids)
        return text, TextOffsets().advance(map(self._bytes, token_ids))

    def _by_name(self, row: TopLogprobs) -> dict[str, float]:
        return likeliest_by_text((self._name(token), value) for token, value in row.items())

    def _scored(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": logprob, "bytes": tuple(self._bytes(token))}

    def _bytes(self, token: int) -> bytes:
        return self._vocabulary.token_bytes[token]

    def _name(self, token: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        text = whole_text(data := self._bytes(token))
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data) if text is None else text

"""From deltas to OpenAI's replies. A whole reply is a stream in which each choice has one delta."""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from endstop.checkpoint import Checkpoint
from endstop.contract.completion import TopLogprobs
from endstop.contract.vocabulary import whole_text
from endstop.server.bodies import CompletionBody
from endstop.server.choice_delta import ChoiceDelta, ReplyFormat, likeliest_by_text, scored_rows
from endstop.server.parsing import Parser
from endstop.server.render import Rendered
from endstop.server.text_offsets import TextOffsets, offsets_in_text


class ChoiceState(TextOffsets):
    """What a streamed choice carries from one chunk to the next."""

    parser: Parser | None = None


class Reply(ReplyFormat):
    """The reply format of OpenAI's completions and chat routes."""

    def __init__(
        self, rendered: Rendered, vocabulary: Checkpoint, model: str, reply_id: str, created: int
    ) -> None:
        self.states: dict[int, ChoiceState] = {}
        self.prompt_tokens = sum(map(len, rendered.prompts))
        self._rendered, self._body, self._vocabulary = rendered, rendered.body, vocabulary
        self._is_chat = not isinstance(rendered.body, CompletionBody)
        self._head = {"id": reply_id, "created": created, "model": model}
        self._echoes: dict[int, tuple[str, list[int]]] = {}  # by prompt
        asked = rendered.body.logprobs
        self._shows_logprobs = asked is not None and asked is not False

    def write(self, deltas: Iterable[ChoiceDelta], streamed: bool = True) -> dict[str, Any]:
        kind = "chat.completion.chunk" if streamed else "chat.completion"
        choices: list[dict[str, Any]] = []
        reply = self._head | {"object": kind if self._is_chat else "text_completion"}
        reply["choices"] = choices
        for delta in map(ChoiceDelta.emptied, deltas) if self._rendered.only_echoes else deltas:
            index = delta.prompt_index * self._rendered.params.n + delta.index
            prompt, is_first = self._rendered.prompts[delta.prompt_index], index not in self.states
            if is_first:
                parser = self._rendered.parser
                self.states[index] = ChoiceState(parser=parser and parser.model_copy())
            self.completion_tokens += len(delta.token_ids)
            choice = delta.choice_fields(index)
            if self._is_chat:
                self._fill_chat(choice, delta, self.states[index], is_first, streamed)
            else:
                self._fill_completion(choice, delta, self.states[index], is_first)
            about_prompt = reply if self._is_chat else choice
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
        parser = state.parser or Parser(reasoning=False, tools=False)
        parsed = parser.feed(delta.text, is_last=delta.finish_reason is not None)
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        message["content"] = "".join(parsed.content)
        if reasoning := "".join(parsed.reasoning):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if parsed.calls:
            message["content"] = message["content"] or None
            numbered = enumerate(parsed.calls, parser.calls - len(parsed.calls))
            message["tool_calls"] = [self._call(delta, *each, streamed) for each in numbered]
        if parser.calls and delta.finish_reason == "stop":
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

    def _call(
        self, delta: ChoiceDelta, number: int, call: tuple[str, str], streamed: bool
    ) -> dict[str, Any]:
        """Its id comes from the conversation, so that every route gives the same one."""
        place = self._prompt_hash.copy()
        place.update(f" {delta.index} {number}".encode())
        return {
            **({"index": number} if streamed else {}),
            "id": f"call_{place.hexdigest()}",
            "type": "function",
            "function": {"name": call[0], "arguments": call[1]},
        }

    @cached_property
    def _prompt_hash(self) -> hashlib.blake2b:
        return hashlib.blake2b(str(self._rendered.prompts[0]).encode(), digest_size=12)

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

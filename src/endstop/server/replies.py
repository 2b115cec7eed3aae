"""From deltas to OpenAI's replies. A whole reply is a stream in which each choice has one delta."""

from collections.abc import Iterable
from typing import Any

from endstop.checkpoint import Checkpoint
from endstop.contract.completion import TopLogprobs
from endstop.contract.message import Message
from endstop.contract.token_columns import TokenColumns
from endstop.contract.vocabulary import whole_text
from endstop.server.bodies import ChatBody, CompletionBody
from endstop.server.choice_delta import ChoiceDelta, likeliest_by_text, scored_rows
from endstop.server.render import Rendered
from endstop.server.reply_format import ChoicesFormat, ReplyHead
from endstop.server.text_offsets import TextOffsets, offsets_in_text


class ChoiceState(TextOffsets):
    """What a streamed choice carries from one chunk to the next."""

    calls: int = 0


class TokenNames:
    """How logprobs name their tokens: by text, or as `token_id:N`."""

    def __init__(self, vocabulary: Checkpoint, by_id: bool) -> None:
        self._token_bytes, self._by_id = vocabulary.token_bytes, by_id

    def name(self, token: int) -> str:
        if self._by_id:
            return f"token_id:{token}"
        text = whole_text(data := self._token_bytes[token])
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data) if text is None else text

    def scored(self, columns: TokenColumns) -> list[dict[str, Any]]:
        """A chat's entry for each token."""
        token_ids = columns.token_ids
        rows = scored_rows(token_ids, columns.logprobs or [], None)
        tops = columns.top_logprobs or [{}] * len(token_ids)
        return [
            self._entry(token, row[token])
            | {"top_logprobs": [self._entry(*each) for each in top.items()]}
            for token, row, top in zip(token_ids, rows, tops, strict=True)
        ]

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = tuple(self._token_bytes[token])
        return {"token": self.name(token), "logprob": logprob, "bytes": data}


class Reply(ChoicesFormat):
    """The reply format of OpenAI's completions and chat routes."""

    def __init__(
        self,
        body: CompletionBody | ChatBody,
        rendered: Rendered,
        vocabulary: Checkpoint,
        head: ReplyHead,
    ) -> None:
        super().__init__(body, rendered.prompts)
        self.states: dict[int, ChoiceState] = {}
        self._rendered, self.body, self._vocabulary = rendered, body, vocabulary
        self.is_chat = isinstance(body, ChatBody)
        self._head = {"id": head.reply_id, "created": head.created, "model": head.model}
        self._head["object"] = "text_completion"
        self._names = TokenNames(vocabulary, bool(body.return_tokens_as_token_ids))
        self._echoes: dict[int, tuple[str, list[int]]] = {}  # by prompt
        asked = body.logprobs
        self._shows_logprobs = asked is not None and asked is not False
        # Read once, since a model's field is slow to look up, and these are needed at each token.
        self._n, self._shows_token_ids = rendered.params.n, body.return_token_ids

    def write(self, deltas: Iterable[ChoiceDelta], streamed: bool = True) -> dict[str, Any]:
        choices: list[dict[str, Any]] = []
        reply, states = self._head.copy(), self.states
        if self.is_chat:
            reply["object"] = "chat.completion.chunk" if streamed else "chat.completion"
        reply["choices"] = choices
        for delta in map(ChoiceDelta.emptied, deltas) if self._rendered.only_echoes else deltas:
            index = delta.prompt_index * self._n + delta.index
            if is_first := index not in states:
                if self._rendered.warnings and not states:
                    reply["warnings"] = self._rendered.warnings
                states[index] = ChoiceState()
            self.completion_tokens += len(delta.token_ids)
            choice = delta.choice_fields(index)
            if self.is_chat:
                self._fill_chat(choice, delta, states[index], is_first, streamed)
            else:
                choice["text"] = delta.text
                echoes = is_first and bool(self.body.echo)
                if echoes or self._shows_logprobs:
                    self._add_echo_and_logprobs(choice, delta, states[index], echoes)
            about_prompt = reply if self.is_chat else choice
            if self._shows_token_ids:
                choice["token_ids"] = delta.token_ids
                if is_first:
                    about_prompt["prompt_token_ids"] = self._rendered.prompts[delta.prompt_index]
            if delta.version_ranges_at_end is not None and self.body.return_weight_versions:
                choice["weight_versions"] = delta.version_ranges_at_end
            if delta.prompt_logprobs is not None:
                about_prompt["prompt_logprobs"] = delta.wire_prompt_logprobs()
            choices.append(choice)
        return reply

    def _add_echo_and_logprobs(
        self, choice: dict[str, Any], delta: ChoiceDelta, state: ChoiceState, echoes: bool
    ) -> None:
        token_ids = delta.token_ids
        rows: list[TopLogprobs | None] = list(self._rows(delta))
        offsets: list[int] = []
        if echoes:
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
                "tokens": list(map(self._names.name, token_ids)),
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
        if parsed.reasoning and self.body.include_reasoning is not False:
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
        if delta.finish_reason == "stop" and state.calls:
            choice["finish_reason"] = "tool_calls"
        if state.calls and getattr(self.body, "functions", None):  # OpenAI's older spelling
            if "tool_calls" in message:
                message["function_call"] = message.pop("tool_calls")[0]["function"]
            if choice["finish_reason"] == "tool_calls":
                choice["finish_reason"] = "function_call"
        if self._shows_logprobs:
            content = self._names.scored(delta.columns)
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
        given, token_ids = getattr(self.body, "prompt", None), self._rendered.prompts[number]
        given = given[number] if isinstance(given, list) else given
        given = given if self.body.truncate_prompt_tokens is None else token_ids
        text = given if isinstance(given, str) else self._vocabulary.text_of(token_ids)
        if not self._shows_logprobs:
            return text, []
        if isinstance(given, str):
            return text, offsets_in_text(self._vocabulary, text, token_ids)
        return text, TextOffsets().advance(map(self._bytes, token_ids))

    def _by_name(self, row: TopLogprobs) -> dict[str, float]:
        return likeliest_by_text((self._names.name(token), value) for token, value in row.items())

    def _bytes(self, token: int) -> bytes:
        return self._vocabulary.token_bytes[token]

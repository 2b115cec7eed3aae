"""From pieces to the generate route's replies, in vLLM's format."""

from collections.abc import Iterable
from typing import Any

from endstop.contract.params import SamplingParams
from endstop.server.bodies import GenerateBody
from endstop.server.pieces import Piece, scored_rows, usage, wire_prompt_logprobs


class TokenReply:
    def __init__(
        self, body: GenerateBody, params: SamplingParams, model: str, reply_id: str, created: int
    ) -> None:
        self._body, self._has_stops, self._tokens = body, bool(params.stop), 0
        self._head = {"request_id": reply_id, "model": model, "created": created}

    def whole(self, pieces: Iterable[Piece]) -> dict[str, Any]:
        reply = self.chunk(pieces)
        return reply | {"usage": self.usage_chunk()["usage"]}

    def chunk(self, pieces: Iterable[Piece]) -> dict[str, Any]:
        choices: list[dict[str, Any]] = []
        reply = self._head | {
            "output_mode": self._body.output_mode,
            "usage": None,
            "choices": choices,
        }
        if self._body.return_token_ids and not self._tokens:
            reply["prompt_token_ids"] = self._body.token_ids
        for piece in pieces:
            self._tokens += len(piece.token_ids)
            choices.append(self._choice(piece))
            if piece.prompt_logprobs is not None:
                reply["prompt_logprobs"] = wire_prompt_logprobs(piece.prompt_logprobs)
        return reply

    def usage_chunk(self) -> dict[str, Any]:
        return self.chunk([]) | {"usage": usage(len(self._body.token_ids), self._tokens)}

    def _choice(self, piece: Piece) -> dict[str, Any]:
        choice = {
            "index": piece.index,
            "token_ids": piece.token_ids,
            "logprobs": None,
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
            **piece.details,
        }
        if self._has_stops:
            choice["output_text"] = piece.text
        if self._body.output_mode == "text":
            choice["text"] = piece.text
        if piece.logprobs is not None:
            rows = scored_rows(piece.token_ids, piece.logprobs, piece.top_logprobs)
            content = [
                {
                    "token_id": token,
                    "logprob": row[token],
                    "top_logprobs": [{"token_id": t, "logprob": value} for t, value in row.items()],
                }
                for token, row in zip(piece.token_ids, rows, strict=True)
            ]
            choice["logprobs"] = {"content": content}
        return choice

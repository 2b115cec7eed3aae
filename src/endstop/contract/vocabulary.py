"""What the contract needs to know of a checkpoint's tokens."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from endstop.contract.markers import Markers
from endstop.contract.params import SamplingParams


class Vocabulary:
    """Each token's bytes, which tokens are special, and which are the checkpoint's EOS."""

    def __init__(
        self,
        token_bytes: Sequence[bytes],
        special_token_ids: Iterable[int],
        eos_token_ids: Iterable[int],
    ) -> None:
        self.token_bytes = token_bytes
        self.special_token_ids = frozenset(special_token_ids)
        self.eos_token_ids = frozenset(eos_token_ids)
        self.vocab_size = len(token_bytes)
        # The text of each ordinary token that is made of whole characters.
        self.plain_texts = {
            token: text
            for token, data in enumerate(token_bytes)
            if (text := whole_text(data)) is not None and token not in self.special_token_ids
        }

    @property
    def markers(self) -> Markers:
        """`<think>` and `</think>`, as text. A checkpoint has those of its chat format."""
        return self._default_markers

    @cached_property
    def _default_markers(self) -> Markers:
        return Markers(self.token_bytes, self.special_token_ids)

    def text_of(self, token_ids: Iterable[int]) -> str:
        """With special tokens shown, and nothing cut."""
        return self.bytes_of(token_ids).decode(errors="replace")

    def bytes_of(self, token_ids: Iterable[int]) -> bytes:
        return b"".join([self.token_bytes[token] for token in token_ids])

    def stop_set(self, params: SamplingParams) -> frozenset[int]:
        """The ids that `min_tokens` bans and that a satisfied grammar allows."""
        own = frozenset(params.stop_token_ids)
        return own if params.ignore_eos else own | self.eos_token_ids

    def ending_ids(self, params: SamplingParams) -> frozenset[int]:
        """The ids that end a sequence. A finished grammar ends on EOS even under `ignore_eos`."""
        stop_set = self.stop_set(params)
        return stop_set | self.eos_token_ids if params.constraint else stop_set


def whole_text(data: bytes) -> str | None:
    """The text of bytes that are valid UTF-8 on their own."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None

"""`text_offset`: where each token begins in a choice's text, counted in characters."""

import codecs
from collections.abc import Iterable
from itertools import accumulate

from pydantic import BaseModel, ConfigDict

from endstop.checkpoint import Checkpoint


class TextOffsets(BaseModel):
    """The place reached in one choice's text. The tokens of one character share its offset."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    text_offset: int = 0
    unfinished: bytes = b""  # the start of a character

    def advance(self, token_bytes: Iterable[bytes]) -> list[int]:
        offsets = []
        for data in token_bytes:
            through_first_byte = (self.unfinished + data[:1]).decode(errors="replace")
            offsets.append(self.text_offset + max(0, len(through_first_byte) - 1))
            data = self.unfinished + data
            text, used = codecs.utf_8_decode(data, "replace", False)
            self.text_offset, self.unfinished = self.text_offset + len(text), data[used:]
        return offsets


def offsets_in_text(checkpoint: Checkpoint, text: str, token_ids: list[int]) -> list[int]:
    """For a prompt given as text, which its tokens may not spell: a BOS, or a space put first."""
    if not checkpoint.tokenizer.is_fast:  # only a fast tokenizer has offsets
        offsets = TextOffsets().advance(checkpoint.token_bytes[token] for token in token_ids)
        added = max(0, checkpoint.text_of(token_ids).find(text))
        return [min(len(text), max(0, offset - added)) for offset in offsets]
    for adds_special_tokens in (True, False):
        encoding = checkpoint.tokenizer(text, add_special_tokens=adds_special_tokens, verbose=False)
        if encoding["input_ids"] == token_ids:
            break
    spans = encoding.encodings[0].offsets
    # Some tokenizers leave a token's leading space out of its span, and an added EOS has no span.
    reached = accumulate((end for _, end in spans), max, initial=0)
    return [min(start, at) if end else at for (start, end), at in zip(spans, reached, strict=False)]

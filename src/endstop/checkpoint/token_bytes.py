"""Each token's bytes, worked out from its spelling and checked against the tokenizer."""

import re
from typing import Any

from endstop.contract.errors import CheckpointError
from endstop.contract.vocabulary import whole_text

# Byte-level BPE writes printable Latin-1 bytes as themselves, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")
# Most vocabularies split these, which covers the tokens that are only part of a character.
_RARE_CHARACTERS = "x é÷ 畍界 🦩𝔘 ᚠ"


def byte_level_piece(data: bytes) -> str:
    """How a byte-level vocabulary spells these bytes."""
    spelling = {byte: character for character, byte in _BYTE_OF.items()}
    return "".join(spelling[byte] for byte in data)


def _byte_level(piece: str) -> bytes:
    try:
        return bytes([_BYTE_OF[character] for character in piece])
    except KeyError:
        return piece.encode()


def _sentencepiece(piece: str) -> bytes:
    return piece.replace("▁", " ").encode()


def _sentencepiece_with_fallback(piece: str) -> bytes:
    byte = _FALLBACK_BYTE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else _sentencepiece(piece)


_SPELLINGS = (_byte_level, _sentencepiece_with_fallback, _sentencepiece)


def special_token_ids(tokenizer: Any) -> set[int]:
    flagged = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    return flagged | set(tokenizer.all_special_ids)


def read_token_bytes(tokenizer: Any, vocab_size: int) -> list[bytes]:
    """Bytes by token id. Ids that only pad the model's embedding have none."""
    pieces = {token: piece for piece, token in tokenizer.get_vocab().items()}
    special = special_token_ids(tokenizer)
    added = special | set(tokenizer.added_tokens_decoder)
    for spelling in _SPELLINGS:
        table = [b""] * max(vocab_size, max(pieces) + 1)
        for token, piece in pieces.items():
            # Added tokens are stored as text, but SentencePiece's may still spell a space as ▁.
            literal = token in special or (token in added and spelling is _byte_level)
            table[token] = piece.encode() if literal else spelling(piece)
        if _decodes_alike(tokenizer, table, added):
            return table
    raise CheckpointError(
        f"{type(tokenizer).__name__} decodes tokens neither as byte-level BPE nor as "
        "SentencePiece does, so its tokens have no fixed bytes to match stop strings against."
    )


def _decodes_alike(tokenizer: Any, table: list[bytes], added: set[int]) -> bool:
    whole = [token for token, data in enumerate(table) if whole_text(data) and token not in added]
    split = tokenizer.encode(_RARE_CHARACTERS, add_special_tokens=False)
    # A word goes first, because a decoder may strip the leading space of a text.
    first = [token for token in whole if table[token].isalnum()][:1]
    token_ids = first + whole + [token for token in split if token not in added]
    decoded = tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
    return bool(decoded == b"".join([table[t] for t in token_ids]).decode(errors="replace"))

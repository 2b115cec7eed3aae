"""Writes the probe checkpoint, with a tokenizer of its own or a user's."""

import json
import os
from pathlib import Path

from endstop.checkpoint import Checkpoint
from endstop.checkpoint.token_bytes import byte_level_piece
from endstop.diagnose.probe import write_model

# config.json declares only the first. So it is with many chat models, and some engines' grammars
# then cannot end on the second.
CONFIG_EOS, CHAT_EOS, OTHER_SPECIAL = "<|endoftext|>", "<|im_end|>", "<|tool|>"

_VOCAB_SIZE = 512
_WORDS = [
    *("</", "answer", ">\n", "next", "9<", "/ans", "wer", "why", "?\n", "planet", "pqrs", ".\n\n"),
    *("ab", " ÷", " 2", "uno", " dos", "\ntres", "a ", "hi", "junk", "ST", "OP", "EN", "END"),
    *("a.*", "one", " two", " three", " four", " five", "yes", "no", "12", "true", "false"),
]
_SPLIT_CHARACTER = "界".encode()[:2]
_CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_probe(folder: str | os.PathLike[str], source: Checkpoint | None = None) -> Path:
    path = Path(folder)
    path.mkdir(parents=True, exist_ok=True)
    if source is None:
        write_model(path, _VOCAB_SIZE, _write_tokenizer(path))
        return path
    source.tokenizer.save_pretrained(path)
    if source.generation_config:
        (path / "generation_config.json").write_text(json.dumps(source.generation_config))
    in_config = [t for t, files in source.eos_sources.items() if files[0].startswith("config.json")]
    eos_token_id = in_config[0] if len(in_config) == 1 else in_config or None
    write_model(path, source.model_vocab_size, eos_token_id, source.trust_remote_code)
    return path


def _write_tokenizer(folder: Path) -> int:
    """Returns the id of `CONFIG_EOS`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # Specials take even ids, so that the next best token to each is ordinary text.
    specials = [CONFIG_EOS, CHAT_EOS, OTHER_SPECIAL, "<|im_start|>"]
    pieces = [byte_level_piece(bytes([byte])) for byte in range(256)]
    merges: list[tuple[str, str]] = []
    filler = (
        f"{letter}{digit}".encode() for letter in "QVWXYZqvwxyzJKjkLMlm" for digit in range(10)
    )
    spare = [byte_level_piece(next(filler)) for _ in specials]
    for special, ordinary in zip(specials, spare, strict=True):
        pieces += [special, ordinary]
        merges.append((ordinary[0], ordinary[1]))
    for word in [*map(str.encode, _WORDS), _SPLIT_CHARACTER, *filler]:
        piece = byte_level_piece(word)
        for length in range(2, len(piece) + 1):
            if piece[:length] not in pieces and len(pieces) < _VOCAB_SIZE:
                pieces.append(piece[:length])
                merges.append((piece[: length - 1], piece[length - 1]))
    assert len(pieces) == _VOCAB_SIZE

    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": CHAT_EOS,
        "clean_up_tokenization_spaces": False,
        "chat_template": _CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
    return pieces.index(CONFIG_EOS)

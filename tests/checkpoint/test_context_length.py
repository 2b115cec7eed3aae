import copy
import random

import pytest
from tokenizers import AddedToken

from endstop import Checkpoint, ContextLengthError
from tests.support.models import byte_tokenizer

PARTS = ["word ", " ", "\n", "=", "界", "🦩", "\0", "<|im_end|>", "<left>", "<right>", "7"]


@pytest.fixture(scope="module")
def checkpoints(smol_checkpoint, llama_style, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("strips"), byte_tokenizer()
    tokenizer.add_tokens([AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)])
    tokenizer.save_pretrained(folder)
    return smol_checkpoint, llama_style, *map(Checkpoint.load, [folder, "google-t5/t5-small"])


def test_a_text_is_refused_just_when_its_whole_tokens_leave_no_room(checkpoints):
    rng = random.Random(0)
    texts = ["a" + " " * 20_000 + "<left>", "<right>" + " " * 20_000 + "a", "=" * 30_000]
    texts += ["".join(p * rng.choice([1, 3000]) for p in rng.choices(PARTS, k=4)) for _ in range(8)]
    for checkpoint in checkpoints:
        for text in texts:
            whole = checkpoint.render("a" + text)
            assert checkpoint.render("a" + text, len(whole) + 1) == whole
            for context_length in (len(whole), len(whole) // 5):
                with pytest.raises(ContextLengthError):
                    checkpoint.render("a" + text, context_length)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, 1024),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.5}}, 640),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2}}, 512),
        (
            {"rope_scaling": {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64}},
            512,
        ),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, 256),
        ({"rope_scaling": {"rope_type": "linear", "factor": None}}, 256),
        ({"rope_scaling": {"rope_type": "linear", "factor": 8}, "model_type": "gemma3_text"}, 256),
    ],
)
def test_rope_scaling_lengthens_the_context(byte_checkpoint, config, expected):
    checkpoint = copy.copy(byte_checkpoint)
    checkpoint._text_config = byte_checkpoint.config | config
    assert checkpoint.context_length == expected

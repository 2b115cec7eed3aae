import json
import random

import pytest
from tokenizers import Tokenizer, decoders
from tokenizers.models import WordPiece
from transformers import PreTrainedTokenizerFast

from endstop import Checkpoint, CheckpointError, PromptError, Request, StopMatcher
from tests.support.models import GPT2, SMOL, byte_tokenizer


def text_of(checkpoint, token_ids):
    matcher = StopMatcher(checkpoint, {"ignore_eos": True, "skip_special_tokens": False})
    return matcher.feed(token_ids) + matcher.abort()


@pytest.mark.parametrize("model", [SMOL, GPT2, "google-t5/t5-small", "llama_style"])
def test_text_is_what_the_tokenizer_decodes(model, llama_style, pinned_smol):
    checkpoint = llama_style if model == "llama_style" else Checkpoint.load(model)
    first = checkpoint.encode("x")
    ordinary, rng = list(checkpoint.plain_texts), random.Random(0)
    samples = [rng.choices(ordinary, k=20) for _ in range(200)]
    samples.append(checkpoint.encode("the é 界 🦩\n\ttab  two , spaces ."))
    for token_ids in samples:
        decoded = checkpoint.tokenizer.decode(first + token_ids, clean_up_tokenization_spaces=False)
        assert "x" + text_of(checkpoint, token_ids) == decoded


def test_a_first_token_keeps_its_leading_space(llama_style):
    t5 = Checkpoint.load("google-t5/t5-small")
    assert text_of(t5, t5.encode("Hello world")) == " Hello world"
    assert text_of(llama_style, llama_style.encode("the 界")) == " the 界"
    assert llama_style.token_bytes[3 + 0xE7] == b"\xe7"


def test_ids_that_only_pad_the_embedding_have_no_bytes(byte_checkpoint):
    assert byte_checkpoint.token_bytes[257:] == [b"<|tool|>", *[b""] * 6]


def test_an_added_token_need_not_be_special(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think é>"])
    tokenizer.save_pretrained(tmp_path)
    assert StopMatcher(Checkpoint.load(tmp_path)).feed([258, 257]) == "<think é>"


def test_a_tokenizer_with_no_fixed_bytes_is_refused(tmp_path):
    backend = Tokenizer(WordPiece({"[UNK]": 0, "a": 1, "##b": 2, "c": 3}))
    backend.decoder = decoders.WordPiece()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="no fixed bytes"):
        Checkpoint.load(tmp_path)


@pytest.mark.parametrize("prompt", ["hi", "<s>hi", [{"role": "user", "content": "hi"}]])
def test_there_is_one_bos(llama_style, prompt):
    token_ids = llama_style.render(prompt)
    assert (token_ids[0], token_ids.count(1)) == (1, 1)


def test_tools_arguments_and_openai_shapes_reach_the_template(llama_style):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"x": 42}'}}
    request = Request(
        [
            {"role": "user", "content": [{"type": "text", "text": "hi"}]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
        ],
        tools=[{"type": "function", "function": {"name": "add"}}],
        chat_template_kwargs={"enable_thinking": True},
    )
    assert text_of(llama_style, llama_style.render(request)) == "<s> add;hi42think:"


def test_tools_that_the_template_ignores_warn(smol_checkpoint):
    with pytest.warns(UserWarning, match="does not show tools"):
        smol_checkpoint.render(Request([{"role": "user", "content": "a"}], tools=[{"type": "x"}]))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ([1, 264], "id 264 is outside"),
        ([-1], "id -1 is outside"),
        ([1.5], "whole number"),
        (None, "A prompt is text"),
        ("\ud800", "surrogate"),
        ([{"content": "a"}], "'role'"),
        ([{"role": "user", "text": "a"}], "no 'content'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "not text"),
        (Request("a", tools=[{}]), "chat messages"),
        (
            Request([{"role": "user", "content": ""}], chat_template_kwargs={"tokenize": 1}),
            "tokenize",
        ),
    ],
)
def test_bad_prompts(byte_checkpoint, prompt, message):
    with pytest.raises(PromptError, match=message):
        byte_checkpoint.render(prompt)


def test_folders_that_hold_no_checkpoint(tmp_path):
    with pytest.raises(CheckpointError, match="no folder"):
        Checkpoint.load(tmp_path / "missing")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(CheckpointError, match="tokenizer"):
        Checkpoint.load(tmp_path)


def test_remote_code_runs_only_on_request(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    mark = tmp_path / "ran"
    (tmp_path / "custom.py").write_text(
        f"open({str(mark)!r}, 'w').close()\n"
        "from transformers import PreTrainedTokenizerFast\n"
        "class Custom(PreTrainedTokenizerFast): pass\n"
    )
    config = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": [None, "custom.Custom"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="trust_remote_code"):
        Checkpoint.load(tmp_path)
    assert not mark.exists()
    assert Checkpoint.load(tmp_path, trust_remote_code=True).encode("a") == [97]
    assert mark.exists()

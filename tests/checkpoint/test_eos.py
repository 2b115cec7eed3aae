import json

import pytest

from endstop import LLM, Checkpoint, CheckpointError
from tests.support.models import byte_tokenizer, save_tiny

A, B, C, D = 256, 257, 258, 259


def write(folder, config, generation=None, eos_token="<a>", special=("<a>", "<b>", "<c>", "<d>")):
    byte_tokenizer(special).save_pretrained(folder)
    tokenizer_config = json.loads((folder / "tokenizer_config.json").read_text())
    files = {"tokenizer_config": tokenizer_config | {"eos_token": eos_token}, "config": config}
    for name, content in (files | {"generation_config": generation}).items():
        if content is not None:
            (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("config", "generation", "eos_token", "expected"),
    [
        pytest.param({"eos_token_id": A}, {"eos_token_id": [A, B]}, "<a>", {A, B}, id="Llama 3"),
        pytest.param({"eos_token_id": B}, {"eos_token_id": [B, A]}, "<b>", {A, B}, id="Qwen"),
        pytest.param({}, {"eos_token_id": [A, C]}, "<a>", {A, C}, id="Gemma 3"),
        pytest.param({"eos_token_id": [A, B, C]}, None, "<a>", {A, B, C}, id="GLM"),
        pytest.param({"eos_token_id": A}, {"eos_token_id": B}, "<a>", {A, B}, id="Kimi K2"),
        pytest.param({"text_config": {"eos_token_id": A}}, None, "<c>", {A, C}, id="Qwen3.5"),
        pytest.param(
            {"eos_token_id": [A, B], "text_config": {"eos_token_id": A}},
            {"eos_token_id": [A, B, D]},
            "<a>",
            {A, B, D},
            id="Gemma 4",
        ),
        pytest.param(
            {"eos_token_id": None},
            None,
            {"__type": "AddedToken", "content": "<b>"},
            {B},
            id="DeepSeek",
        ),
        pytest.param({"eos_token_id": 0}, None, "<a>", {0, A}, id="id 0"),
    ],
)
def test_the_union_of_real_layouts(tmp_path, config, generation, eos_token, expected):
    assert Checkpoint.load(write(tmp_path, config, generation, eos_token)).eos_token_ids == expected


def test_each_id_has_its_sources(tmp_path):
    config = {"eos_token_id": A, "text_config": {"eos_token_id": [B]}}
    write(tmp_path, config, {"eos_token_id": [A, A]}, special=("<a>", "<b>", "<|eom_id|>"))
    assert Checkpoint.load(tmp_path).eos_sources == {
        A: ("config.json", "generation_config.json", "tokenizer"),
        B: ("config.json text_config",),
        C: ("added token <|eom_id|>",),
    }


def test_a_bad_declaration_names_its_file(tmp_path):
    with pytest.raises(CheckpointError, match=r"generation_config\.json"):
        Checkpoint.load(write(tmp_path, {}, {"eos_token_id": "</s>"}))


def test_sampling_values_apply_only_on_request(tmp_path):
    save_tiny(tmp_path, "llama")
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "do_sample": true}')

    def distinct_samples(**options):
        with LLM(tmp_path, **options) as llm:
            return len({tuple(c.token_ids) for c in llm.generate("a", n=4, max_tokens=8, seed=0)})

    assert (distinct_samples(), distinct_samples(checkpoint_defaults=True)) == (4, 1)

import pytest

from endstop import LLM, ConfigError, SamplingParams, load_config

BASE = """
budget: 64
unset: ${oc.env:ENDSTOP_NO_SUCH_VARIABLE}
missing: ???
loss: {temperature: 9}
shared: &shared {top_p: 0.9}
policy:
  model_name: some/model
  generation:
    <<: *shared
    backend: vllm
    max_new_tokens: ${mul:${budget},${div:4,2}}
    temperature: 1.0
    top_k: null
    val_temperature: ${.temperature}
    val_top_k: ${.top_k}
    stop_strings: [a, b]
    stop_token_ids: null
    port_range_low: ${unset}
    vllm_cfg: {max_model_len: "${add:${...max_len},1}", logprobs_mode: processed_logprobs, x: 1}
    sglang_cfg: {context_length: 77}
  max_len: 99
"""


def load(folder, text, name="config.yaml", encoding="utf-8", **others):
    for other, content in others.items():
        (folder / f"{other}.yaml").write_text(content)
    (folder / name).write_text(text, encoding=encoding, newline="")
    return load_config(folder / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", 'model: m\r\nmin_p: 1e-3\r\nstop: ["é\\n", "${x}"]\r\nchoice: [yes, no]'),
        ("a.JSON", '{"model":"m","min_p":0.001,"stop":["é\\n","${x}"],"choice":["yes","no"]}'),
        ("a.toml", 'model="m"\nmin_p=1e-3\nstop_strings=["é\\n","${x}"]\nchoice=["yes","no"]'),
    ],
)
def test_flat_files(tmp_path, name, text, encoding):
    config = load(tmp_path, text, name, encoding)
    assert (config.backend, config.model) == ("local", "m")
    expected = SamplingParams(min_p=0.001, stop=["é\n", "${x}"], choice=["yes", "no"])
    assert config.params == config.validation_params == expected


def test_nemo_rl_values_are_read_by_path_and_only_as_needed(tmp_path):
    config = load(tmp_path, BASE)
    assert (config.backend, config.model, config.max_model_len) == ("vllm", "some/model", 100)
    assert config.params == SamplingParams(
        max_tokens=128, temperature=1, top_p=0.9, stop=["a", "b"], logprobs_mode="processed"
    )
    assert config.ignored_keys == ("port_range_low", "sglang_cfg", "vllm_cfg.x")


def test_children_beat_later_parents_which_beat_earlier_ones(tmp_path):
    config = load(
        tmp_path,
        "defaults: [base.yaml, other.yaml]\nbudget: 5\n"
        "policy: {generation: {temperature: 0.5, stop_strings: [c], top_k: 4, val_top_k: null}}",
        base=BASE,
        other="policy: {generation: {backend: sglang, temperature: 0.1, val_top_p: 0.3}}",
    )
    assert (config.backend, config.max_model_len) == ("sglang", 77)
    training = {"max_tokens": 10, "temperature": 0.5, "top_p": 0.9, "stop": "c", "top_k": 4}
    assert config.params == SamplingParams(**training)
    assert config.validation_params == SamplingParams(**training | {"top_p": 0.3, "top_k": -1})


def test_override_replaces_a_top_level_section(tmp_path):
    text = (
        "defaults: base.yaml\npolicy: {_override_: true, generation: {backend: trtllm, top_k: 0}}"
    )
    config = load(tmp_path, text, base=BASE)
    assert (config.model, config.params) == (None, SamplingParams(top_k=0))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stop_string: a", "Did you mean 'stop_strings'"),
        ("generation: {stop_string: a}", "Did you mean 'stop_strings'"),
        ("generation: {val_temprature: 1}", "Did you mean 'val_temperature'"),
        ("generation: {val_top_p: 2}", r"val_\* values, top_p"),
        ("generation: {top_k: '${nowhere}'}", r"generation\.top_k.*nowhere"),
        ("generation:\n  top_k: ???", r"generation\.top_k"),
        ("generation: {backend: vllm.}", "Did you mean 'vllm'"),
        ("policy: {model_name: m}", "no generation block"),
        ("defaults: config.yaml", "inherits from itself"),
        ("defaults: gone.yaml", r"gone\.yaml"),
        ("defaults: [{db: mysql}]", "file paths"),
        ("top_k: 1\ntop_k: 2", "duplicate key"),
        ("top_k: -2", "top_k"),
        ("model: [a]", "model should be a valid string"),
        ("a: [", "line 1"),
        ("- a", "keys and values"),
        ("", "empty"),
        ("stop: &a [*a, *a]", "refers to itself"),
        ("stop: !!python/object/apply:os.getcwd []", "constructor"),
    ],
)
def test_bad_files_name_their_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, text)


def test_a_nemo_rl_config_runs_on_another_backend(tmp_path, tiny_folder):
    load(tmp_path, BASE)
    with LLM.from_config(tmp_path / "config.yaml", backend="local", model=tiny_folder) as llm:
        stopped, long = llm.generate(["x"], regex="xyb") + llm.generate(
            ["x"], regex="x+", min_tokens=99
        )
    assert (stopped.text, stopped.logprobs_mode, len(long.token_ids)) == ("xy", "processed", 99)

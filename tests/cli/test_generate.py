import json

import pytest

from endstop import Request, SamplingParams
from endstop.contract.params import SETTING_SPELLINGS


def write_rows(path, *rows):
    path.write_text("".join(f"{r if isinstance(r, str) else json.dumps(r)}\n" for r in rows))
    return path


def test_a_prompt_streams_and_says_why_it_ended(endstop, tiny_folder):
    done = endstop("generate", tiny_folder, "--prompt", "x", "--choice", r"a\nb", "--stop", r"\n")
    assert (done.status, done.out) == (0, "a\n")
    assert r"stop: the string '\n'" in done.err


def test_a_chat_with_flags_of_every_kind(endstop, tiny_folder, tiny):
    flags = "--seed 3 -n 2 --max-new-tokens 9 --top-k -1 --temperature 0.5 --stop-token-ids 1,2"
    done = endstop(
        *("generate", tiny_folder, "--system", "s", "--chat", "u", "--json", *flags.split()),
        *("--logit-bias", '{"97": 5}', "--no-skip-special-tokens", "--option", "runner=native"),
    )
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
    params = SamplingParams(n=2, max_tokens=9, temperature=0.5, stop_token_ids=[1, 2])
    expected = tiny.generate(Request(chat, params, seed=3, logit_bias={97: 5}))
    assert [record["token_ids"] for record in done.records] == [c.token_ids for c in expected]


def test_every_setting_has_a_flag(endstop):
    flags = endstop("generate", "--help").out.replace(",", " ").split()
    assert {f"--{name.replace('_', '-')}" for name in SETTING_SPELLINGS} <= set(flags)


def test_model_text_cannot_drive_the_terminal(endstop, tiny_folder):
    done = endstop("generate", tiny_folder, "--prompt", "x", "--choice", r"\x1b[2J[bold]")
    assert done.out == "\\x1b[2J[bold]\n"


def test_a_file_keeps_its_order_columns_and_good_rows(endstop, tiny_folder, tmp_path):
    source = write_rows(
        tmp_path / "in.jsonl",
        {"id": "slow", "prompt": "x", "regex": "a{40}", "gold": [1], "text": "mine"},
        "{broken",
        {"prompt_token_ids": [1], "choice": ["abcd"], "stop": "b", "n": 2},
        {"prompt": "x", "top_k": -5},
        {"messages": [{"role": "user", "content": "x"}], "choice": ["abcd"], "max_token": 1},
    )
    output = tmp_path / "new" / "out.jsonl"
    done = endstop("generate", tiny_folder, "--input", source, "--output", output, "--stop", "d")
    records = list(map(json.loads, output.read_text().splitlines()))
    assert [(r["id"], r["request_index"], r["index"], r["text"]) for r in records] == [
        ("slow", 0, 0, "a" * 40),
        (2, 2, 0, "a"),
        (2, 2, 1, "a"),
        (4, 4, 0, "abc"),
    ]
    assert [records[0][key] for key in ("gold", "input_text", "format_version")] == [[1], "mine", 1]
    assert done.status == 1
    for part in ("line 2: ", "line 4: top_k", "2 failed", "4 stop", "tokens/s", "'max_tokens'?"):
        assert part in done.err


def test_a_jobs_seed_is_mixed_with_the_row_number(endstop, tiny_folder, tiny, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", {"prompt": "a"}, "bad", {"prompt": "a"})
    (tmp_path / "config.toml").write_text(f'model = "{tiny_folder}"\nseed = 4\nmax_tokens = 8')
    expected = [c.token_ids for c in tiny.generate(["a"] * 3, seed=4, max_tokens=8)[::2]]
    for flags in (
        [tiny_folder, "--seed=4", "--max-tokens=8"],
        ["--config", tmp_path / "config.toml"],
    ):
        done = endstop("generate", "--input", source, *flags)
        assert [record["token_ids"] for record in done.records] == expected


def test_nothing_is_overwritten_unasked(endstop, tiny_folder, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", {"prompt": "a", "max_tokens": 1})
    output = write_rows(tmp_path / "out.jsonl", "precious")
    command = ("generate", tiny_folder, "--input", source, "--output")
    assert endstop(*command, output).status == endstop(*command, source, "--overwrite").status == 2
    assert output.read_text() == "precious\n"
    assert endstop(*command, output, "--overwrite").status == 0
    assert json.loads(output.read_text())["prompt_token_ids"] == [97]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "exactly one of --prompt"),
        (["--prompt", "a", "--top-p", "2"], "top_p"),
        (["--prompt", "a", "--logit-bias", "{"], "--logit-bias"),
        (["--prompt", "a", "--grammar", "@gone.ebnf"], "gone.ebnf"),
        (["--prompt", "a", "--regex", "("], "regex cannot be compiled"),
        (["--prompt", "a" * 300], "context length of 256"),
        (["--input", "gone.jsonl"], "gone.jsonl"),
    ],
)
def test_mistakes_get_one_line_and_status_two(endstop, tiny_folder, arguments, message):
    done = endstop("generate", tiny_folder, *arguments)
    assert (done.status, done.out) == (2, "")
    assert message in done.err.splitlines()[-1]


def test_control_tokens_in_messages_can_stay_text(endstop, tiny_folder, tiny, tmp_path):
    eos = tiny.checkpoint.tokenizer.eos_token
    source = write_rows(tmp_path / "in.jsonl", {"messages": [{"role": "user", "content": eos}]})
    common = ("generate", tiny_folder, "--max-tokens", 1, "--json")
    for given in (("--chat", eos), ("--input", source)):
        runs = [endstop(*common, *given, *flag) for flag in ([], ["--escape-control-tokens"])]
        plain, escaped = (run.records[0]["prompt_token_ids"] for run in runs)
        token = tiny.checkpoint.tokenizer.eos_token_id
        assert plain.count(token) == escaped.count(token) + 1
        assert tiny.checkpoint.text_of(plain) == tiny.checkpoint.text_of(escaped)
    job = (*common, "--input", source, "--output", tmp_path / "out.jsonl")
    assert endstop(*job).status == 0
    assert "other settings" in endstop(*job, "--escape-control-tokens").err


def test_a_row_or_a_flag_forces_a_call(endstop, tiny_folder, tmp_path):
    tools, chat = [{"name": "f"}], [{"role": "user", "content": "u"}]
    row = {"messages": chat, "tools": tools}
    rows = [row | {"Tool Choice": "Required "}, row, {"prompt": "x", "tool_choice": "a hammer"}]
    source, common = write_rows(tmp_path / "in.jsonl", *rows), ("--max-tokens", 60, "--json")
    forced, free, other = endstop("generate", tiny_folder, "--input", source, *common).records
    flags = ("--chat", "u", "--tools", json.dumps(tools), "--tool-choice", "required")
    [by_flag] = endstop("generate", tiny_folder, *flags, *common).records
    assert all('"f"' in each["text"] for each in (forced, by_flag))
    assert (free["grammar_complete"], other["grammar_complete"]) == (None, None)
    assert (forced["Tool Choice"], other["tool_choice"]) == ("Required ", "a hammer")

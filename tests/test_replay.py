"""Kept sets and routed experts, from the embedded engine to where a trainer reads them."""

import base64
import json
import pickle

import numpy as np
import pytest
from pyarrow import parquet

from endstop import (
    LLM,
    ApproximateWarning,
    Completion,
    Conversation,
    KeptSets,
    RefusedError,
    SettingError,
)
from tests.support import models
from tests.support.replay import check_kept_sets, check_routed_experts, check_sequence
from tests.support.served import served

PROCESSED = {"logprobs": 0, "logprobs_mode": "processed", "return_kept_sets": True}
BOTH = PROCESSED | {"return_routed_experts": True, "top_p": 0.8, "ignore_eos": True}
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def moe_folder(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe", mlp_only_layers=[0])


@pytest.fixture(scope="module")
def plain(moe_folder):
    return models.plain_model(moe_folder)


@pytest.fixture(scope="module")
def moe(moe_folder):
    with LLM(moe_folder, params=BOTH) as llm:
        yield llm


def decoded(stored):
    """As docs/formats.md says to."""
    return np.frombuffer(base64.b64decode(stored["data"]), "<i2").reshape(stored["shape"])


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.9},
        {"top_k": 7, "top_p": 0.6, "temperature": 1.7},
        {"min_p": 0.2, "temperature": 0.6},
        {"regex": "[a-f]{9}"},
        {"greedy": True, "bad_words": ["a"], "min_tokens": 9},
        {"temperature": 0.8},
    ],
)
def test_normalising_over_the_kept_sets_gives_the_processed_logprobs(tiny, tiny_folder, settings):
    [done] = tiny.generate("abc", seed=1, max_tokens=30, **PROCESSED, **settings)
    check_kept_sets(models.plain_model(tiny_folder), done)
    assert any(done.kept_sets.counts) == (len(settings) > 1 or "temperature" not in settings)
    [raw] = tiny.generate("abc", seed=1, max_tokens=30, return_sampling_mask=True, **settings)
    assert (raw.token_ids, raw.kept_sets) == (done.token_ids, done.kept_sets)


def test_kept_sets_of_a_real_model_and_their_bound(smol):
    [done] = smol.generate("Once upon a time", top_p=0.95, seed=0, max_tokens=24, **PROCESSED)
    check_kept_sets(models.plain_model(models.smol_folder()), done)
    with pytest.warns(ApproximateWarning, match="over 16,384 ids"):
        [flat] = smol.generate("Once", temperature=9, top_p=0.9, max_tokens=2, **PROCESSED)
    assert (flat.kept_sets, flat.approximate) == (([], [0, 0]), ["return_kept_sets"])


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss", "deepseek_v3", "qwen2_moe"])
def test_routed_experts_equal_a_plain_forward(architecture, tmp_path):
    """Under chunked prefill, preemption, and a prefix that a request which did not ask made."""
    prompts = [list(range(40)), list(range(40)), [7], list(range(90, 110))]
    options = {"max_batch_tokens": 20, "max_model_len": 64, "max_sequences": 2}
    with LLM(models.save_tiny(tmp_path, architecture), **options) as llm:
        llm.generate(prompts[0], max_tokens=1)
        for done in llm.generate(prompts, max_tokens=18, seed=0, **BOTH):
            check_routed_experts(models.plain_model(tmp_path), done)


def test_both_are_cut_and_joined_with_the_ids(moe, moe_folder, plain):
    [whole] = moe.generate("abab" * 3, max_tokens=60, seed=0)
    stop = bytes(token for token in whole.token_ids[9:] if token < 128)[:1].decode()
    [cut] = moe.generate("abab" * 3, max_tokens=60, seed=0, stop=stop)
    assert cut.stop_reason == stop
    with moe.stream("abab" * 3, max_tokens=200, seed=0) as stream:
        next(stream)
        [aborted] = stream.close()
    stored = Completion(**json.loads(json.dumps(aborted.to_dict())))
    resumed = [
        moe.resume(stored, {"max_tokens": 200}),
        moe.resume(pickle.loads(pickle.dumps(aborted))),
    ]
    [closed] = moe.generate("<think>", thinking_budget=3, max_tokens=20, seed=0)
    assert closed.inserted
    assert not any(closed.kept_sets.counts[position] for position in closed.inserted)
    with LLM(moe_folder, params=BOTH, draft=moe_folder) as drafting:
        [drafted] = drafting.generate("abab" * 3, max_tokens=60, seed=0, stop=stop)
    for done in [whole, cut, aborted, *resumed, closed, drafted]:
        check_kept_sets(plain, done)
        check_routed_experts(plain, done)


def test_resuming_a_completion_that_has_other_replay_data_than_is_asked_for(moe, plain):
    with moe.stream("abab", max_tokens=200, seed=0) as stream:
        next(stream)
        [aborted] = stream.close()
    off = {"return_kept_sets": False, "max_tokens": 200}
    plainly = moe.resume(aborted, off | {"return_routed_experts": False})
    assert (plainly.kept_sets, plainly.routed_experts) == (None, None)
    bare = Completion(**aborted.to_dict() | {"extra": {}})
    check_routed_experts(plain, moe.resume(bare, off))
    with pytest.raises(SettingError, match="does not hold the kept sets"):
        moe.resume(bare, {})


def test_rows_that_an_earlier_turn_gave_are_left_out(moe):
    [whole], [later] = (
        moe.generate("abcdefgh", max_tokens=4, seed=0, routed_experts_start=n) for n in (0, 5)
    )
    assert (later.routed_experts[:5] == -1).all()
    np.testing.assert_array_equal(decoded(later.extra["routed_experts"]), whole.routed_experts[5:])


def test_what_cannot_give_them_refuses(tiny):
    [error] = tiny.generate("a", return_routed_experts=True, return_exceptions=True)
    assert isinstance(error, RefusedError)
    [error] = tiny.generate("a", return_kept_sets=True, beam_width=2, return_exceptions=True)
    assert isinstance(error, SettingError)
    [done] = tiny.generate("a", max_tokens=1, routed_experts_start=3)
    assert (done.kept_sets, done.routed_experts) == (None, None)


def test_a_conversation_and_its_forks(moe, plain):
    chat = Conversation(moe.checkpoint, CHAT)
    chat.extend(moe.generate(chat.request(max_tokens=9))[0], CHAT)
    assert (chat.routed_experts[-5:] == -1).all()
    fork = chat.fork()
    for each in (chat, fork):
        each.extend(moe.generate(each.request(max_tokens=9))[0])
    assert len(chat.trajectories) == 2
    for each in (chat, fork, chat.sequences[-1], *chat.trajectories):
        lists = each.token_ids, each.loss_mask, each.logprobs
        check_sequence(plain, *lists, each.kept_sets, each.routed_experts)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_job_file(endstop, moe_folder, plain, tmp_path, suffix):
    (tmp_path / "in.jsonl").write_text('{"prompt": "abc", "top_p": 0.8}\n')
    flags = ["--return-kept-sets", "--return-routed-experts", "--max-tokens", 9]
    output = tmp_path / f"out.{suffix}"
    endstop("generate", moe_folder, "--input", tmp_path / "in.jsonl", "--output", output, *flags)
    if suffix == "parquet":
        [row] = parquet.read_table(output).to_pylist()
    else:
        row = json.loads(output.read_text())
    extra = json.loads(row["extra"]) if suffix == "parquet" else row["extra"]
    expected = models.plain_routed_experts(plain, row["prompt_token_ids"] + row["token_ids"])
    np.testing.assert_array_equal(np.sort(decoded(extra["routed_experts"])), expected[:-1])
    assert sum(extra["kept_sets"]["counts"]) == len(extra["kept_sets"]["ids"]) > 9


def test_a_session_and_its_export(endstop, moe_folder, plain, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(BOTH | {"regex": "[a-z]{9}x?"}))
    flags = ["--sessions", tmp_path / "sessions.db", "--config", tmp_path / "config.json"]
    with served(moe_folder, *flags) as server:
        messages, starts = list(CHAT), []
        for _ in range(3):
            reply = server.post("/sessions/a/v1/chat/completions", {"messages": messages})
            [choice] = reply["choices"]
            messages += [{"role": "assistant", "content": choice["message"]["content"]}, *CHAT]
            starts.append(choice["routed_experts"]["start"])
        body = {"prompt": "abc", "seed": 0, "regex": "[a-z]{4}"}
        [direct] = server.post("/v1/completions", body)["choices"]
        assert server.in_three_calls(server, "/v1/completions", body)["choices"] == [direct]
        assert len(direct["kept_sets"]["counts"]) == direct["routed_experts"]["shape"][0] - 2
        endstop("export", server.url, "--output", tmp_path / "out.parquet")
    [row] = parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert starts == [0, *(turn["end"] - 1 for turn in row["turns"][:2])]
    lists = row["token_ids"], row["loss_mask"], row["logprobs"]
    check_sequence(plain, *lists, KeptSets(**row["kept_sets"]), decoded(row["routed_experts"]))

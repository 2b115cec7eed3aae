"""Each cause, planted in rollouts that transformers sampled."""

import pytest
import torch

from benchmarks.audit import SOUND_CLAIMS, sound
from endstop import Checkpoint, audit_rollouts
from tests.support.models import plain_logprobs, save_tiny
from tests.support.planted import Sampler


def causes(report):
    return [each.cause for each in report.findings]


def only(report, cause):
    assert causes(report) == [cause], str(report)
    return report.findings[0]


def without_logprobs(rows):
    return [row | {"logprobs": None} for row in rows]


@pytest.mark.parametrize("trial", range(2, 2 + 9 * len(SOUND_CLAIMS), 9))
def test_sound_files_have_no_findings(sampler, audit, trial):
    assert causes(audit(*sound(sampler, trial, seed=trial))) == []


@pytest.mark.parametrize("cast", [lambda x: x.bfloat16(), lambda x: x.round(decimals=2)])
def test_logprobs_with_few_digits_are_sound(audit, sound_rows, cast):
    rows = [row | {"logprobs": cast(torch.tensor(row["logprobs"]))} for row in sound_rows]
    assert causes(audit(rows)) == []


@pytest.mark.parametrize("mode", ["raw", "tempered", "processed"])
def test_another_temperature(sampler, audit, mode):
    report = audit(sampler.sample(1, mode, sampler.bfloat16), temperature=0.7, logprobs_mode=mode)
    finding = only(report, "temperature")
    fitted = finding.fitted["temperature"]
    assert fitted == pytest.approx(1, abs=0.05 if mode == "raw" else 0)
    assert finding.message == f"These were sampled at temperature {fitted}, not 0.7."


def test_tokens_alone_show_the_temperature(sampler, audit):
    report = audit(without_logprobs(sampler.sample(2, temperature=0.6)))
    assert only(report, "temperature").fitted["temperature"] == pytest.approx(0.6, abs=0.05)
    assert "There are no logprobs in 16 rollouts" in report.notes[0]


def test_greedy_for_sampled_and_the_reverse(sampler, audit, sound_rows):
    copies = sampler.prompts(3)[:4] * 4  # which greedy decoding accounts for
    greedy = sampler.sample(3, model=sampler.bfloat16, prompts=copies, do_sample=False)
    assert only(audit(greedy), "temperature").fitted == {"temperature": 0}
    assert only(audit(sound_rows, greedy=True), "temperature").fitted == {"temperature": 1}


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize("setting", [{"top_k": 10}, {"top_p": 0.9}, {"min_p": 0.1}], ids=str)
def test_an_unclaimed_filter(sampler, audit, setting, mode):
    rows = sampler.sample(4, mode, sampler.bfloat16, **setting)
    assert only(audit(rows, logprobs_mode=mode), "filter").fitted == setting


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_a_claimed_filter_that_was_not_applied(audit, sound_rows, mode):
    finding = only(audit(sound_rows, top_p=0.9, logprobs_mode=mode), "filter")
    assert finding.message == "These were sampled with no filter, not with top_p=0.9."


def test_a_checkpoints_defaults_in_place_of_the_claims(sampler, audit):
    rows = sampler.sample(5, "processed", temperature=0.7, top_k=5, top_p=0.8)
    fitted = {each.cause: each.fitted for each in audit(rows, logprobs_mode="processed").findings}
    assert fitted == {"temperature": {"temperature": 0.7}, "filter": {"top_k": 5, "top_p": 0.8}}


@pytest.mark.parametrize(
    ("real", "claimed"),
    [("tempered", "raw"), ("raw", "processed"), ("processed", "tempered")],
)
def test_another_logprobs_mode(sampler, audit, real, claimed):
    settings = {"temperature": 0.7, "top_p": 0.9}
    report = audit(
        sampler.sample(6, real, sampler.bfloat16, **settings), settings, logprobs_mode=claimed
    )
    assert only(report, "logprobs_mode").fitted == {"logprobs_mode": real}


@pytest.mark.parametrize(
    ("move", "shift"),
    [(lambda x: [0.0, *x[:-1]], 1), (lambda x: [*x[1:], None], -1), (lambda x: x[1:], -1)],
)
def test_shifted_logprobs(audit, sound_rows, move, shift):
    rows = [row | {"logprobs": move(row["logprobs"])} for row in sound_rows]
    assert only(audit(rows), "shift").fitted == {"shift": shift}


def rescored(sampler, row, late=0):
    """As a trainer does it. With `late`, it forgets that logits predict the next token."""
    table = plain_logprobs(sampler.model, row["prompt_token_ids"] + row["token_ids"])
    first = len(row["prompt_token_ids"]) - 1 + late
    return row | {"logprobs": [table[first + i, t] for i, t in enumerate(row["token_ids"])]}


def test_logprobs_gathered_from_unshifted_logits(sampler, audit, sound_rows):
    finding = only(audit([rescored(sampler, row, late=1) for row in sound_rows]), "shift")
    assert "in the logits after" in finding.message


@pytest.mark.parametrize(("mode", "keep_length"), [("raw", False), ("processed", True)])
def test_one_row_encoded_again(sampler, audit, mode, keep_length):
    sampled = sampler.sample(7, mode, sampler.bfloat16, top_k=50)
    rows = sampler.with_one_row_encoded_again(sampled, keep_length)
    finding = only(audit(rows, top_k=50, logprobs_mode=mode), "retokenized")
    assert finding.rows == [number for number, row in enumerate(rows) if row != sampled[number]]


def test_ids_encoded_again_and_then_rescored(sampler, audit):
    rows = [rescored(sampler, sampler.encoded_again(r)) for r in sampler.sample(8, temperature=1.5)]
    assert (
        "encoding would spell otherwise"
        in only(audit(rows, temperature=1.5), "retokenized").evidence[0]
    )


def test_canonical_ids_alone_are_no_evidence(sampler, audit, sound_rows):
    rows = [row for row in sound_rows if sampler.encoded_again(row) == row]
    assert (len(rows) > 5, causes(audit(rows))) == (True, [])


def test_weight_noise(sampler, audit):
    finding = only(audit(sampler.sample(9, model=sampler.noisy(5, 0))), "weights")
    assert len(finding.rows) >= 15


@pytest.mark.parametrize(("stale", "times"), [([3], 200), ([2, 5, 6, 11], 8), ([*range(16)], 400)])
def test_stale_rows_are_named(sampler, audit, stale, times):
    rows = sampler.sample(10, model=sampler.bfloat16)
    others = sampler.sample(11, model=sampler.noisy(times, 0))
    rows = [others[number] if number in stale else row for number, row in enumerate(rows)]
    assert only(audit(rows), "weights").rows == stale


def test_a_stale_weight_version_is_named(sampler, audit):
    rows = sampler.sample(12, model=sampler.noisy(20, 0), max_new_tokens=20)
    prompts = [row["prompt_token_ids"] + row["token_ids"] for row in rows]
    versions = [{"version": "6", "start": 0, "end": 20}, {"version": "7", "start": 20, "end": 84}]
    for row, rest in zip(rows, sampler.sample(13, prompts=prompts), strict=True):
        row["token_ids"] += rest["token_ids"]
        row["logprobs"] += rest["logprobs"]
        row["extra"] = {"weight_versions": versions}
    assert only(audit(rows), "weights").fitted["weight_versions"] == ["6"]


def test_one_replica_at_another_temperature(sampler, audit):
    rows = (
        sampler.sample(14, "processed", temperature=0.7)[:12] + sampler.sample(15, "processed")[:4]
    )
    finding = only(audit(rows, temperature=0.7, logprobs_mode="processed"), "temperature")
    assert (finding.rows, finding.fitted) == ([12, 13, 14, 15], {"temperature": 1})


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_two_faults_are_both_listed(sampler, audit, mode):
    rows = sampler.sample(16, mode, sampler.noisy(8, 0), temperature=0.6)
    assert set(causes(audit(rows, logprobs_mode=mode))) == {"temperature", "weights"}


def test_tokens_past_a_stop(sampler, audit, sound_rows):
    finding = only(audit(sound_rows, stop=" Work"), "past_stop")
    texts = [sampler.tokenizer.decode(row["token_ids"][:-1]) for row in sound_rows]
    assert finding.rows == [number for number, text in enumerate(texts) if " Work" in text]
    assert causes(audit(sound_rows, stop=" Work", min_tokens=64, ignore_eos=True)) == []
    assert only(audit(sound_rows, max_tokens=60), "past_stop").rows == list(range(16))


def test_padding_is_past_the_stop_unless_it_is_masked(sampler, audit, sound_rows):
    row = rescored(sampler, sound_rows[0] | {"token_ids": sound_rows[0]["token_ids"][:9] + [0] * 4})
    assert (
        only(audit([*sound_rows, row]), "past_stop").message == "Padding follows the stop in 1 row."
    )
    assert causes(audit([*sound_rows, row | {"loss_mask": [1] * 10 + [0] * 3}])) == []
    assert causes(audit([*sound_rows, row], ignore_eos=True)) == []


def test_copies(audit, sound_rows):
    rows = [row | {"seed": 7} for row in sound_rows[:4] for _ in range(8)]
    finding = only(audit(rows), "identical_samples")
    assert (finding.rows, "share a seed" in finding.message) == (list(range(32)), True)


def test_short_samples_are_equal_by_chance(sampler, audit):
    rows = sampler.sample(17, prompts=sampler.prompts(0)[:4] * 64, max_new_tokens=2)
    assert len({tuple(row["token_ids"]) for row in rows}) < 200
    assert causes(audit(rows)) == []


def test_too_little_data_is_a_note(sampler, audit):
    report = audit(sampler.sample(18, temperature=0.8, max_new_tokens=10)[:2])
    assert causes(report) == []
    assert "Too little data to rule out a temperature" in " ".join(report.notes)


def test_wrong_claims_about_bans_are_notes(sampler, audit, sound_rows):
    report = audit(sound_rows, bad_words=[","])
    assert "bad_words bans a token" in report.notes[0]
    # With " the" as the EOS id, banning it takes away much of the mass.
    the, checkpoint = sampler.tokenizer.encode(" the")[0], Checkpoint.load(sampler.folder)
    checkpoint.eos_token_ids = frozenset([the])
    rows = sampler.sample(19, suppress_tokens=[the])
    report = audit_rollouts(sampler.model, rows, checkpoint=checkpoint)
    assert (causes(report), report.notes[0].startswith("No EOS id comes")) == ([], True)


@pytest.mark.parametrize(
    ("change", "cause"), [(lambda x: x[:-1], "shift"), (lambda x: [0] * len(x), "logprobs_mode")]
)
def test_logprobs_that_lack_the_last_or_are_placeholders(audit, sound_rows, change, cause):
    only(audit([row | {"logprobs": change(row["logprobs"])} for row in sound_rows]), cause)


def test_an_added_last_token_with_a_placeholder(audit, sound_rows):
    rows = [
        row | {"token_ids": [*row["token_ids"], 0], "logprobs": [*row["logprobs"], 0.0]}
        for row in sound_rows[:2]
    ]
    assert only(audit(rows + sound_rows[2:]), "logprobs_mode").rows == [0, 1]
    masked = [row | {"loss_mask": [1] * 64 + [0]} for row in rows]
    assert causes(audit(masked + sound_rows[2:])) == []


def test_one_logprob_that_is_far_off_gets_a_note(audit, sound_rows):
    rows = list(sound_rows)
    rows[3] = rows[3] | {"logprobs": [-50.0, *rows[3]["logprobs"][1:]]}
    assert "The worst is in row 3 at position 0: -50.00" in " ".join(audit(rows).notes)


def test_logprobs_that_were_lined_up_with_the_end_of_new_ids(sampler, audit):
    sampled = sampler.sample(8, temperature=1.5)
    rows = [sampler.encoded_again(row) for row in sampled]
    for row in rows:
        row["logprobs"] = ([None] * 64 + row["logprobs"])[-len(row["token_ids"]) :]
    assert causes(audit(rows, temperature=1.5))[0] == "retokenized"


def test_rows_that_each_have_their_own_settings_share_a_finding(sampler, audit):
    rows = []
    for number, length in enumerate([40, 2, 3, 2]):
        own = {"temperature": 0.5 + number / 10}
        prompts = sampler.prompts(number)[:1]
        [row] = sampler.sample(number, "tempered", None, prompts, max_new_tokens=length, **own)
        rows.append(row | own)
    assert only(audit(rows), "logprobs_mode").rows == [0, 1, 2, 3]


def test_routes_that_rounding_flips_are_not_other_weights(tmp_path):
    experts = Sampler(save_tiny(tmp_path, "qwen3_moe"))
    report = audit_rollouts(experts.model, *sound(experts, 39, seed=39))
    assert (causes(report), max(report.plot_data.gaps.values()) > 3) == ([], True)
    only(audit_rollouts(experts.model, experts.sample(0, model=experts.noisy(5, 0))), "weights")


def test_a_temperature_between_round_values_is_one_finding(sampler, audit):
    rows = sampler.sample(20, "processed", temperature=0.735, max_new_tokens=16)
    report = audit(rows, temperature=0.7, logprobs_mode="processed")
    assert only(report, "temperature").fitted == {"temperature": 0.735}

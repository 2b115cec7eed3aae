"""How often `endstop audit` names a planted fault first, and how often it raises a false alarm.

transformers' `generate` samples each file: 16 rows of 64 tokens. Trials take turns at raw and
processed logprobs, at float32 and bfloat16, and at claimed temperatures of 1 and 0.7.
"""

import argparse
import itertools
import tempfile
import time
from collections import Counter

from transformers.utils import logging

from endstop import Checkpoint, audit_rollouts
from tests.support.models import smol_folder
from tests.support.planted import Sampler, save_trained

# The first size of each is the one to find in 95% of trials. The others are ever smaller.
FAULTS = {
    "hotter": ("temperature", [0.3, 0.2, 0.15, 0.1, 0.05, 0.02]),
    "colder": ("temperature", [0.3, 0.2, 0.15, 0.1, 0.05, 0.02]),
    "top_k": ("filter", [10, 20, 50, 100]),
    "top_p": ("filter", [0.9, 0.95, 0.98, 0.99]),
    "min_p": ("filter", [0.1, 0.05, 0.02, 0.01, 0.005]),
    "encoded_again": ("retokenized", ["one row", "every row"]),
    "weight_noise": ("weights", [5, 4, 3, 2]),
}
SOUND_CLAIMS = [
    {},
    {"temperature": 0.7},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"top_p": 0.9},
    {"temperature": 1.2, "min_p": 0.05},
    {"top_k": 50, "repetition_penalty": 1.1},
    {"do_sample": False},
]


def turn(trial):
    """The logprob mode, whether it is sampled in bfloat16, and the claimed temperature."""
    return ("raw", "processed")[trial % 2], trial // 2 % 2, (1.0, 0.7)[trial // 4 % 2]


def planted(sampler, fault, size, trial, seed):
    mode, is_bfloat16, temperature = turn(trial)
    model = sampler.bfloat16 if is_bfloat16 else sampler.model
    settings = {"temperature": temperature}
    if fault in ("hotter", "colder"):
        settings["temperature"] *= 1 + size if fault == "hotter" else 1 - size
    elif fault == "weight_noise":
        model = sampler.noisy(size, seed, model)
    elif fault != "encoded_again":
        settings[fault] = size
    for attempt in itertools.count():
        rows = sound = sampler.sample(seed + (attempt << 32), mode, model, **settings)
        if fault != "encoded_again":
            break
        keep_length = trial // 8 % 2 == 0
        rows = sampler.with_one_row_encoded_again(sound, keep_length)
        if rows and size == "every row":
            rows = [sampler.encoded_again(row, keep_length) for row in sound]
        if rows:
            break
    return rows, {"temperature": temperature, "logprobs_mode": mode}


def sound(sampler, trial, seed):
    mode, is_bfloat16, _ = turn(trial)
    settings = SOUND_CLAIMS[trial % len(SOUND_CLAIMS)]
    rows = sampler.sample(seed, mode, sampler.bfloat16 if is_bfloat16 else None, **settings)
    return rows, ({"greedy": True} if "do_sample" in settings else settings) | {
        "logprobs_mode": mode
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="tiny", help="tiny, smol or a folder")
    parser.add_argument("--trials", type=int, default=80, help="of each fault at its first size")
    parser.add_argument("--smaller", type=int, default=32, help="trials of each smaller size")
    parser.add_argument("--sound", type=int, default=300, help="files with no fault")
    parser.add_argument("--faults", nargs="*", default=FAULTS, choices=FAULTS)
    parser.add_argument("--seed", type=int, default=2)
    options = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        makers = {"tiny": lambda: save_trained(scratch), "smol": smol_folder}
        folder = makers.get(options.model, lambda: options.model)()
        measure(Sampler(folder), Checkpoint.load(folder), options)


def measure(sampler, checkpoint, options):
    seeds, seconds = itertools.count(options.seed * 1_000_000), []

    def causes(rows, claims):
        started = time.process_time()
        report = audit_rollouts(sampler.model, rows, claims, checkpoint=checkpoint)
        seconds.append(time.process_time() - started)
        return [each.cause for each in report.findings]

    for fault in options.faults:
        cause, sizes = FAULTS[fault]
        modes = {"raw", "processed"}  # those in which every larger size was found
        for size in sizes:
            count = options.trials if size == sizes[0] else options.smaller
            tried, right, others = Counter(), Counter(), Counter()
            for trial in (each for each in range(count) if turn(each)[0] in modes):
                found = causes(*planted(sampler, fault, size, trial, next(seeds)))
                tried[turn(trial)[0]] += 1
                right[turn(trial)[0]] += found[:1] == [cause]
                others.update(each for each in found if each != cause)
            modes = {mode for mode in tried if right[mode] >= 0.9 * tried[mode]}
            if tried:
                rates = ", ".join(f"{mode} {right[mode]} of {tried[mode]}" for mode in tried)
                print(f"{fault} {size}: {rates}; other findings: {dict(others)}", flush=True)
    alarms = {
        trial: found
        for trial in range(options.sound)
        if (found := causes(*sound(sampler, trial, next(seeds))))
    }
    print(f"False alarms: {len(alarms)} of {options.sound} sound files {alarms or ''}")
    print(f"An audit took {sum(seconds) / len(seconds):.2f} s of CPU on average.")


if __name__ == "__main__":
    main()

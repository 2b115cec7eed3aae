"""Checks that the tests make on every path, in this process or in an engine's own."""

import json
import shutil
import tempfile
import threading
import time
import urllib.request
import warnings
from dataclasses import replace

from safetensors.numpy import load_file, save_file

from endstop import EngineError, Request
from endstop.diagnose.case import Outcome, Staged
from endstop.diagnose.cases import CASES
from endstop.diagnose.probe import PERIOD, Probe

LONG = 1900  # tokens: seconds of work for any engine here


def script(text):
    return list(text.encode().ljust(PERIOD, b"-"))


def crowded_differences(llm):
    """The scripted cases that fail when all are sent at once."""
    probe = Probe(llm.checkpoint)
    staged = [Staged(case, probe) for case in CASES if case.group != "bans and penalties"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = llm.generate([each.request for each in staged], return_exceptions=True)
    return [
        f"{each.case.name}: {result}"
        for each, result in zip(staged, results, strict=True)
        if type(result).__name__ != "RefusedError"
        and (isinstance(result, Exception) or not _is_expected(result, each.expected))
    ]


def _is_expected(completion, expected):
    return Outcome.of(completion) == replace(
        expected, token_ids=expected.token_ids or completion.token_ids
    )


def tokens_wasted_on_a_hidden_stop(llm, tokens_generated):
    """What the engine generates for a long request that only Endstop sees end at its 6th token."""
    before = settled(tokens_generated)
    request = Request(script("a!bcd!"), greedy=True, max_tokens=LONG, min_tokens=3, stop="!")
    [done] = llm.generate(request)
    assert done.text == "a!bcd"
    wasted = settled(tokens_generated) - before
    assert wasted >= 6, "the counter does not count"
    return wasted - 6


def settled(counter):
    last = counter()
    while time.sleep(1) or (now := counter()) != last:
        last = now
    return last


def write_changed_weights(probe_folder, changed):
    """They echo b for a."""
    shutil.copytree(probe_folder, changed, dirs_exist_ok=True)
    weights = load_file(f"{changed}/model.safetensors")
    weights["model.embed_tokens.weight"][97] = weights["model.embed_tokens.weight"][98]
    save_file(weights, f"{changed}/model.safetensors", {"format": "pt"})


def check_weight_updates(llm, probe_folder):
    with tempfile.TemporaryDirectory() as changed:
        write_changed_weights(probe_folder, changed)
        assert llm.generate(script("aa"), max_tokens=2)[0].text == "aa"
        running = llm.stream(script("c"), max_tokens=600)
        next(running)
        llm.update_weights(changed, "next")
    try:
        spanning = list(running)[-1].completion
        old, new = spanning.weight_versions
        assert (old["start"], old["end"], new["end"]) == (0, new["start"], 600), (old, new)
        assert (old["version"], new["version"]) == ("default", "next"), (old, new)
        [ended] = llm.generate(script("aa"), max_tokens=2)  # a stale cache would give "aa"
        [cut_off] = llm.generate(script("aa!"), max_tokens=LONG, min_tokens=1, stop="!")
        for done in (ended, cut_off):
            whole = {"version": "next", "start": 0, "end": len(done.token_ids)}
            assert (done.text, done.weight_versions) == ("bb", [whole]), done
    finally:
        llm.update_weights(probe_folder)


def check_failed_update(llm, probe_folder):
    version, failure = llm.update_weights(probe_folder), None
    try:
        llm.update_weights("/no/such/folder", "broken")
    except EngineError as error:
        failure = error
    assert failure, "the engine took the folder"
    [done] = llm.generate(script("aa"), max_tokens=2)
    assert (done.text, done.weight_versions[0]["version"]) == ("aa", version), done


def check_pause(llm, pause, resume):
    """The pause outlasts the retries."""
    pause()
    (timer := threading.Timer(2, resume)).start()
    assert llm.generate(script("hi"), max_tokens=2)[0].text == "hi"
    timer.join()


def check_cache_salt(llm, cached_tokens):
    """`cached_tokens()` is how many prompt tokens the engine has found in its prefix cache."""
    prompt, hits = [*range(33, 120), *script("salt")] * 3, []
    for salt in ("one", "one", "two/2", None, "two/2"):
        before = cached_tokens()
        [done] = llm.generate(prompt, greedy=True, max_tokens=4, cache_salt=salt)
        assert (done.text, done.approximate) == ("salt", []), done
        hits.append(settled(cached_tokens) - before > 100)
    assert hits == [False, True, False, False, True], hits


def check_pause_and_update(llm, probe_folder, push):
    """`push(folder)` changes the weights as a trainer does by itself, or through `llm`."""
    prompt = [*range(33, 120), *script("aa")]  # long enough for the prefix cache
    with tempfile.TemporaryDirectory() as changed:
        write_changed_weights(probe_folder, changed)
        assert llm.generate(prompt, max_tokens=2)[0].text == "aa"
        running = llm.stream(script("a" * PERIOD), max_tokens=900)
        next(running)
        llm.pause_generation()
        waiting = llm.submit(prompt, max_tokens=2)
        push(changed)
        assert not waiting.done()
        llm.resume_generation("step 7")
    try:
        spanning, [later] = list(running)[-1].completion, waiting.result()
        old = spanning.text.count("a")
        assert (spanning.text, spanning.finish_reason) == ("a" * old + "b" * (900 - old), "length")
        assert spanning.weight_versions[-1] == {"version": "step 7", "start": old, "end": 900}
        assert later.text == "bb", "the old prefix cache was used"
        assert later.weight_versions == [{"version": "step 7", "start": 0, "end": 2}]
        assert later.approximate == []
    finally:
        push(probe_folder)
        llm.resume_generation("step 8")


def pusher(engine, url):
    """Loads a folder past Endstop, and neither clears the prefix cache nor sets a version."""

    def push(folder):
        route, body = "/update_weights_from_disk", {"model_path": str(folder), "flush_cache": False}
        if engine == "vllm":
            route = "/collective_rpc"
            body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        headers = {"Content-Type": "application/json", "Authorization": "Bearer sesame"}
        request = urllib.request.Request(url + route, json.dumps(body).encode(), headers)
        urllib.request.urlopen(request).close()

    return push

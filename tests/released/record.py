"""Records what a release offers and writes, for test_released.py to hold later code to.

With that release's src/ first on PYTHONPATH: python -m tests.released.record COMMIT
"""

import dataclasses
import inspect
import json
import pickle
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import typer

import endstop
from endstop import LLM, Request
from endstop.cli import app
from endstop.diagnose.probe_folder import write_probe
from tests.support.fake_vllm import FakeVllm, serving
from tests.support.scripted import ScriptedBackend
from tests.support.served import served

HERE = Path(__file__).parent
MODULES = [
    *("backends.protocol", "contract.sample", "contract.support", "diagnose.probe_folder"),
    *("integrations.lm_eval", "integrations.nemo_rl", "integrations.trl", "sampling"),
]
DICE = [ord("~")] * 32  # the probe samples freely after each


def public_names():
    """Each public name, with its parameters if it can be called."""
    found = {f"endstop.{name}": getattr(endstop, name) for name in endstop.__all__}
    for module in (import_module(f"endstop.{name}") for name in MODULES):
        defined = re.findall(
            r"^(?:class |def )?([A-Za-z]\w*)(?:[(:]| =)", inspect.getsource(module), re.M
        )
        for name in {*defined, *getattr(module, "__all__", ())} & vars(module).keys():
            found[f"{module.__name__}.{name}"] = getattr(module, name)
    for name, kind in [each for each in found.items() if inspect.isclass(each[1])]:
        for base in [each for each in kind.__mro__ if each.__module__.startswith("endstop")]:
            assigned = re.findall(
                r"\bself\.([a-z]\w*)(?:: [^=\n]+)?(?: =|,)", inspect.getsource(base)
            )
            for member in {*vars(base), *inspect.get_annotations(base), *assigned}:
                if not member.startswith("_"):
                    found[f"{name}.{member}"] = getattr(kind, member, None)
    return {name: _parameters(value) for name, value in sorted(found.items())}


def _parameters(value):
    if not getattr(value, "__module__", "").startswith("endstop") or not callable(value):
        return []
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # an exception with no constructor of its own
        return []
    return [
        str(each.replace(annotation=each.empty)) + "*" * (each.kind == each.KEYWORD_ONLY)
        for each in parameters
    ]


def flags():
    commands = typer.main.get_command(app).commands
    return {
        name: sorted(flag for each in command.params for flag in each.opts + each.secondary_opts)
        for name, command in commands.items()
    }


def routes(server):
    """Each route, and the fields of each body."""
    api = server.send("/openapi.json")[1]
    fields = {
        name: sorted(each["properties"]) for name, each in api["components"]["schemas"].items()
    }
    return {"paths": sorted(api["paths"]), **fields}


def seeded_results(probe):
    """What seeds give on the embedded engine, and the seeds that other backends are sent."""
    results = {}
    with LLM(probe, params={"seed": 3, "max_tokens": 8}) as llm:
        done = llm.generate([DICE, Request(DICE, seed=5, n=2)]) + llm.generate([DICE] * 2, seed=7)
        results["local"] = [[each.seed, each.text] for each in done]
    backend = ScriptedBackend(b"abcdefgh", quits_after=3)
    with LLM(probe, backend) as llm:
        llm.generate(Request(DICE, seed=5, max_tokens=8))
        results["a user's backend"] = backend.seeds
    with serving(FakeVllm()) as fake, LLM(probe, "vllm", fake.url) as llm:
        # It takes two legs, since the first bans the stop id by bias.
        legs = {"min_tokens": 3, "max_tokens": 6, "stop_token_ids": [1], "ignore_eos": True}
        [whole] = llm.generate(Request(DICE, seed=5, **legs))
        cut = dataclasses.replace(whole, token_ids=whole.token_ids[:2], finish_reason="abort")
        resumed = llm.resume(cut, legs)
        sent = [request["sampling_params"]["seed"] for request in fake.requests]
        results["vllm"] = [whole.seed, resumed.seed, sent]
    return results


def job_arguments(release, url, output):
    model = ["generate", release / "model", "--backend=vllm", "--url", url, "--seed=1"]
    return [*model, "--max-tokens=4", "--input", release / "rows.jsonl", "--output", output]


def record(release):
    command = [sys.executable, "-m", "endstop"]
    with tempfile.TemporaryDirectory() as scratch, served(write_probe(scratch)) as server:
        seen = {"names": public_names(), "flags": flags(), "routes": routes(server)}
        seen["seeds"] = seeded_results(scratch)
        with LLM(scratch) as llm:
            [whole] = llm.generate(Request(DICE, seed=1, max_tokens=12, logprobs=1, top_k=3))
        columns = {
            k: getattr(whole, k)[:4] for k in ("text", "token_ids", "logprobs", "top_logprobs")
        }
        aborted = dataclasses.replace(whole, **columns, finish_reason="abort", params=whole.params)
        aborted.extra = {"weight_versions": [{"version": "default", "start": 0, "end": 4}]}
        report = subprocess.check_output([*command, "check", ".", "--json"], cwd=scratch)
    (write_probe(release / "model") / "model.safetensors").unlink()
    (release / "interface.json").write_text(json.dumps(seen, indent=1) + "\n")
    (release / "completions.pickle").write_bytes(pickle.dumps([aborted, whole]))
    (release / "report.json").write_text(json.dumps(json.loads(report)) + "\n")
    rows = [{"prompt_token_ids": [97 + row] * 32, "n": 2, "gold": row} for row in range(3)]
    with serving(FakeVllm()) as fake:
        for count in (2, 3):  # the outputs lack the last row
            lines = "".join(json.dumps(row) + "\n" for row in rows[:count])
            (release / "rows.jsonl").write_text(lines)
            for name in ("output.jsonl", "output.parquet") if count == 2 else ():
                subprocess.run(
                    [*command, *job_arguments(release, fake.url, release / name)], check=True
                )


if __name__ == "__main__":
    record(HERE / sys.argv[1])

"""llama.cpp as the embedded engine's peer: built for this CPU, and timed by its own benchmark."""

import json
import os
import subprocess
from functools import cache
from typing import NamedTuple

import torch

from testbed.install import install
from testbed.to_gguf import convert

# With the weights read into these, and not mapped, one stream is about 8% faster.
HUGE_PAGES = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Settings(NamedTuple):
    """The defaults were the best on an AMD EPYC with AVX2."""

    weights: str = "F16"
    cache: str = "f16"
    flash_attention: str = "on"
    unified_cache: bool = False

    def __str__(self):
        unified = " -kvu" * self.unified_cache
        types = f"{self.weights} -ctk {self.cache} -ctv {self.cache}"
        return f"{types} -fa {self.flash_attention}{unified}"


CHANGES = [{"weights": "BF16"}, {"weights": "F32"}, {"cache": "f32"}, {"flash_attention": "off"}]


class LlamaCpp:
    def __init__(self, model_folder, scratch):
        self._tools, self._scratch = install("llamacpp-native") / "bin", scratch
        convert(model_folder, scratch / "F32.gguf")

    def best_settings(self, work):
        """At unquantized precision. Each change is tried in turn, and kept if it clearly wins."""
        short, best = work._replace(new_tokens=max(16, work.new_tokens // 8)), Settings()
        trials = [(change, short) for change in CHANGES]
        if work.prompts * work.n > 1:
            trials.append(({"unified_cache": True}, work))  # its cost grows with the length
        seconds = cache(self.seconds)
        for change, trial in trials:
            if seconds(other := best._replace(**change), trial) < 0.97 * seconds(best, trial):
                best = other
        return best

    def seconds(self, settings, work):
        """For all the samples in one batch. Loading does not count, and it does not sample.

        `llama-batched-bench` can share only one prompt. So all the sequences share that one, and
        its prefill counts once for each prompt. With a unified cache, that favours llama.cpp.
        """
        sequences = work.prompts * work.n
        cells = work.prompt_tokens * (1 if settings.unified_cache else sequences)
        cells += sequences * (work.new_tokens + 1)
        sizes = f"-c {cells} -npp {work.prompt_tokens} -ntg {work.new_tokens} -npl {sequences} -pps"
        weights, *flags = f"{settings} {sizes} -t {torch.get_num_threads()}".split()
        options = "-m", self._model(weights), "--load-mode", "none", "--output-format", "jsonl"
        printed = self._run("llama-batched-bench", *options, *flags)
        [result] = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
        return work.prompts * result["t_pp"] + result["t_tg"]

    def _model(self, precision):
        if not (path := self._scratch / f"{precision}.gguf").exists():
            self._run("llama-quantize", self._scratch / "F32.gguf", path, precision)
        return path

    def _run(self, tool, *arguments):
        done = subprocess.run(
            [self._tools / tool, *arguments], env=HUGE_PAGES, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(f"{tool} failed:\n{done.stderr[-2000:]}")
        return done.stdout

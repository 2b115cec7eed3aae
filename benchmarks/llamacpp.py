"""llama.cpp as the embedded engine's peer: built for this CPU, and timed by its own benchmark."""

import json
import subprocess
from pathlib import Path

import torch

from testbed.install import install
from testbed.to_gguf import convert


class LlamaCpp:
    def __init__(self, model_folder: Path, scratch: Path) -> None:
        self._tools, self._scratch = install("llamacpp-native") / "bin", scratch
        convert(model_folder, scratch / "F32.gguf")

    def seconds(
        self, precision: str, flags: str, prompts: int, prompt_tokens: int, n: int, new_tokens: int
    ) -> float:
        """For `n` samples of each prompt, all in one batch. Loading does not count, and it does
        not sample.

        `llama-batched-bench` can share only one prompt. So all the sequences share that one, and
        its prefill counts once for each prompt. With a unified cache, that favours llama.cpp.
        """
        sequences = prompts * n
        is_unified = "--kv-unified" in flags
        cells = prompt_tokens * (1 if is_unified else sequences) + sequences * (new_tokens + 1)
        sizes = f"-c {cells} -npp {prompt_tokens} -ntg {new_tokens} -npl {sequences}"
        options = f"{sizes} {flags} -pps -t {torch.get_num_threads()} --output-format jsonl"
        printed = self._run("llama-batched-bench", "-m", self._model(precision), *options.split())
        [result] = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
        return prompts * result["t_pp"] + result["t_tg"]

    def _model(self, precision: str) -> Path:
        if not (path := self._scratch / f"{precision}.gguf").exists():
            self._run("llama-quantize", self._scratch / "F32.gguf", path, precision)
        return path

    def _run(self, tool: str, *arguments: str | Path) -> str:
        done = subprocess.run([self._tools / tool, *arguments], capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{tool} failed:\n{done.stderr[-2000:]}")
        return done.stdout

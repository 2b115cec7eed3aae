"""Serves a model on a real engine, in the foreground: python -m testbed ENGINE MODEL PORT."""

import argparse
import contextlib
import signal
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from endstop.diagnose.probe_folder import write_probe
from testbed.launch import family_of, serve

ENGINES = [
    *("vllm", "vllm-0.25", "vllm-router", "sglang", "sglang-0.5", "sglang-router", "dynamo"),
    *("llamacpp", "megatron", "megatron-0.19", "trtllm", "trtllm-VERSION", "vllm-interpreted"),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--plugin", action="store_true", help="with Endstop's sampler inside")
parser.add_argument("engine", help=", ".join(ENGINES))
parser.add_argument("model", help="a folder, a hub name, or 'probe'")
parser.add_argument("port", type=int)
parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the engine")
options = parser.parse_args()
if options.engine not in ENGINES and family_of(options.engine) != "trtllm":
    parser.error(f"unknown engine {options.engine!r}: choose from {', '.join(ENGINES)}")

if options.plugin and family_of(options.engine) not in ("vllm", "sglang"):
    parser.error("the plug-in is for vllm and sglang")

signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(KeyboardInterrupt):
    model = Path(options.model).resolve()
    if options.model == "probe" and not model.is_dir():
        model = write_probe(scratch)
    elif not model.is_dir():
        model = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"]))
    default = ["--enable-scale-out"] if options.engine == "vllm" else []
    arguments = options.arguments or default
    with serve(options.engine, model, options.port, arguments, plugin=options.plugin) as url:
        print(f"{options.engine} is ready at {url}", flush=True)
        signal.pause()

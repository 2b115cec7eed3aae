"""`endstop generate` on 10,000 and 100,000 rows, against a scripted server."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.scripted_server import scripted_server
from endstop.diagnose.probe_folder import write_probe

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, scripted_server(0) as url:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        command = [sys.executable, "-m", "endstop", "generate", write_probe(Path(folder, "probe"))]
        command += [
            "--backend=vllm",
            f"--url={url}",
            "--input",
            source,
            "--output",
            output,
            "--overwrite",
        ]
        for rows in (10_000, 100_000):
            source.write_text('{"prompt": "hello", "max_tokens": 16}\n' * rows)
            _, status, usage = os.wait4(subprocess.Popen(command, stderr=subprocess.DEVNULL).pid, 0)
            assert (status, output.read_bytes().count(b"\n")) == (0, rows)
            seconds = usage.ru_utime + usage.ru_stime
            print(f"{rows:7,} rows: {seconds:5.1f} s of CPU, {usage.ru_maxrss >> 10} MiB resident")

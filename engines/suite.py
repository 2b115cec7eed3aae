"""Runs the contract suite on any backend, and prints what is not the same as the contract.

In process, it starts the engine on the probe with this Python's own installation:
    python -m engines.suite trtllm
With a URL, that server must be serving the probe, which `--write-probe` makes:
    python -m engines.suite megatron --url http://127.0.0.1:5000
"""

import argparse
import json
import sys
import tempfile
from collections import Counter

from endstop import LLM
from endstop.diagnose.probe_folder import write_probe
from endstop.diagnose.suite import run_suite


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("backend")
    parser.add_argument("--url")
    parser.add_argument("--options", type=json.loads, default={}, help="the backend's, as JSON")
    parser.add_argument("--write-probe", metavar="DIR", help="write the probe there, and exit")
    arguments = parser.parse_args()
    if arguments.write_probe:
        write_probe(arguments.write_probe)
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(write_probe(folder), arguments.backend, arguments.url, **arguments.options) as llm,
    ):
        findings = list(run_suite(llm))
    for each in findings:
        if each.status != "same":
            print(
                f"{each.status}: {each.name}\n  expected {each.expected}\n  got      {each.actual}"
            )
    counts = Counter(each.status for each in findings)
    print(dict(counts))
    sys.exit(counts["differs"] > 0)


if __name__ == "__main__":
    main()

"""Prints the text of each completion in an output file, and why it ended."""

import json
import sys

with open(sys.argv[1], encoding="utf-8") as file:
    for completion in map(json.loads, file):
        print(f"\n{completion['id']}")
        for field in ("text", "finish_reason", "stop_reason"):
            print(f"  {field:14} {completion[field]!r}")

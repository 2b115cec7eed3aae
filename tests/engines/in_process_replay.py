"""Runs in an engine's own environment. FILE holds a pickled job, and then its completions."""

import pickle
import sys
from pathlib import Path

from endstop import LLM

if __name__ == "__main__":
    file = Path(sys.argv[1])
    folder, backend, options, requests, settings = pickle.loads(file.read_bytes())
    with LLM(folder, backend, **options) as llm:
        done = llm.generate(requests, **settings)
        done.append([*llm.stream(requests[1], **settings)][-1].completion)
    file.write_bytes(pickle.dumps(done))

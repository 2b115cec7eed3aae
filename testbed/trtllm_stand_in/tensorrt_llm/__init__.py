"""A stand-in for TensorRT-LLM, which needs a GPU. It serves the probe alone.

It follows the source of the release that version.py names, quirks included. It is not the real
engine.
"""

import sys

from tensorrt_llm.version import XGRAMMAR, __version__
from testbed.install import install

sys.path.insert(0, str(install(f"xgrammar-{XGRAMMAR}")))

from tensorrt_llm.llmapi import LLM, SamplingParams

__all__ = ["LLM", "SamplingParams", "__version__"]

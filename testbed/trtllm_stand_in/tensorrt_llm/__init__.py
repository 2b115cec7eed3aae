"""A stand-in for TensorRT-LLM, which needs a GPU. It serves the probe alone.

It follows the 1.3 line's source, quirks included. It is not the real engine.
"""

from tensorrt_llm.llmapi import LLM, SamplingParams

__all__ = ["LLM", "SamplingParams"]

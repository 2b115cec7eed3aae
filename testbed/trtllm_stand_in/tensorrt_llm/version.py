"""The release that the stand-in plays, from TRTLLM_STAND_IN_VERSION, and what it has."""

import os

from packaging.version import Version

__version__ = os.environ.get("TRTLLM_STAND_IN_VERSION", "1.3.0rc26")


def _is_from(release):
    return Version(__version__) >= Version(release)


# Each is dated by its pull request, so a release near one of these may really differ.
XGRAMMAR = "0.1.32" if _is_from("1.2.1") else "0.1.25"  # 12016, 12811
HAS_SAMPLED_LOGPROBS = _is_from("1.3.0rc0")  # 9675: `logprobs=0`, the modes, and over HTTP
SERVES_PROMPT_IGNORE_LENGTH = _is_from("1.3.0rc0")
SIZES_BIAS_BY_THE_MODEL = _is_from("1.3.0rc15")  # 13518
HAS_PENALTIES_AND_MIN_P = _is_from("1.3.0rc24")  # 16485, 16590
HAS_SEEDS = _is_from("1.3.0rc25")  # 17172

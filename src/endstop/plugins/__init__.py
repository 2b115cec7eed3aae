"""Endstop's sampler inside vLLM and SGLang; docs/plugins.md says how to start them with it.

Both engines call these entry points in each of their processes, wherever Endstop is installed.
"""

import os
from collections.abc import Mapping

from endstop.backends.outside.versions import parse_version

SWITCH = "ENDSTOP_PLUGIN"


def load_in_vllm() -> None:
    if _is_on():
        from endstop.plugins import vllm

        vllm.install()


def load_in_sglang() -> None:
    if _is_on():
        from endstop.plugins import sglang

        sglang.install()


def check_version(engine: str, version: str, tested: tuple[int, int]) -> None:
    """The hooks rest on the engine's inner workings, which any minor release may change."""
    if parse_version(version)[:2] != tested:
        _refuse(f"has been tested on {engine} {tested[0]}.{tested[1]}, and this is {version}")


def check_features(features: Mapping[str, object]) -> None:
    """`features` says, by name, whether each one that the plug-in can't run with is on."""
    if in_use := [name for name, is_on in features.items() if is_on]:
        _refuse(f"cannot run with {' or '.join(in_use)}")


def _is_on() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() not in ("", "0", "false", "no", "off")


def _refuse(reason: str) -> None:
    """SGLang logs a plug-in's exception and carries on without it, but not after an exit."""
    raise SystemExit(f"Endstop's plug-in {reason}. Change that, or unset {SWITCH}.")

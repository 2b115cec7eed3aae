"""Chooses the fastest runner that provably computes what the model's plain forward does.

A model's own claim to support custom attention is not enough: several that make it come out
silently wrong. So the config is read, the attention calls are counted, and the logits compared.
"""

import logging
import warnings
from typing import Any, get_args

from endstop.contract.errors import CheckpointError, RefusedError
from endstop.engine.attention import GatheredAttention
from endstop.engine.cpu_setup import use_cpu_kernels
from endstop.engine.cuda_attention import gpu_attention
from endstop.engine.model import Model
from endstop.engine.native_runner import CacheUse, NativeRunner
from endstop.engine.packed_runner import ATTENTION_NAME, NotPackableError, PackedRunner
from endstop.engine.rope import why_angles_vary
from endstop.engine.runner import Runner
from endstop.engine.trial import Trial

_log = logging.getLogger("endstop")


def choose_runner(model: Model, wanted: str, context_length: int, has_draft: bool) -> Runner:
    trial, reason = Trial(model), "runner is 'native'"
    if wanted != "native":
        own_attention = model.config._attn_implementation
        try:
            return _packed_runner(model, trial, context_length)
        except Exception as error:  # a model that was not written for this can raise anything
            if wanted == "packed":
                raise RefusedError(
                    f"runner='packed' cannot run this model: {error}. Leave runner at 'auto'."
                ) from error
            reason = str(error)
            _log.info("Using the native runner: %s", reason)
            if model.config._attn_implementation != own_attention:
                model.set_attn_implementation(own_attention)
    if has_draft:
        raise RefusedError(
            f"The local backend refuses draft: {model.name_or_path} needs the native runner, whose "
            f"cache cannot take back a wrong guess, since {reason}. Leave draft out."
        )
    return _native_runner(model, trial)


def _packed_runner(model: Model, trial: Trial, context_length: int) -> PackedRunner:
    config = model.config.get_text_config()
    if reason := why_angles_vary(config, context_length):
        raise NotPackableError(reason)
    windows = _declared_windows(config)
    if not model._can_set_attn_implementation():
        raise NotPackableError("its attention cannot be replaced")
    model.set_attn_implementation(ATTENTION_NAME)
    runner = PackedRunner(model, GatheredAttention)
    matches = trial.passes(runner)
    if runner.windows != windows:
        raise NotPackableError("its attention calls do not match the layers in its config")
    if not matches:
        raise NotPackableError("its packed logits differ from a plain forward's")
    if model.device.type == "cpu":
        use_cpu_kernels(runner, model, trial)
    else:
        _use_gpu_attention(runner, model, trial)
    return runner


def _use_gpu_attention(runner: PackedRunner, model: Model, trial: Trial) -> None:
    """A kernel may fail on this model's head size alone, so it is tried on the model too."""
    runner.attention = gpu_attention(model.device, model.dtype)
    if problem := trial.problem_of(runner):
        runner.attention = GatheredAttention
        warnings.warn(
            f"The attention kernel does not work for this model on {model.device}, so slower torch "
            f"code attends instead: {problem}",
            stacklevel=2,
        )


def _declared_windows(config: Any) -> list[int | None]:
    """Each layer's window. Refuses what a short trial would not show."""
    if getattr(config, "attn_temperature_tuning", False):
        raise NotPackableError("it scales queries by their place in the batch")
    window = getattr(config, "sliding_window", None) or None
    by_type = {"full_attention": None, "sliding_attention": window}
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:
        return [window] * int(config.num_hidden_layers)
    if others := set(layer_types) - by_type.keys():
        raise NotPackableError(f"it has {', '.join(sorted(others))} layers")
    return [by_type[layer_type] for layer_type in layer_types]


def _native_runner(model: Model, trial: Trial) -> NativeRunner:
    problem = ""
    for cache_use in get_args(CacheUse):
        try:
            runner = NativeRunner(model, cache_use)
            if trial.passes(runner):
                return runner
            problem = "a token's logits depend on later tokens, so it is not a causal LM"
        except Exception as error:
            problem = str(error)
        _log.info("Extending the cache by %s fails: %s", cache_use, problem)
    raise CheckpointError(f"The engine cannot run this model: {problem}")

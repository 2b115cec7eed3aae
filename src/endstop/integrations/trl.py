"""A `rollout_func` for TRL's `GRPOTrainer`."""

from collections.abc import Callable
from typing import Any

from endstop.contract.layers import is_neutral
from endstop.contract.params import FILTERS, PENALTIES, ParamsLike, as_params
from endstop.contract.request import Request
from endstop.llm import LLM

RolloutFunc = Callable[[list[Any], Any], dict[str, Any]]


def rollout_func(
    llm: LLM, params: ParamsLike = None, *, weights: Callable[[Any], Any] | None = None
) -> RolloutFunc:
    """Samples with the trainer's settings, under `params`, and with its current weights.

    `weights(trainer)` gives what `update_weights` takes. The default is the model's `state_dict`,
    which suits the embedded engine; for a server, save the model and return the folder.
    """
    synced_step = None

    def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        nonlocal synced_step
        config, step = trainer.args, trainer.state.global_step
        if step != synced_step:
            llm.update_weights((weights or _state_dict)(trainer), version=str(step))
            synced_step = step
        values = {name: getattr(config, name, None) for name in (*FILTERS, *PENALTIES)}
        trainers = {
            **{name: value for name, value in values.items() if not is_neutral(name, value)},
            "temperature": config.temperature,
            "max_tokens": config.max_completion_length,
            # The trainer divides its logits by the temperature, and applies no filter.
            "logprobs": 0,
            "logprobs_mode": "tempered",
            "n": 1,
        }
        template = {
            "tools": getattr(trainer, "tools", None),
            "chat_template_kwargs": config.chat_template_kwargs,
        }
        # Its sampler has repeated each prompt num_generations times, whatever its docstring says.
        requests = [Request(p) if isinstance(p, str) else Request(p, **template) for p in prompts]
        done = llm.generate(requests, as_params(trainers, **as_params(params).given()))
        has_budget = any(each.params and each.params.thinking_budget is not None for each in done)
        return {
            **({"env_mask": [each.loss_mask for each in done]} if has_budget else {}),
            "prompt_ids": [each.prompt_token_ids for each in done],
            "completion_ids": [each.token_ids for each in done],
            "logprobs": [each.logprobs for each in done],
            # Reward functions get these two.
            "finish_reason": [each.finish_reason for each in done],
            "completion_text": [each.text for each in done],
        }

    return rollout


def _state_dict(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model).state_dict()

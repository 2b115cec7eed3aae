"""`sample`: the engine's sampler, for logits from anywhere."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from endstop.contract import seeds
from endstop.contract.errors import SamplingError, SettingError
from endstop.contract.layers import resolve
from endstop.contract.params import PENALTIES, ParamsLike, SamplingParams, as_params
from endstop.contract.values import plain
from endstop.kernels import layout as at
from endstop.sampling.batch import FAILURES, sample_batch
from endstop.sampling.devices import kernels_for
from endstop.sampling.row import Row

TokenLists = Sequence[Sequence[int]] | torch.Tensor


class Sampled(NamedTuple):
    """What `sample` returns."""

    token_ids: torch.Tensor  # [rows], int64
    logprobs: torch.Tensor | None  # [rows], float32, NaN in a row that did not ask; or no row did


@torch.no_grad()
def sample(
    logits: torch.Tensor,
    params: ParamsLike | Sequence[ParamsLike],
    *,
    positions: int | Sequence[int] | torch.Tensor | None = None,
    prompt_token_ids: TokenLists | None = None,
    output_token_ids: TokenLists | None = None,
    allowed: torch.Tensor | None = None,
) -> Sampled:
    """Draw one token for each row of `logits`, which is [rows, vocabulary].

    `params` is one layer for all rows, whose seed is mixed with the row's number, or one for each
    row, whose seed is used as it is. `positions` count output tokens, and default to the lengths
    of `output_token_ids`, or 0. `allowed` is a boolean mask, [rows, vocabulary] or [vocabulary].
    """
    if not isinstance(logits, torch.Tensor) or logits.dim() != 2 or not logits.shape[1]:
        raise SettingError("logits should be a tensor of shape [rows, vocabulary].")
    count, size = logits.shape
    prompts = _token_lists("prompt_token_ids", prompt_token_ids, count, size)
    outputs = _token_lists("output_token_ids", output_token_ids, count, size)
    places = plain(positions)
    if places is None:
        places = list(map(len, outputs)) if outputs else 0
    places = _one_a_row("positions", [places] * count if isinstance(places, int) else places, count)
    masks = None if allowed is None else _masks(allowed, logits)

    shared = not isinstance(params, Sequence)
    given: Sequence[Any] = [params] * count if shared else _one_a_row("params", params, count)
    layers = {id(each): each for each in given}
    resolved = {key: resolve(as_params(each)) for key, each in layers.items()}
    for each in resolved.values():
        _check_inputs(each, size, prompts is not None, outputs is not None, masks is not None)
    fresh, rows = seeds.fresh_seed(), []
    for number, layer in enumerate(given):
        own = resolved[id(layer)]
        seed, position = own.seed, places[number]
        if seed is None:
            seed = fresh + number
        elif shared:
            seed = seeds.row_seed(seed, number)
        history = prompts[number] if prompts else (), outputs[number] if outputs else ()
        banned = own.stop_token_ids if position < own.min_tokens else ()
        mask = None if masks is None else masks[number]
        rows.append(Row(own, seed, position, *history, banned, mask))

    draws = sample_batch(logits.detach(), rows, kernels_for(logits.device).sample)
    token_ids = draws.token_ids
    if count and token_ids.min() < 0:
        failed = int(token_ids.argmin())
        raise SamplingError(f"Row {failed}: {FAILURES[int(token_ids[failed])]}")
    if all(each.logprobs is None for each in resolved.values()):
        return Sampled(token_ids, None)
    unasked = torch.tensor([row.params.logprobs is None for row in rows], device=logits.device)
    return Sampled(token_ids, draws.results[:, at.LOGPROB].float().masked_fill(unasked, math.nan))


def _check_inputs(
    params: SamplingParams, size: int, has_prompts: bool, has_outputs: bool, has_masks: bool
) -> None:
    missing: dict[Any, Any] = dict.fromkeys(PENALTIES, not has_outputs and "output_token_ids")
    missing |= {
        "repetition_penalty": not (has_prompts and has_outputs)
        and "prompt_token_ids and output_token_ids",
        "min_tokens": not params.stop_token_ids and "the whole stop set as stop_token_ids",
        "bad_words": "a tokenizer; leave it out and give allowed",
        "beam_width": "a model; use an LLM",
        "prompt_logprobs": "a model; use an LLM",
        "thinking_budget": "a tokenizer; use an LLM",
        "return_kept_sets": "a place to put them; use an LLM",
        "return_routed_experts": "a model; use an LLM",
        "n": "a row for each sample; repeat the rows",
        params.constraint: not has_masks and "its mask as allowed",
    }
    for name in params.given():
        if missing.get(name):
            raise SettingError(f"To sample with {name}, sample() needs {missing[name]}.")
    if params.logprobs:
        raise SettingError("sample() gives only the sampled token's logprob. Use logprobs=0.")
    if max([0, *(params.logit_bias or ()), *params.stop_token_ids]) >= size:
        raise SettingError(f"logit_bias or stop_token_ids has an id outside the {size:,} logits.")


def _one_a_row(name: str, values: Any, count: int) -> Any:
    if len(values) != count:
        raise SettingError(f"{name} has {len(values)} entries, and logits has {count} rows.")
    return values


def _token_lists(name: str, given: TokenLists | None, count: int, size: int) -> list[Any] | None:
    if given is None:
        return None
    lists = [plain(each) for each in _one_a_row(name, plain(given), count)]
    if any(each and not 0 <= min(each) <= max(each) < size for each in lists):
        raise SettingError(f"{name} has an id outside the {size:,} logits.")
    return lists


def _masks(allowed: Any, logits: torch.Tensor) -> torch.Tensor:
    mask = torch.as_tensor(allowed, device=logits.device)
    if mask.dtype != torch.bool or mask.shape not in (logits.shape, logits.shape[1:]):
        raise SettingError("allowed should be a boolean mask, [rows, vocabulary] or [vocabulary].")
    return mask.expand(logits.shape)

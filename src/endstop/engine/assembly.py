"""Builds an engine: its model, its runner, its drafter, and a cache within the memory bound."""

import warnings

import torch

from endstop.checkpoint import Checkpoint
from endstop.contract.errors import SettingError
from endstop.contract.model_input import PAGE_TOKENS
from endstop.engine.drafts import Drafter, DraftModel, PromptLookup
from endstop.engine.engine import Engine
from endstop.engine.model import load_model
from endstop.engine.options import EngineOptions
from endstop.engine.pages import PagePool
from endstop.engine.routing import RoutingLog
from endstop.engine.runner import Runner
from endstop.engine.runner_choice import choose_runner
from endstop.engine.weights import WeightTable

_CPU_CACHE_BYTES = 4 << 30
_SHARE_OF_FREE_GPU_MEMORY = 0.7


@torch.inference_mode()
def build_engine(checkpoint: Checkpoint, options: EngineOptions, context_length: int) -> Engine:
    model = load_model(checkpoint.model, options, checkpoint.trust_remote_code, checkpoint.revision)
    weights = WeightTable(model)
    runners = [choose_runner(model, options.runner, context_length, bool(options.draft))]
    draft = _draft_checkpoint(checkpoint, options)
    if draft:
        draft_model = load_model(draft.model, options, draft.trust_remote_code)
        longest = min(context_length, draft.usable_context(None))
        runners.append(choose_runner(draft_model, "auto", longest, has_draft=True))
    page_count = _page_count(runners, options, model.device, context_length)
    if (room := page_count * PAGE_TOKENS) < context_length:
        warnings.warn(
            f"The KV cache holds {room:,} tokens, so that is the context length in place of "
            f"{context_length:,}. Raise kv_cache_bytes, or set max_model_len.",
            stacklevel=2,
        )
    runners[0].reserve(page_count)
    drafter: Drafter | None = PromptLookup() if options.draft else None
    if draft:
        vocab_size = min(draft.model_vocab_size, checkpoint.model_vocab_size)
        drafter = DraftModel(runners[1], page_count, draft.usable_context(None), vocab_size)
    pool = PagePool(page_count, shares_prefixes=runners[0].name == "packed")
    usable = min(room, context_length)
    parts = runners[0], weights, pool, drafter, RoutingLog(model, page_count)
    return Engine(checkpoint, options, *parts, model.device, usable)


def _draft_checkpoint(checkpoint: Checkpoint, options: EngineOptions) -> Checkpoint | None:
    if options.draft in (None, "lookup"):
        return None
    draft = Checkpoint.load(str(options.draft), trust_remote_code=checkpoint.trust_remote_code)
    pairs = zip(draft.token_bytes, checkpoint.token_bytes, strict=False)
    if any(ours and theirs and ours != theirs for ours, theirs in pairs):
        raise SettingError(
            f"{draft.model} has another vocabulary than the model. Use draft='lookup'."
        )
    return draft


def _page_count(
    runners: list[Runner], options: EngineOptions, device: torch.device, context_length: int
) -> int:
    bound = options.kv_cache_bytes or _CPU_CACHE_BYTES
    if options.kv_cache_bytes is None and device.type == "cuda":
        bound = int(torch.cuda.mem_get_info(device)[0] * _SHARE_OF_FREE_GPU_MEMORY)
    page_bytes = sum(runner.bytes_per_token for runner in runners) * PAGE_TOKENS
    if bound < page_bytes:
        raise SettingError(
            f"kv_cache_bytes is {bound:,}, but one page of {PAGE_TOKENS} tokens takes "
            f"{page_bytes:,} bytes."
        )
    most_in_use = options.max_sequences * -(-context_length // PAGE_TOKENS)
    return min(bound // page_bytes, most_in_use)

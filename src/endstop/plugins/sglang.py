"""The plug-in for SGLang, through its hook registry.

A sampler backend would not do: it sees logits only after the grammar's mask, and SGLang replaces it
on a CPU and in deterministic mode.
"""

import logging
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import sglang
import torch

from endstop.backends.outside import plugin_wire as wire
from endstop.plugins import check_features, check_version
from endstop.plugins.request import PluginRequest, read_order
from endstop.plugins.step import Place, Step, pad_columns, sample_step, warm_up
from endstop.sampling.transfer import index_tensor, to_device

_log = logging.getLogger("endstop")
_TESTED = (1, 0)
_requests: WeakKeyDictionary[Any, PluginRequest | None] = WeakKeyDictionary()  # by SGLang's `Req`


class _WithReq(dict[str, Any]):
    """A request's `custom_params`, which also know their `Req`."""

    def __init__(self, req: Any) -> None:
        super().__init__(req.sampling_params.custom_params)
        self.req = req


def install() -> None:
    check_version("SGLang", sglang.__version__, _TESTED)
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for target, hook, kind in [
        ("managers.scheduler.Scheduler.__init__", _check_flags, HookType.BEFORE),
        ("managers.scheduler.Scheduler.get_init_info", _announce, HookType.AFTER),
        ("sampling.sampling_params.SamplingParams.verify", _admit, HookType.AFTER),
        (
            "sampling.sampling_batch_info.SamplingBatchInfo.set_launch_state",
            _launch,
            HookType.AFTER,
        ),
        ("sampling.sampling_pipeline.SamplingPipeline.sample", _sample, HookType.AROUND),
    ]:
        HookRegistry.register(f"sglang.srt.{target}", hook, kind)


def _order_of(params: Any) -> object:
    return (params.custom_params or {}).get(wire.ORDER_KEY)


def _check_flags(scheduler: Any, server_args: Any, *arguments: Any, **keywords: Any) -> None:
    check_features(
        {
            "speculative decoding": server_args.speculative_algorithm,
            "watermarking": server_args.enable_watermark,
            "a diffusion model": server_args.dllm_algorithm,
            "prefill and decode on separate servers": server_args.disaggregation_mode != "null",
        }
    )


def _announce(info: dict[str, Any], scheduler: Any) -> dict[str, Any]:
    """What a scheduler says when it is ready ends up in /server_info."""
    warm_up(scheduler.model_config.vocab_size, torch.device(scheduler.device))
    return info | {wire.ORDER_KEY: wire.PROTOCOL}


def _admit(_: None, params: Any, vocab_size: int) -> None:
    if (text := _order_of(params)) is not None:
        read_order(text, vocab_size)
        if (params.beam_width or 1) > 1:
            raise ValueError(f"{wire.ORDER_KEY} cannot go with beam search.")


def _launch(_: None, info: Any, reqs: list[Any], *arguments: Any, **keywords: Any) -> None:
    """The sampler is not given the requests, so ours travel in a field that is copied for it."""
    for number, req in enumerate(reqs):
        if req.return_sampling_mask and _order_of(req.sampling_params) is not None:
            info.custom_params = info.custom_params or [None] * len(reqs)
            info.custom_params[number] = _WithReq(req)


def _request_of(req: Any, vocab_size: int) -> PluginRequest | None:
    if req not in _requests:
        try:
            text = _order_of(req.sampling_params)
            _requests[req] = PluginRequest(text, len(req.origin_input_ids), vocab_size)
        except ValueError as error:
            _requests[req] = None
            _log.warning("%s", error)
    return _requests[req]


def _sample(original: Any, pipeline: Any, output: Any, batch: Any, **keywords: Any) -> Any:
    from sglang.srt.sampling.grammar_mask import apply_grammar_mask

    info, logits = batch.sampling_info, output.next_token_logits
    params = enumerate(info.custom_params or ())
    reqs = {n: each.req for n, each in params if isinstance(each, _WithReq)}
    # Where a CUDA graph has sampled already, the client gets no records and fails the request.
    if not reqs or keywords.get("graph_token_ids") is not None:
        return original(pipeline, output, batch, **keywords)
    lengths = (batch.seq_lens if batch.seq_lens_cpu is None else batch.seq_lens_cpu).tolist()
    places = [
        Place(n, _request_of(req, logits.shape[1]), lengths[n], partial(_read_ids, batch, n, req))
        for n, req in reqs.items()
    ]
    masked = None
    if any(req.grammar for req in reqs.values()):
        apply_grammar_mask(masked := logits.clone(), info)
    step = sample_step(logits, masked, places)  # first, since its own sampler overwrites the logits
    token_ids = original(pipeline, output, batch, **keywords)
    step.replace_tokens(token_ids)
    pipeline.sampler._sync_token_ids_across_tp(token_ids, info)  # as it did for its own
    _replace_masks(output.sampling_mask_output, info.sampling_mask_batch_indices, step)
    return token_ids


def _read_ids(batch: Any, number: int, req: Any, start: int, stop: int) -> list[int]:
    prompt = req.origin_input_ids
    token_ids = [
        *prompt[start:stop],
        *req.output_ids[max(0, start - len(prompt)) : max(0, stop - len(prompt))],
    ]
    if len(token_ids) < stop - start:  # the overlap scheduler has not handed the last one over yet
        ends = np.cumsum(batch.extend_seq_lens_cpu) if batch.forward_mode.is_extend() else None
        token_ids.append(int(batch.input_ids[number if ends is None else ends[number] - 1]))
    if len(token_ids) != stop - start:
        raise RuntimeError("SGLang is more than one token ahead of its request's output_ids.")
    return token_ids


def _replace_masks(masks: Any, rows_with_masks: torch.Tensor, step: Step) -> None:
    device = step.records.device
    places = torch.searchsorted(rows_with_masks, index_tensor(step.numbers, device))
    width = max(masks.token_ids.shape[1], step.records.shape[1])
    masks.token_ids = pad_columns(masks.token_ids, width)
    masks.token_ids[places] = pad_columns(step.records, width)
    masks.lengths[places] = to_device(np.array(step.lengths, np.int32), device)
    masks.statuses.index_fill_(0, places, 0)

"""The plug-in for vLLM. It is a general plug-in that wraps the sampler.

A logits processor would not do: it cannot give logprobs or a mask, sees a grammar's logits only
after the mask, and is refused by the CPU runner.
"""

import functools
import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import torch
import vllm

from endstop.backends.outside import plugin_wire as wire
from endstop.plugins import check_features, check_version
from endstop.plugins.request import PluginRequest, read_order
from endstop.plugins.step import Place, Step, sample_step, warm_up

_log = logging.getLogger("endstop")
_TESTED = (0, 35)
# The sampler and the grammar worker: of the runner for GPUs, and of that for CPUs without Triton.
_GPU_RUNNER = "gpu.sample.sampler:Sampler", "gpu.structured_outputs:StructuredOutputsWorker"
_CPU_RUNNER = "cpu.sampler:CPUSampler", "cpu.structured_outputs:CPUStructuredOutputsWorker"
# For each sampler, Endstop's requests by their slot in the runner's tables.
_requests: WeakKeyDictionary[Any, dict[int, PluginRequest | None]] = WeakKeyDictionary()
_before_the_masks = threading.local()  # `logits`, from the grammar worker to the sampler


def install() -> None:
    check_version("vLLM", vllm.__version__, _TESTED)
    front_end = _find("vllm.v1.engine.input_processor:InputProcessor")
    front_end.endstop_protocol = wire.PROTOCOL  # by which an LLM in this process finds it
    _wrap(front_end, "__init__", _start_front_end)
    _wrap(front_end, "_validate_params", _admit)
    _wrap(_find("vllm.v1.core.sched.scheduler:Scheduler"), "__init__", _start_scheduler)
    _wrap(_find("vllm.v1.worker.worker_base:WorkerWrapperBase"), "init_device", _start_worker)


def _find(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(import_module(module), attribute)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the original method first."""
    original = getattr(owner, name)
    if getattr(original, "endstop_wrapper", None) is not wrapper:

        @functools.wraps(original)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        wrapped.endstop_wrapper = wrapper  # type: ignore[attr-defined]
        setattr(owner, name, wrapped)


def _order_of(params: Any) -> object:
    return (getattr(params, "extra_args", None) or {}).get(wire.ORDER_KEY)


def _check_config(config: Any) -> None:
    check_features(
        {
            "speculative decoding": config.speculative_config,
            "watermarking": config.watermark_config,
            "--masked-token-ids": config.model_config.masked_token_ids,
            "a diffusion model": config.model_config.is_diffusion,
            "--enable-batch-sharded-sampling": config.parallel_config.enable_batch_sharded_sampling,
            "--return-sampling-mask": config.model_config.return_sampling_mask,
        }
    )


def _start_front_end(original: Any, front_end: Any, *arguments: Any, **keywords: Any) -> None:
    original(front_end, *arguments, **keywords)
    _check_config(front_end.vllm_config)


def _admit(original: Any, front_end: Any, params: Any, *arguments: Any, **keywords: Any) -> Any:
    if (text := _order_of(params)) is not None:
        try:
            read_order(text, front_end.model_config.get_vocab_size())
        except ValueError as error:
            raise _find("vllm.exceptions:VLLMValidationError")(str(error)) from None
    return original(front_end, params, *arguments, **keywords)


def _start_scheduler(original: Any, scheduler: Any, *arguments: Any, **keywords: Any) -> None:
    original(scheduler, *arguments, **keywords)
    scheduler.return_sampling_mask = True  # so that it passes the records on


def _start_worker(original: Any, worker: Any) -> None:
    _check_config(worker.vllm_config)
    original(worker)
    is_standalone = _find("vllm.platforms:current_platform").uses_standalone_cpu_model_runner()
    names = _CPU_RUNNER if is_standalone else _GPU_RUNNER
    sampler, grammar_worker = (_find(f"vllm.v1.worker.{name}") for name in names)
    _wrap(sampler, "add_request", _add_request)
    _wrap(sampler, "__call__", _sample)
    _wrap(grammar_worker, "apply_grammar_bitmask", _apply_masks)
    warm_up(worker.vllm_config.model_config.get_vocab_size(), worker.device)


def _add_request(original: Any, sampler: Any, slot: int, params: Any) -> None:
    original(sampler, slot, params)
    requests, states = _requests.setdefault(sampler, {}), sampler.req_states
    requests.pop(slot, None)
    if (text := _order_of(params)) is not None:
        lengths = getattr(states.prompt_len, "np", states.prompt_len)  # a GPU's table has two sides
        try:
            requests[slot] = PluginRequest(text, int(lengths[slot]), states.vocab_size)
        except ValueError as error:
            requests[slot] = None
            _log.warning("%s", error)


def _apply_masks(original: Any, worker: Any, logits: torch.Tensor, batch: Any, *rest: Any) -> None:
    slots = batch.idx_mapping_np.tolist()
    ours = (requests.get(slot) for requests in _requests.values() for slot in slots)
    if any(request and request.has_grammar for request in ours):
        _before_the_masks.logits = logits.clone()
    original(worker, logits, batch, *rest)


def _sample(original: Any, sampler: Any, logits: torch.Tensor, batch: Any) -> Any:
    unmasked, requests = vars(_before_the_masks).pop("logits", None), _requests.get(sampler, {})
    ours = [(n, slot) for n, slot in enumerate(batch.idx_mapping_np.tolist()) if slot in requests]
    if not ours:
        return original(sampler, logits, batch)
    table = sampler.req_states.all_token_ids
    token_ids, lengths = getattr(table, "gpu", table), batch.seq_lens_cpu_upper_bound.tolist()

    def read_ids(slot: int, start: int, stop: int) -> Any:
        return token_ids[slot, start:stop].tolist()

    places = [Place(n, requests[s], lengths[n], functools.partial(read_ids, s)) for n, s in ours]
    masked = None if unmasked is None else logits
    step = sample_step(logits if unmasked is None else unmasked, masked, places)
    output = original(sampler, logits, batch)
    step.replace_tokens(output.sampled_token_ids.view(-1))
    output.sampling_mask_tensors = _RecordTensors(step)
    return output


class _RecordTensors:
    """Stands in for vLLM's `SamplingMaskTensors`."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def to_cpu_nonblocking(self) -> "_RecordTensors":
        records = self._step.records.to("cpu", non_blocking=True)
        return _RecordTensors(replace(self._step, records=records))

    def tolists(self, num_sampled_tokens: object = None) -> "_RecordLists":
        step = self._step
        rows = zip(step.numbers, step.records.cpu().numpy(), step.lengths, strict=True)
        return _RecordLists({number: record[:length] for number, record, length in rows})


class _RecordLists(dict[int, Any]):
    """Stands in for `SamplingMaskLists`. Other clients' requests get no mask, as before."""

    def slice_request(self, number: int, count: int) -> Any:
        return _find("vllm.v1.outputs:SamplingMaskLists")(self[number]) if number in self else None

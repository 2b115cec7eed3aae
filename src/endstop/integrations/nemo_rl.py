"""NeMo-RL's batches: `GenerationDatumSpec` in, `GenerationOutputSpec` out."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from importlib import import_module
from typing import Any

import torch

from endstop.contract.completion import Completion
from endstop.contract.errors import SettingError
from endstop.contract.layers import is_neutral
from endstop.contract.request import Request
from endstop.llm import LLM


class NemoGeneration:
    """The generating half of NeMo-RL's `GenerationInterface`, over any `LLM`."""

    def __init__(self, llm: LLM, pad_token_id: int | None = None) -> None:
        if not is_neutral("thinking_budget", llm.params.thinking_budget):
            raise SettingError(
                "NeMo-RL's batches cannot keep a thinking_budget's inserted tokens out of the "
                "loss. Leave it out."
            )
        self.llm = llm
        default = llm.checkpoint.tokenizer.pad_token_id or 0
        self._pad = default if pad_token_id is None else pad_token_id

    def generate(self, data: Mapping[str, Any], greedy: bool = False) -> Any:
        return self._batch(self.llm.generate(_requests(data, greedy)))

    async def generate_async(
        self, data: Mapping[str, Any], greedy: bool = False
    ) -> AsyncGenerator[tuple[int, Any], None]:
        """Yields each sample's index and a batch of that one row, as it finishes."""

        async def one(index: int, request: Request) -> tuple[int, Any]:
            return index, self._batch(await asyncio.wrap_future(self.llm.submit(request)))

        tasks = [asyncio.create_task(one(*each)) for each in enumerate(_requests(data, greedy))]
        try:
            for task in asyncio.as_completed(tasks):
                yield await task
        finally:
            for unfinished in tasks:
                unfinished.cancel()

    def _batch(self, completions: list[Completion]) -> Any:
        """Prompt and output are contiguous, then padded. A logprob stands at its own token."""
        lengths = [len(each.prompt_token_ids) + len(each.token_ids) for each in completions]
        shape = len(completions), max(lengths, default=0)
        output_ids = torch.full(shape, self._pad, dtype=torch.long)
        logprobs = torch.zeros(output_ids.shape, dtype=torch.float32)
        for row, (each, length) in enumerate(zip(completions, lengths, strict=True)):
            output_ids[row, :length] = torch.tensor(each.prompt_token_ids + each.token_ids)
            logprobs[row, len(each.prompt_token_ids) : length] = torch.tensor(each.logprobs)
        generated = [len(each.token_ids) for each in completions]
        truncated = [each.finish_reason != "stop" for each in completions]
        batch = {
            "output_ids": output_ids,
            "logprobs": logprobs,
            "generation_lengths": torch.tensor(generated, dtype=torch.long),
            "unpadded_sequence_lengths": torch.tensor(lengths, dtype=torch.long),
            "truncated": torch.tensor(truncated, dtype=torch.bool),
        }
        try:
            return import_module("nemo_rl.distributed.batched_data_dict").BatchedDataDict(batch)
        except ImportError:
            return batch


def _requests(data: Mapping[str, Any], greedy: bool) -> list[Request]:
    """Lengths come from `input_lengths`, never from the padding, which may equal EOS."""
    rows, lengths = data["input_ids"], data["input_lengths"]
    stops = data.get("stop_strings") or [None] * len(rows)
    if not len(rows) == len(lengths) == len(stops):
        raise SettingError(
            "input_ids, input_lengths and stop_strings need one entry for each sample."
        )
    return [
        Request(row[: int(length)], stop=stop, greedy=greedy or None, n=1, logprobs=0)
        for row, length, stop in zip(rows, lengths, stops, strict=True)
    ]

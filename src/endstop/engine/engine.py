"""`Engine`: one step is schedule, run, sample, finish."""

import warnings

import torch

from endstop.checkpoint import Checkpoint
from endstop.contract.errors import EndstopError, EngineError, SamplingError, SettingError
from endstop.contract.sample import Chunk
from endstop.contract.stop_matcher import StopMatcher
from endstop.engine.model import load_model
from endstop.engine.options import EngineOptions
from endstop.engine.pages import PAGE_TOKENS, PagePool
from endstop.engine.runner_choice import choose_runner
from endstop.engine.scheduler import Scheduler
from endstop.engine.sequence import Sequence, Span
from endstop.sampling.logprobs import top_logprobs
from endstop.sampling.reference import sample_row

_CPU_CACHE_BYTES = 4 << 30
_SHARE_OF_FREE_GPU_MEMORY = 0.7

Outcome = tuple[Sequence, Chunk | EndstopError]


class Engine:
    """Not thread-safe: one thread adds, removes and steps."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, context_length: int) -> None:
        self._checkpoint = checkpoint
        self._matchers: dict[Sequence, StopMatcher] = {}
        model = load_model(checkpoint, options)
        with torch.inference_mode():
            self.runner = choose_runner(model, options.runner)
            page_count = self._page_count(options, model.device, context_length)
            self.runner.reserve(page_count)
        self.context_length = min(context_length, page_count * PAGE_TOKENS)
        if self.context_length < context_length:
            warnings.warn(
                f"The KV cache holds {self.context_length:,} tokens, so that is the context length "
                f"in place of {context_length:,}. Raise kv_cache_bytes, or set max_model_len.",
                stacklevel=2,
            )
        self.scheduler = Scheduler(
            PagePool(page_count),
            options.max_batch_tokens,
            options.max_sequences,
            self.runner.splits_prompts,
        )

    def add(self, sequence: Sequence) -> None:
        matcher = self._matchers[sequence] = StopMatcher(self._checkpoint, sequence.sample.params)
        matcher.feed(sequence.output_token_ids)
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence, None)
        self.scheduler.remove(sequence)

    @torch.inference_mode()
    def step(self) -> list[Outcome]:
        spans = self.scheduler.schedule()
        try:
            logits = self.runner.run(spans)
        except Exception as error:  # such as running out of memory; the next step may fit
            failure = f"The model failed: {type(error).__name__}: {error}"
            return [self._fail(span.sequence, EngineError(failure)) for span in spans]
        outcomes: list[Outcome] = []
        for span, rows in zip(spans, logits.split([s.logit_count for s in spans]), strict=True):
            try:
                if chunk := self._advance(span, rows):
                    outcomes.append((span.sequence, chunk))
            except SamplingError as error:
                outcomes.append(self._fail(span.sequence, error))
        return outcomes

    def _advance(self, span: Span[Sequence], logits: torch.Tensor) -> Chunk | None:
        sequence = span.sequence
        sequence.computed = span.stop
        if span.stop < len(sequence.token_ids):
            _score_prompt(sequence, span.first_logit, logits)
            return None
        _score_prompt(sequence, span.first_logit, logits[:-1])
        params, is_first = sequence.sample.params, not sequence.output_token_ids
        draw = sample_row(logits[-1], sequence.next_row())
        sequence.append(draw.token_id)

        chunk = Chunk([draw.token_id])
        if draw.logprob is not None:
            chunk.logprobs = [draw.logprob]
        if draw.top_logprobs is not None:
            chunk.top_logprobs = [draw.top_logprobs]
        if is_first and params.prompt_logprobs is not None:
            chunk.prompt_logprobs = sequence.prompt_logprobs
            chunk.prompt_top_logprobs = sequence.prompt_top_logprobs
        matcher = self._matchers[sequence]
        matcher.feed(chunk.token_ids)
        if matcher.finish_reason:
            self.remove(sequence)
        return chunk

    def _fail(self, sequence: Sequence, error: EndstopError) -> Outcome:
        self.remove(sequence)
        return sequence, error

    def _page_count(self, options: EngineOptions, device: torch.device, context_length: int) -> int:
        bound = options.kv_cache_bytes or _CPU_CACHE_BYTES
        if options.kv_cache_bytes is None and device.type == "cuda":
            bound = int(torch.cuda.mem_get_info(device)[0] * _SHARE_OF_FREE_GPU_MEMORY)
        page_bytes = self.runner.bytes_per_token * PAGE_TOKENS
        if bound < page_bytes:
            raise SettingError(
                f"kv_cache_bytes is {bound:,}, but one page of {PAGE_TOKENS} tokens takes "
                f"{page_bytes:,} bytes."
            )
        most_in_use = options.max_sequences * -(-context_length // PAGE_TOKENS)
        return min(bound // page_bytes, most_in_use)


def _score_prompt(sequence: Sequence, first_position: int, logits: torch.Tensor) -> None:
    """Record the logprobs of the prompt tokens that follow these rows: [rows, vocabulary]."""
    top_count = sequence.sample.params.prompt_logprobs
    for position, row in enumerate(logits, first_position):
        logprobs = row.float().log_softmax(0)
        sequence.prompt_logprobs.append(float(logprobs[sequence.token_ids[position + 1]]))
        if top_count:
            sequence.prompt_top_logprobs.append(top_logprobs(logprobs, top_count))

import asyncio
import copy
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import torch
import xgrammar

from tensorrt_llm import version
from testbed.scripted_model import ScriptedModel

if f"xgrammar-{version.XGRAMMAR}-" not in xgrammar.__file__:
    raise ImportError("Import tensorrt_llm before xgrammar, so that it gets the one that it pins.")


class RequestError(RuntimeError):
    pass


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: object = None
    regex: str | None = None
    grammar: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = 32
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    embedding_bias: torch.Tensor | None = None
    end_id: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None
    if version.HAS_SAMPLED_LOGPROBS:
        logprobs_mode: str = "raw"
    guided_decoding: GuidedDecodingParams | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True

    def __post_init__(self):
        if self.top_k is not None and self.top_k < 0:
            raise ValueError(f"require top_k >= 0, got top_k={self.top_k}")
        if getattr(self, "logprobs_mode", "raw") not in ("raw", "processed"):
            raise ValueError(f"{self.logprobs_mode!r} is not a valid LogprobMode")
        if isinstance(self.stop, str):
            self.stop = [self.stop]

    @property
    def is_greedy(self):
        unset = self.temperature is None and self.top_p is None and self.top_k is None
        by_min_p = self.min_p == 1 and version.HAS_PENALTIES_AND_MIN_P
        return unset or 0 in (self.temperature, self.top_p) or self.top_k == 1 or by_min_p


@dataclass
class CompletionOutput:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    stop_reason: object = None


_DEFAULT_ARGS = {
    "max_seq_len": 2048,
    "max_num_tokens": 8192,
    "enable_chunked_prefill": False,
    "guided_decoding_backend": None,
    "sampler_type": "auto",
    "speculative_config": None,  # any value plays one-model speculation, before it had checks
    **dict.fromkeys(("revision", "trust_remote_code", "max_input_len")),
}


class LLM:
    def __init__(self, model, **arguments):
        if unknown := arguments.keys() - _DEFAULT_ARGS.keys():
            raise ValueError(f"LLM got invalid argument: {unknown.pop()}")
        self.args = args = SimpleNamespace(**_DEFAULT_ARGS | arguments)
        self.model = ScriptedModel(model)
        self.tokenizer = self.model.tokenizer
        self.steps, self.cache_salts = 0, set()
        self.generator = torch.Generator().manual_seed(42)  # for all requests with no seed
        self.compiler = args.guided_decoding_backend and xgrammar.GrammarCompiler(
            xgrammar.TokenizerInfo.from_huggingface(
                self.tokenizer,
                vocab_size=self.model.checkpoint.model_vocab_size,
                stop_token_ids=[self.tokenizer.eos_token_id],
            )
        )

    def drop_what_is_ignored(self, params):
        args = self.args
        ignored = ["embedding_bias"] if args.speculative_config else []
        is_cpp = args.sampler_type == "TRTLLMSampler"
        if args.speculative_config or not (version.HAS_PENALTIES_AND_MIN_P or is_cpp):
            ignored += ["repetition_penalty", "presence_penalty", "frequency_penalty", "min_p"]
        if not (version.HAS_SEEDS or is_cpp):
            ignored.append("seed")
        if params.logprobs == 0 and not version.HAS_SAMPLED_LOGPROBS:
            ignored.append("logprobs")
        return replace(params, **dict.fromkeys(ignored))

    def generate_async(self, inputs, sampling_params, *, streaming=False, cache_salt=None):
        self.cache_salts.add(cache_salt)  # it has no prefix cache to split
        if len(inputs) >= self.args.max_seq_len:
            raise RequestError("the prompt fills max_seq_len, so max_tokens is 0")
        if len(inputs) > self.args.max_num_tokens and not self.args.enable_chunked_prefill:
            raise RequestError(
                f"The sum of prompt length ({len(inputs):.1f}), query length (0) should not exceed "
                f"max_num_tokens ({self.args.max_num_tokens})"
            )
        if sampling_params.end_id is None:
            sampling_params.end_id = self.tokenizer.eos_token_id
        elif sampling_params.stop is not None:
            raise ValueError("stop is not processed by tokenizer")
        return RequestOutput(self, inputs, self.drop_what_is_ignored(sampling_params), streaming)

    def shutdown(self):
        pass


class RequestOutput:
    """Every step yields this same object. The engine goes on until it is aborted."""

    def __init__(self, llm, prompt, params, streaming):
        self.outputs, self.finished, self.error = [CompletionOutput()], False, None
        self._llm, self._prompt, self._params = llm, prompt, params
        self._responses = asyncio.Queue()
        self._engine = asyncio.create_task(self._decode(streaming))
        self._engine.add_done_callback(self._report_failure)

    def _report_failure(self, task):
        if not task.cancelled() and task.exception():
            self._responses.put_nowait(RequestError(str(task.exception())))

    def abort(self):
        self._engine.cancel()

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        response, params, output = await self._responses.get(), self._params, self.outputs[0]
        if isinstance(response, RequestError):
            self.error, self.finished = response, True
            raise response
        vars(output).update(vars(response))
        if params.detokenize:
            skip = params.skip_special_tokens
            output.text = self._llm.tokenizer.decode(output.token_ids, skip_special_tokens=skip)
            # The second stage: in list order, on text alone, with no abort.
            if stop := next((each for each in params.stop or () if each in output.text), None):
                end = output.text.index(stop) + len(stop) * params.include_stop_str_in_output
                output.text, output.finish_reason, output.stop_reason = (
                    output.text[:end],
                    "stop",
                    stop,
                )
        self.finished = output.finish_reason is not None
        return self

    async def _decode(self, streaming):
        llm, params, state = self._llm, self._params, CompletionOutput()
        end_id = -1 if params.ignore_eos else params.end_id
        words = [([token], token) for token in params.stop_token_ids or ()]
        words += [(llm.tokenizer.encode(s, add_special_tokens=False), s) for s in params.stop or ()]
        words = [] if params.ignore_eos else words
        room = llm.args.max_seq_len - len(self._prompt)
        matcher = self._matcher()
        generator = llm.generator
        if params.seed is not None or params.is_greedy:  # greedy takes nothing from the stream
            generator = torch.Generator().manual_seed(params.seed or 0)
        while not state.finish_reason:
            await asyncio.sleep(0)
            llm.steps += 1
            logits = self._edited_logits(state.token_ids, end_id, matcher)
            processed = _filtered(logits, params)
            token = int(torch.multinomial(processed.softmax(0), 1, generator=generator))
            state.token_ids.append(token)
            if matcher:
                matcher.accept_token(token)
            if params.logprobs is not None:
                is_raw = getattr(params, "logprobs_mode", "raw") == "raw"
                scores = (logits if is_raw else processed).log_softmax(0)
                listed = [token] if version.HAS_SAMPLED_LOGPROBS else []
                listed += scores.topk(params.logprobs).indices.tolist()
                state.logprobs.append(
                    {t: SimpleNamespace(logprob=float(scores[t])) for t in listed}
                )

            history = self._prompt + state.token_ids  # a stop word may begin in the prompt
            word = next((each for each in words if history[-len(each[0]) :] == each[0]), None)
            if token == end_id:
                state.finish_reason = "stop"
            elif len(state.token_ids) == min(params.max_tokens or room, room):
                state.finish_reason = "length"  # it beats a stop word
            elif word:
                state.finish_reason, state.stop_reason = "stop", word[1]
                if not params.include_stop_str_in_output:
                    del state.token_ids[-len(word[0]) :]  # the logprobs stay
            if state.finish_reason or (streaming and len(state.token_ids) % 3):
                self._responses.put_nowait(_snapshot(state))  # some steps hold two tokens

    def _matcher(self):
        guide, compiler = self._params.guided_decoding, self._llm.compiler
        if not (guide and compiler):
            return None
        if guide.grammar and self._llm.args.guided_decoding_backend == "llguidance":
            raise ValueError("Guided decoding error: LLGuidance matcher error: expected Lark")
        if guide.grammar:
            compiled = compiler.compile_grammar(guide.grammar)
        else:
            compiled = compiler.compile_regex(guide.regex) if guide.regex else None
        compiled = compiled or compiler.compile_json_schema(guide.json)
        return xgrammar.GrammarMatcher(compiled)

    def _edited_logits(self, output, end_id, matcher):
        params, history = self._params, self._prompt + output
        logits = self._llm.model.logits(history)
        if params.embedding_bias is not None:
            logits += params.embedding_bias
        for token in set(history):
            logits[token] *= (params.repetition_penalty or 1) ** (-1 if logits[token] > 0 else 1)
        ignored = min(params.prompt_ignore_length or 0, len(self._prompt))
        for token, count in Counter(history[ignored:]).items():
            logits[token] -= (params.presence_penalty or 0) + (
                params.frequency_penalty or 0
            ) * count
        if end_id >= 0 and len(output) < (params.min_tokens or 0):
            logits[end_id] = -math.inf  # and no other stop id
        if matcher and not matcher.is_terminated():
            mask = xgrammar.allocate_token_bitmask(1, len(logits))
            matcher.fill_next_token_bitmask(mask)
            xgrammar.apply_token_bitmask_inplace(logits[None], mask, vocab_size=len(logits))
        return logits


def _snapshot(state):
    return CompletionOutput(**{name: copy.copy(value) for name, value in vars(state).items()})


def _filtered(logits, params):
    scores = logits if params.is_greedy else logits / (params.temperature or 1)
    ranked, order = scores.sort(descending=True, stable=True)
    ranked[1 if params.is_greedy else params.top_k or len(ranked) :] = -math.inf
    chances = ranked.softmax(0)
    if (params.top_p or 1) < 1:
        ranked[chances.cumsum(0) - chances >= params.top_p] = -math.inf
    ranked[chances < (params.min_p or 0) * chances[0]] = -math.inf
    return torch.empty_like(scores).scatter_(0, order, ranked)

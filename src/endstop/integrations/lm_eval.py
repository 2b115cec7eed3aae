"""A model for lm-evaluation-harness. Importing this registers it as `endstop`."""

from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from endstop.contract.completion import Completion
from endstop.contract.errors import SettingError
from endstop.contract.request import Request
from endstop.llm import LLM

_DEFAULT_NEW_TOKENS = 256


@register_model("endstop")
class EndstopLM(TemplateLM):  # type: ignore[misc]
    """Takes an `LLM`, or `pretrained` and the other arguments of one.

    With `think_end_token`, a task's stops match only after the reasoning, and it gets the answer.
    """

    def __init__(
        self, pretrained: LLM | str, think_end_token: str | int | None = None, **options: Any
    ) -> None:
        super().__init__()
        for name in ("batch_size", "max_batch_size"):  # the backend batches by itself
            options.pop(name, None)
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        self.tokenizer = self.llm.checkpoint.tokenizer
        self.max_length = self.llm.backend.context_length
        checkpoint, closer = self.llm.checkpoint, think_end_token
        if isinstance(closer, int) or (closer and closer.isdigit()):
            closer = checkpoint.text_of(checkpoint.render([int(closer)]))
        self._closer = closer or None
        # Endstop can't follow reasoning that another text closes, so that is cut off afterwards.
        self._knows_closer = bool(closer) and closer == checkpoint.markers.reasoning.closer

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else int(bos)

    @property
    def tokenizer_name(self) -> str:
        return self.llm.checkpoint.model.replace("/", "__")

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        arguments = {"continue_final_message": not add_generation_prompt}
        chat_format = self.llm.checkpoint.chat_format
        return chat_format.write(chat_format.chat(chat_history, None, arguments, False)).plain

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is False or not string:
            return self.llm.checkpoint.encode(string)
        return self.llm.checkpoint.render(string)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        done = self.llm.generate([self._request(*each.args) for each in requests])
        answers = [self._answer(c, each.args[1]) for c, each in zip(done, requests, strict=True)]
        for request, answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, answer)
        return answers

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            token_ids = self.tok_encode(request.args[0])
            longest = self.max_length - 2
            windows = get_rolling_token_windows(token_ids, self.prefix_token_id, longest, 1)
            scored = self._loglikelihood_tokens([(None, *make_disjoint_window(w)) for w in windows])
            totals.append(sum(logprob for logprob, _ in scored))
        return totals

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        prompts = [(context + ending)[1 - self.max_length :] for _, context, ending in requests]
        settings = {"greedy": True, "max_tokens": 1, "min_tokens": 0, "n": 1, "prompt_logprobs": 1}
        done = self.llm.generate(prompts, settings)
        results = []
        for (_key, _context, ending), each in zip(requests, done, strict=True):
            start = len(each.prompt_token_ids) - 1 - len(ending)
            tops = (each.prompt_top_logprobs or [])[start:]
            is_greedy = all(token in top for token, top in zip(ending, tops, strict=True))
            results.append((sum((each.prompt_logprobs or [])[start:]), is_greedy))
        return results

    def _answer(self, completion: Completion, generation: dict[str, Any]) -> str:
        if self._knows_closer:
            return self.llm.checkpoint.chat_format.parse(completion, tools=[]).content
        if self._closer is None:
            return completion.text
        stops = normalize_gen_kwargs(generation, _DEFAULT_NEW_TOKENS)["until"]
        answer = completion.text.rpartition(self._closer)[2].lstrip()
        return str(postprocess_generated_text(answer, stops, None))

    def _request(self, context: str, generation: dict[str, Any]) -> Request:
        settings = dict(normalize_gen_kwargs(generation, _DEFAULT_NEW_TOKENS))
        stop = [each for each in settings.pop("until") if each]
        budget = settings.pop("max_gen_toks")
        if budget >= self.max_length:
            raise SettingError(f"max_gen_toks ({budget}) leaves no room for a prompt. Lower it.")
        # As the harness's own models do, it keeps the end of a prompt that is too long.
        prompt = self.tok_encode(context)[budget - self.max_length :]
        greedy = not settings.pop("do_sample")
        if self._knows_closer:
            settings.setdefault("stop_scope", "answer")
        elif self._closer:
            stop, settings["skip_special_tokens"] = [], False
        return Request(prompt, greedy=greedy, stop=stop, max_tokens=budget, n=1, **settings)

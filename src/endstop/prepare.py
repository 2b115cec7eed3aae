"""From a request to its samples. Python, the server and jobs all prepare requests here."""

import json
from dataclasses import replace

from endstop.chat import notices
from endstop.chat.reply import ChatReplyReader
from endstop.chat.tools import call_rule, clean_tools, is_call_grammar, parameters_by_name
from endstop.checkpoint import Checkpoint
from endstop.contract import layers, seeds
from endstop.contract.errors import SettingError
from endstop.contract.model_input import SharedTokenIds
from endstop.contract.params import CONSTRAINTS, Kind, SamplingParams, as_params
from endstop.contract.request import Request
from endstop.contract.sample import Sample
from endstop.contract.stop_automaton import stop_automaton


class PreparedRequest(Request):
    """A request with its prompt rendered and its layers resolved. An LLM runs it as it is."""

    def __init__(self, request: Request, resolved: SamplingParams, sample: Sample) -> None:
        super().__init__(sample.prompt_token_ids, request.params)
        self.resolved = resolved
        self.sample = sample  # what its samples have in common

    def samples(self, request_index: int, seed: int | None, always_seeded: bool) -> list[Sample]:
        """The `n` samples, each with the seed that replays it."""
        count, params = self.resolved.n, self.sample.params
        if self.resolved.beam_width > 1:  # they are the best `n` of one search, which draws nothing
            own = [params.model_copy(update={"seed": None})] * count
        else:
            if seed is None and always_seeded and self.resolved.temperature > 0:
                seed = seeds.fresh_seed()
            seeded = (
                {} if seed is None else {"seed": seeds.sample_seed(seed, i)} for i in range(count)
            )
            own = [params.model_copy(update={"n": 1, **each}) for each in seeded]
        return [
            replace(self.sample, params=each, request_index=request_index, index=index)
            for index, each in enumerate(own)
        ]


class Preparer:
    """Prepares prompts that have the same layers of settings, which it resolves only once."""

    def __init__(
        self, checkpoint: Checkpoint, context_length: int, *all_layers: SamplingParams
    ) -> None:
        self._checkpoint, self._context_length = checkpoint, context_length
        params = self.resolved = layers.resolve(*all_layers)
        self._has_scope = any("constraint_scope" in each.model_fields_set for each in all_layers)
        for name in ("stop_token_ids", "logit_bias"):
            highest = max(getattr(params, name) or [0])
            if highest >= checkpoint.model_vocab_size:
                raise SettingError(
                    f"{name} has id {highest}, outside the model's vocabulary of "
                    f"{checkpoint.model_vocab_size:,}. Use ids from this model's tokenizer."
                )
        self._stop_set = checkpoint.stop_set(params)
        self._bad_word_ids = checkpoint.bad_word_ids(params.bad_words)
        stop_automaton(params.stop)  # cached here, where a large request is off the event loop

    def prepare(
        self,
        request: Request,
        *,
        on_chat_route: bool = False,
        reads_reasoning: bool = True,
        calls_beside_schema: bool = False,
    ) -> PreparedRequest:
        """Render the prompt, and fit the token budget into the context.

        With `calls_beside_schema`, a `json_schema` holds only for an output that calls no tool.
        """
        checkpoint = self._checkpoint
        prompt = checkpoint.render(request, self._context_length)
        prompt = SharedTokenIds.of(prompt) if self.resolved.n > 1 else prompt
        reply = self.reply_reader(request, prompt, reads_reasoning)
        reply = self._with_call_grammar(request, reply, calls_beside_schema)
        params, reasoning = reply.params, None
        if params.constraint or layers.is_in_use(params, Kind.REASONING):
            params = self._with_scope(params, prompt, on_chat_route)
            reasoning = checkpoint.markers.of_prompt(prompt, params)
        self._check_end_markers(prompt, request)
        room = self._context_length - len(prompt)
        budget = min(params.max_tokens or room, room)
        fitted = {"max_tokens": budget, "min_tokens": min(params.min_tokens, budget)}
        sample = Sample(
            prompt_token_ids=prompt,
            params=params.model_copy(update=fitted),
            stop_set=self._stop_set,
            ending_ids=checkpoint.ending_ids(params),
            bad_word_ids=self._bad_word_ids,
            reasoning=reasoning,
            reply=reply if params is reply.params else replace(reply, params=params),
        )
        return PreparedRequest(request, params, sample)

    def reply_reader(
        self, request: Request, prompt: list[int], reads_reasoning: bool = True
    ) -> ChatReplyReader:
        is_chat = request.has_messages or request.tools is not None
        tools = parameters_by_name(clean_tools(request.tools)) if is_chat else None
        most_calls = 1 if request.parallel_tool_calls is False else None
        most_calls = 0 if tools == {} or request.tool_choice == "none" else most_calls
        chat_format = self._checkpoint.chat_format
        return ChatReplyReader(
            chat_format, prompt, self.resolved, tools, is_chat, reads_reasoning, most_calls
        )

    def _with_call_grammar(
        self, request: Request, reply: ChatReplyReader, beside_schema: bool
    ) -> ChatReplyReader:
        """A forced call replaces a lower layer's constraint. Otherwise any constraint stays."""
        params, tools = self.resolved, clean_tools(request.tools)
        schema = json.dumps(params.json_schema) if beside_schema else None
        rule = call_rule(tools, request.tool_choice, request.parallel_tool_calls, schema)
        if rule is None or (params.constraint and not (rule.is_forced or schema)):
            return reply
        if request.params.constraint and not schema:
            raise SettingError("A tool_choice that forces a call cannot go with a constraint.")
        grammar = reply.chat_format.call_grammar(rule, reply.prompt_token_ids)
        others = params.given() | dict.fromkeys((*CONSTRAINTS, "constraint_scope"))
        return replace(reply, params=as_params(others, grammar=grammar.ebnf), call_grammar=grammar)

    def _with_scope(
        self, params: SamplingParams, prompt: list[int], on_chat_route: bool
    ) -> SamplingParams:
        is_whole = params.constraint and params.constraint_scope == "output"
        if not is_whole or is_call_grammar(params.grammar):
            return params
        if not self._checkpoint.markers.ends_in_reasoning(prompt):
            return params
        if on_chat_route and not self._has_scope:
            return params.model_copy(update={"constraint_scope": "answer"})
        notices.warn(
            f"The prompt ends in open reasoning, and {params.constraint} applies from the first "
            'token, inside it. To let the model reason first, give constraint_scope="answer".'
        )
        return params

    def _check_end_markers(self, prompt: list[int], request: Request) -> None:
        """A chat's end marker is never added to the stop set on a guess."""
        checkpoint, bridging = self._checkpoint, self._checkpoint.chat_format.bridging
        for marker in {bridging.end_marker, bridging.call_end_marker if request.tools else None}:
            if marker is None or marker in checkpoint.eos_token_ids or marker in self._stop_set:
                continue
            text = checkpoint.text_of([marker])
            is_chat = request.has_messages or request.tools is not None or marker in prompt
            if is_chat and not any(stop in text for stop in self.resolved.stop):
                notices.warn(
                    f"The chat template ends a turn with {text}, which no file declares as EOS, so "
                    f"the model runs past it. Give stop_token_ids=[{marker}], or run doctor --fix."
                )


def prepare(
    checkpoint: Checkpoint, context_length: int, request: Request, *lower_layers: SamplingParams
) -> PreparedRequest:
    """One request, over the layers beneath its own."""
    return Preparer(checkpoint, context_length, *lower_layers, request.params).prepare(request)

"""The contract suite's subject for /v1/responses and /v1/messages, through the official SDKs."""

from dataclasses import dataclass, field

import anthropic
import openai

from endstop import RefusedError
from endstop.contract.vocabulary import whole_text
from endstop.diagnose.case import LeftOutError
from endstop.diagnose.subject import Answer
from tests.support.dialects import user

# The probe's script is then the whole prompt.
PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_FINISH_REASONS = {"completed": "stop", "end_turn": "stop", "stop_sequence": "stop"}


@dataclass
class DialectSubject:
    checkpoint: object
    url: str
    dialect: str
    tells_stop_reason: bool = True
    approximate: list = field(default_factory=list)
    curl: str = ""

    def __post_init__(self):
        options = {"api_key": "none", "max_retries": 0}
        self._openai = openai.OpenAI(base_url=f"{self.url}/v1", **options)
        self._anthropic = anthropic.Anthropic(base_url=self.url, **options)

    def ask(self, prompt, settings, repeats=1):
        return [self._answer(prompt, settings, False) for _ in range(repeats)]

    def ask_streamed(self, prompt, settings):
        return self._answer(prompt, settings, True)

    def derender(self, trial, streamed):
        raise LeftOutError("it has no derender")

    def _answer(self, prompt, settings, stream):
        text, settings = whole_text(self.checkpoint.bytes_of(prompt)), dict(settings)
        messages = [user(text)]
        if text is None or self.checkpoint.encode(text) != prompt:  # no text has these ids
            messages = [user("a"), {"role": "assistant", "content": "b"}]
            settings["required_prefix_token_ids"] = prompt
        unspelled = {"n", "prompt_logprobs", *(["logprobs"] * (self.dialect == "messages"))}
        if unspelled & settings.keys():
            raise LeftOutError("it has no such field")
        settings |= {"return_token_ids": True, "escape_control_tokens": False}
        try:
            answer, ending, own = getattr(self, f"_by_{self.dialect}")(messages, settings, stream)
        except (openai.BadRequestError, anthropic.BadRequestError) as error:
            raise RefusedError(error.message) from None
        assert own["prompt_token_ids"] == prompt
        assert _FINISH_REASONS.get(ending, "length") == own["finish_reason"].replace(
            "repetition", "length"
        )
        answer.finish_reason, answer.stop_reason = own["finish_reason"], own["stop_reason"]
        answer.token_ids, answer.seed = own["token_ids"], own.get("seed")
        self.approximate = own.get("approximate", [])
        return answer

    def _by_responses(self, messages, settings, stream):
        asked = {"model": "", "input": messages}
        asked["max_output_tokens"] = settings.pop("max_tokens", None)
        if (top_count := settings.pop("logprobs", None)) is not None:
            asked |= {"include": ["message.output_text.logprobs"], "top_logprobs": top_count}
        reply = self._openai.responses.create(**asked, stream=stream, extra_body=settings)
        if stream:
            events = list(reply)
            reply = events[-1].response
            deltas = [each.delta for each in events if each.type == "response.output_text.delta"]
            assert "".join(deltas) == reply.output_text
        answer = Answer(reply.output_text, None, reply.usage.output_tokens)
        scored = reply.output[0].content[0].logprobs
        answer.logprobs = [each.logprob for each in scored]
        answer.top_logprobs = [{t.token: t.logprob for t in each.top_logprobs} for each in scored]
        return answer, reply.status, reply.endstop

    def _by_messages(self, messages, settings, stream):
        asked = {"model": "", "messages": messages}
        asked["max_tokens"] = settings.pop("max_tokens", None) or 1000
        asked |= {"stop_sequences": settings.pop("stop", None), "extra_body": settings}
        if stream:
            with self._anthropic.messages.stream(**asked) as events:
                own = next(each for each in events if each.type == "message_delta").endstop
                reply = events.get_final_message()
        else:
            own = (reply := self._anthropic.messages.create(**asked)).endstop
        said = "".join(each.text for each in reply.content)
        return Answer(said, None, reply.usage.output_tokens), reply.stop_reason, own

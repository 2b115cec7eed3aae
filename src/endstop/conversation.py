"""`Conversation`: a multi-turn rollout as one exact sequence of token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from endstop.checkpoint import Checkpoint
from endstop.checkpoint.turns import tokens_after_turn
from endstop.contract.completion import Completion
from endstop.contract.errors import PromptError
from endstop.contract.request import Messages, Prompt, Request


class Conversation:
    """Give `token_ids` to the LLM as the prompt, and `extend` with what it sampled.

    `loss_mask` is 1 for each sampled token, and 0 for the prompt and for what was inserted.
    `logprobs` is 0 wherever the mask is, and `None` if any turn was sampled without logprobs.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        prompt: Prompt,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._checkpoint, self._template = checkpoint, (tools, chat_template_kwargs)
        request = Request(prompt, tools=tools, chat_template_kwargs=chat_template_kwargs)
        self.token_ids = checkpoint.render(request)
        self.prompt_length = len(self.token_ids)
        self.loss_mask = [0] * self.prompt_length
        self.logprobs: list[float] | None = [0.0] * self.prompt_length
        self._messages = [each for each in prompt if isinstance(each, Mapping)]

    def extend(self, completion: Completion, then: str | Messages | Mapping[str, Any] = ()) -> None:
        """Add the completion's tokens, and then text as it is, or messages through the template."""
        if completion.prompt_token_ids != self.token_ids:
            raise PromptError(
                "The completion was not generated from this conversation's token_ids. Use those."
            )
        messages = [] if isinstance(then, str) else [then] if isinstance(then, Mapping) else [*then]
        inserted = self._checkpoint.encode(then) if isinstance(then, str) else []
        if messages:
            if not self._messages:
                raise PromptError(
                    "This conversation did not begin with messages. Extend it with text."
                )
            last = (completion.token_ids or self.token_ids)[-1]
            around = self._messages, messages, *self._template
            inserted = tokens_after_turn(self._checkpoint, last, *around)
            self._messages += [{"role": "assistant", "content": completion.text}, *messages]
        sampled = len(completion.token_ids)
        self.token_ids = [*self.token_ids, *completion.token_ids, *inserted]
        self.loss_mask += [1] * sampled + [0] * len(inserted)
        if self.logprobs is None or completion.logprobs is None:
            self.logprobs = None
        else:
            self.logprobs += completion.logprobs + [0.0] * len(inserted)

"""Continuing a chat after an assistant's turn, keeping that turn's sampled ids exactly.

Rendering the chat again would not keep them: templates trim, reformat and drop reasoning, and text
need not encode to the ids that it came from.
"""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from endstop.checkpoint.chat import render_chat
from endstop.checkpoint.checkpoint import Checkpoint
from endstop.contract.errors import PromptError
from endstop.contract.request import Messages


def tokens_after_turn(
    checkpoint: Checkpoint,
    last_sampled_id: int,
    before: Messages,
    after: Messages,
    tools: Sequence[Any] | None = None,
    template_arguments: Mapping[str, Any] | None = None,
    context_length: int | None = None,
) -> list[int]:
    """The ids that close the assistant's turn between `before` and `after`, and open the next."""
    text = text_after_turn(checkpoint, before, after, tools, template_arguments)
    token_ids = checkpoint.encode_within(context_length, text)
    # A sampled EOS has closed the turn already, even if the template would close it with another.
    closers = checkpoint.special_token_ids | checkpoint.eos_token_ids
    is_closed = last_sampled_id in checkpoint.eos_token_ids and set(token_ids[:1]) <= closers
    return token_ids[1:] if is_closed else token_ids


def text_after_turn(
    checkpoint: Checkpoint,
    before: Messages,
    after: Messages,
    tools: Sequence[Any] | None,
    template_arguments: Mapping[str, Any] | None,
) -> str:
    mark = uuid.uuid4().hex
    messages = [*before, {"role": "assistant", "content": mark}, *after]
    text = render_chat(checkpoint.tokenizer, messages, tools, template_arguments)
    if text.count(mark) != 1:
        raise PromptError("The chat template drops or repeats assistant turns. Use another.")
    return text.partition(mark)[2]

"""Tries a chat on a checkpoint's template: render it, parse the assistant's turn, and bridge."""

import re
import warnings
from typing import Any

from endstop.chat.traits import TRIAL_TOOL
from endstop.checkpoint import Checkpoint
from endstop.contract.errors import ChatWarning, EndstopError
from endstop.contract.names import quote

_ASK = {"role": "user", "content": "What does the word mean?"}
_ARGUMENTS = {"word": "75001"}
_CALL = {"id": "call00000", "function": {"name": "look_up", "arguments": _ARGUMENTS}}
_WORDS = "It is a postcode."
_INSIDE_A_TAG = re.compile(r"<[^<>\s]*\Z")


def round_trip(checkpoint: Checkpoint) -> dict[str, str | None]:
    """For each step that could be tried, what went wrong in it, if anything did."""
    problems: dict[str, str | None] = {}
    if not checkpoint.chat_format.source:
        return problems
    try:
        with warnings.catch_warnings(action="ignore", category=ChatWarning):
            _try_steps(checkpoint, problems)
    except EndstopError as error:
        problems[next(reversed(problems))] = str(error)
    return problems


def _try_steps(checkpoint: Checkpoint, problems: dict[str, str | None]) -> None:
    """With a tool call, if the template shows calls, and else with plain words."""
    chat_format, problems["render"] = checkpoint.chat_format, None
    has_calls = bool(chat_format.template.traits.with_a_call)
    tools = [TRIAL_TOOL] if has_calls else []
    turn: dict[str, Any] = {"role": "assistant", "content": _WORDS}
    then = {"role": "user", "content": "Where?"}
    if has_calls:
        turn |= {"content": "", "tool_calls": [_CALL]}
        then = {"role": "tool", "tool_call_id": "call00000", "content": "Paris"}
    prompt, whole = (chat_format.render(each, tools=tools) for each in ([_ASK], [_ASK, turn, then]))
    text, said = checkpoint.text_of(whole), _ARGUMENTS["word"] if has_calls else _WORDS
    if said not in text or then["content"] not in text.partition(said)[2]:
        problems["render"] = "The template leaves out an assistant's turn, or what follows it."
        return

    start = _turn_start(checkpoint, prompt, whole)
    bridging, problems["parse"] = chat_format.bridging, None
    endings = {*checkpoint.eos_token_ids, bridging.end_marker, bridging.call_end_marker}
    after = (n for n in range(start, len(whole)) if said in checkpoint.text_of(whole[start:n]))
    end = next(n for n in after if whole[n] in endings or _begins(then, checkpoint, whole[n:]))
    message = chat_format.parse(whole[start:end], tools=tools, prompt_token_ids=whole[:start])
    arguments = [call.arguments for call in message.tool_calls]
    if not (arguments == [_ARGUMENTS] if has_calls else _WORDS in message.content):
        own = checkpoint.text_of(whole[start:end])
        problems["parse"] = f"The turn {quote(own)} is not read as the message that gave it."

    problems["bridge"] = None
    if whole[end] in endings:  # or no model could be told to end its turn here
        sampled = whole[: end + 1]
        inserted = chat_format.bridge(sampled, [_ASK, turn], [then], tools=tools)
        ours, theirs = map(checkpoint.text_of, (inserted, whole[end + 1 :]))
        if ours != theirs:
            problems["bridge"] = f"After a turn comes {quote(ours)}, not {quote(theirs)}."
    else:
        problems["bridge"] = "The template ends the turn with no token that ends a sequence."


def _turn_start(checkpoint: Checkpoint, prompt: list[int], whole: list[int]) -> int:
    """Where the two part, since a history may lack the reasoning that the prompt opens."""
    pairs = enumerate(zip(prompt, whole, strict=False))
    start = next((place for place, (a, b) in pairs if a != b), len(prompt))
    # Two markers that are text may begin alike, as <think> and <tool_call> do.
    while start < len(prompt) and _INSIDE_A_TAG.search(checkpoint.text_of(whole[:start])):
        start -= 1
    return start


def _begins(message: dict[str, str], checkpoint: Checkpoint, token_ids: list[int]) -> bool:
    """Whether the rest of the chat has reached the next message's text."""
    return message["content"] not in checkpoint.text_of(token_ids[1:])

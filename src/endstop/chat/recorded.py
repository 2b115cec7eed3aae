"""Histories whose assistant messages carry their token ids, as NeMo-Gym's do."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from endstop.chat import notices
from endstop.chat.bridge import MovedMessageError
from endstop.chat.edits import EditCheck
from endstop.chat.format import ChatFormat
from endstop.chat.messages import RECORDED_IDS
from endstop.chat.template import Chat
from endstop.contract.errors import PromptError


class PromptOptions(NamedTuple):
    """How a chat becomes a prompt. `given` is its messages as they came."""

    given: Sequence[Mapping[str, Any]]
    required_prefix: list[int] | None
    follows_template: bool
    stops: Sequence[str]
    context_length: int | None


def render_history(chat_format: ChatFormat, chat: Chat, options: PromptOptions) -> list[int]:
    """The prompt, going on from the ids in the given messages if those still hold."""
    given, required_prefix, follows_template, stops, context_length = options
    turns = [number for number, each in enumerate(chat.messages) if each["role"] == "assistant"]
    if required_prefix and not turns:
        raise PromptError(
            "required_prefix_token_ids needs an assistant message, whose tokens they are."
        )
    carried = ((n, required_prefix or _recorded_ids(given[n])) for n in reversed(turns))
    turn, prefix = next(((number, ids) for number, ids in carried if ids), (0, None))
    if prefix is None:
        return chat_format.ids_of(chat, context_length)
    prefix = chat_format.checkpoint.render(prefix)
    if required_prefix or (
        not follows_template
        and EditCheck(chat_format, chat, given, stops).is_spelled_by(
            chat_format.checkpoint.text_of(prefix), turn
        )
    ):
        with suppress(*() if required_prefix else (MovedMessageError,)):
            return [*prefix, *chat_format.ids_after_turn(prefix, chat, turn, context_length)]
    prompt = by_the_template(chat_format, chat, prefix, turn, context_length)
    if not follows_template and prompt[: len(prefix)] != prefix:
        notices.warn(
            "The token ids in this history do not spell its messages, tools and template "
            "arguments, so it is rendered anew. To keep the ids, give required_prefix_token_ids."
        )
    return prompt


def by_the_template(
    chat_format: ChatFormat, chat: Chat, prefix: list[int], turn: int, context_length: int | None
) -> list[int]:
    """The template's prompt. It keeps `prefix`, the ids through a turn, if that reads the same."""
    text_of, anew = chat_format.checkpoint.text_of, chat_format.write(chat)
    if anew.plain.startswith(text_of(prefix)):
        kept = [*prefix, *chat_format.ids_after_turn(prefix, chat, turn, context_length)]
        if text_of(kept) == anew.plain:
            return kept
    return chat_format.encode(anew, context_length)


def _recorded_ids(message: Mapping[str, Any]) -> list[int] | None:
    """The ids of its prompt, and then its own."""
    parts = [message.get(key) for key in RECORDED_IDS]
    if not any(parts):
        return None
    if not all(isinstance(part, list) and all(type(t) is int for t in part) for part in parts):
        raise PromptError(f"A message needs {' and '.join(RECORDED_IDS)}, as lists of ids.")
    return [token for part in parts for token in part or ()]

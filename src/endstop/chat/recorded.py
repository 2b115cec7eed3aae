"""Histories whose assistant messages carry their token ids, as NeMo-Gym's do."""

from collections.abc import Mapping, Sequence
from typing import Any

from endstop.chat import notices
from endstop.chat.edits import EditCheck
from endstop.chat.format import ChatFormat
from endstop.chat.messages import RECORDED_IDS
from endstop.chat.template import Chat
from endstop.contract.errors import PromptError


def render_history(
    chat_format: ChatFormat,
    chat: Chat,
    given: Sequence[Mapping[str, Any]],
    *,
    required_prefix: list[int] | None,
    follows_template: bool,
    stops: Sequence[str],
    context_length: int | None,
) -> list[int]:
    """The prompt, going on from the ids in the `given` messages if those still hold."""
    turns = [number for number, each in enumerate(chat.messages) if each["role"] == "assistant"]
    if required_prefix and not turns:
        raise PromptError(
            "required_prefix_token_ids needs an assistant message, whose tokens they are."
        )
    carried = ((n, required_prefix or _recorded_ids(given[n])) for n in reversed(turns))
    turn, prefix = next(((number, ids) for number, ids in carried if ids), (0, None))
    if prefix is None:
        return chat_format.ids_of(chat, context_length)
    checkpoint = chat_format.checkpoint
    text = checkpoint.text_of(prefix := checkpoint.render(prefix))

    def continued() -> list[int]:
        return [*prefix, *chat_format.ids_after_turn(prefix, chat, turn, context_length)]

    if required_prefix:
        return continued()
    if not follows_template and EditCheck(chat_format, chat, given, stops).is_spelled_by(
        text, turn
    ):
        return continued()
    anew = chat_format.write(chat)
    if anew.plain.startswith(text) and checkpoint.text_of(kept := continued()) == anew.plain:
        return kept  # the template shows no difference
    if not follows_template:
        notices.warn(
            "The token ids in this history do not spell its messages, tools and template "
            "arguments, so it is rendered anew. To keep the ids, give required_prefix_token_ids."
        )
    return chat_format.encode(anew, context_length)


def _recorded_ids(message: Mapping[str, Any]) -> list[int] | None:
    """The ids of its prompt, and then its own."""
    parts = [message.get(key) for key in RECORDED_IDS]
    if not any(parts):
        return None
    if not all(isinstance(part, list) and all(type(t) is int for t in part) for part in parts):
        raise PromptError(f"A message needs {' and '.join(RECORDED_IDS)}, as lists of ids.")
    return [token for part in parts for token in part or ()]

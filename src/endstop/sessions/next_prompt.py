"""`NextPrompt`: one request's prompt, which goes on from the session's turn that it repeats.

The last assistant message that is certainly one recorded turn decides. That turn's ids begin the
prompt, and all after it is rendered. Where no message is certain, the whole chat is rendered.
"""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cache

from endstop.chat import notices
from endstop.chat.format import ChatFormat
from endstop.chat.messages import RECORDED_IDS
from endstop.chat.recorded import PromptOptions, by_the_template, render_history
from endstop.chat.template import Chat
from endstop.contract.completion import Completion
from endstop.contract.errors import ContextLengthError, PromptError
from endstop.contract.message import Message
from endstop.sessions.chains import numbers_in
from endstop.sessions.history import History, adds_to, call_ids, contradicts
from endstop.sessions.store import Candidate, NewTurn, SessionStore
from endstop.sessions.turns import Turn, goes_on_from

_MOST_COMPARISONS = 2  # each renders the chat, and every turn may have arguments of its own
_UNKNOWN = (
    "The last assistant message is not one that this session sampled after these messages, tools "
    "and template arguments. It is rendered, outside the loss, and begins a branch."
)
_AMBIGUOUS = (
    "An assistant message reads like several sampled turns with other token ids. It is rendered, "
    "outside the loss, and begins a branch."
)


class NextPrompt:
    """`render` is called once, and then `new_turn` for each sample. `session` is `None` if new."""

    def __init__(self, store: SessionStore, session: int | None, splits_reasoning: bool) -> None:
        self._store, self._session, self._splits_reasoning = store, session, splits_reasoning
        self._numbers = cache(lambda chain: numbers_in(store.pieces(chain)))
        self._parent: Candidate | None = None
        self._other_arguments: set[int] = set()  # chains of those that render the chat otherwise

    def render(self, chat_format: ChatFormat, chat: Chat, options: PromptOptions) -> list[int]:
        self._format, self._chat, self._options = chat_format, chat, options
        self._history = History(chat_format, chat, self._splits_reasoning)
        self.arguments = json.dumps(chat.lasting_arguments, sort_keys=True, default=str)
        place, self._parent = self._last_match()
        prefix = self._numbers(self._parent.token_ids) if self._parent else None
        if options.required_prefix:
            prompt = render_history(chat_format, chat, options)
            is_true = options.required_prefix == prefix and place == self._history.turns[-1]
        else:
            prompt = (prefix and self._after(prefix, place)) or render_history(
                chat_format, chat, options
            )
            opens_a_turn = (chat.arguments or {}).get("add_generation_prompt") is not False
            is_true = opens_a_turn or self._history.is_prefilled
        self._true_prompt = prompt if is_true else None
        return prompt

    def parent_end(self, prompt: list[int]) -> int:
        """How much of the prompt is the turn that it goes on from, with that turn's own prompt."""
        earlier = self._numbers(self._parent.token_ids) if self._parent else []
        return len(earlier) if goes_on_from(prompt, earlier) else 0

    def new_turn(self, completion: Completion, response_id: str) -> NewTurn:
        history, prompt = self._history, completion.prompt_token_ids
        parent = self._parent if (parent_end := self.parent_end(prompt)) else None
        kept = self._numbers(parent.thoughts) if parent else []
        thoughts = kept + history.thoughts[len(kept) :]
        if history.is_prefilled and history.messages[-1]["role"] == "assistant":
            thoughts.pop()
        message, stop = completion.message or Message(), completion.stop_reason
        key, thought = history.with_reply(message)
        keys: list[bytes | None] = [key, None]
        if isinstance(stop, str):  # code agents put their stop string back
            keys[1], _ = history.with_reply(replace(message, content=message.content + stop))
        if not self._true_prompt or prompt[-len(self._true_prompt) :] != self._true_prompt:
            keys = [None, None]  # as after a truncation: its ids don't say what its history does
        turn = Turn.of(completion, parent.number if parent else None, response_id, parent_end)
        ids = [str(call.id) for call in message.tool_calls]
        return NewTurn(turn, [*prompt, *completion.token_ids], keys, [*thoughts, thought], ids)

    def _after(self, prefix: list[int], place: int) -> list[int] | None:
        chat_format, chat, context_length = self._format, self._chat, self._options.context_length
        if self._is_prefill(place):
            return prefix
        try:
            if self._options.follows_template:
                return by_the_template(chat_format, chat, prefix, place, context_length)
            return [*prefix, *chat_format.ids_after_turn(prefix, chat, place, context_length)]
        except ContextLengthError:
            raise
        except PromptError as error:
            notices.warn(f"The chat is rendered anew, and begins a branch. {error}")
            return None

    def _is_prefill(self, place: int) -> bool:
        return self._history.is_prefilled and place == len(self._chat.messages) - 1

    def _last_match(self) -> tuple[int, Candidate | None]:
        """The last message that is certainly one turn, with no edit up to it, and that turn."""
        history = self._history
        for place in reversed(history.turns):
            found = self._candidates(place)
            if len({each.token_ids for each in found}) > 1:
                notices.warn(_AMBIGUOUS)
            elif match := next((each for each in found if self._goes_on(each, place)), None):
                return place, match
            elif place == history.turns[-1] and not self._is_prefill(place):
                notices.warn(_UNKNOWN)
        return 0, None

    def _candidates(self, place: int) -> list[Candidate]:
        """The turns that the message may be."""
        if self._session is None:
            return []
        found = self._store.candidates(self._session, self._history.keys[place + 1])
        if len(found) > 1:  # the ids of its calls, or NeMo-Gym's token ids, may tell which it is
            ids = json.dumps(call_ids(self._chat.messages[place]))
            found = [each for each in found if each.call_ids == ids] or found
            if carried := self._options.given[place].get(RECORDED_IDS[1]):
                same = (e for e in found if self._numbers(e.token_ids)[e.start :] == carried)
                found = list(same) or found
        sent = self._history.thoughts
        return [each for each in found if not contradicts(sent, self._numbers(each.thoughts))]

    def _goes_on(self, turn: Candidate, place: int) -> bool:
        """Whether the turn's ids hold all that the request says up to it."""
        if self._is_prefill(place):  # it must be unfinished, and here its last whitespace counts
            text = self._format.checkpoint.text_of(self._numbers(turn.token_ids))
            content = self._chat.messages[place]["content"]
            if turn.finish_reason != "length" or not text.endswith(content):
                return False
        has_news = adds_to(self._history.thoughts, self._numbers(turn.thoughts))
        return not has_news and self._renders_alike(turn.arguments, place)

    def _renders_alike(self, arguments: int, place: int) -> bool:
        """Other arguments are no edit if the template ignores them, or they only open a turn."""
        if (recorded := b"".join(self._store.pieces(arguments)).decode()) == self.arguments:
            return True
        if arguments in self._other_arguments or len(self._other_arguments) >= _MOST_COMPARISONS:
            return False

        def text_under(spelled: str) -> str:
            closed = json.loads(spelled) | {"add_generation_prompt": False}
            before = self._chat._replace(messages=self._chat.messages[:place], arguments=closed)
            return self._format.template.render(before, new_from=place).plain

        with suppress(PromptError):
            if text_under(recorded) == text_under(self.arguments):
                return True
        self._other_arguments.add(arguments)
        return False

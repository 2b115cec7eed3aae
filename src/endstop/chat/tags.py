"""What a template does with a chat's texts, seen by rendering a tag in the place of each."""

import re
from collections.abc import Iterator, Sequence

from endstop.chat.messages import Neutral, results_after, with_arguments
from endstop.chat.shaping import ROLES
from endstop.chat.traits import Traits

_TAG = re.compile(r"endstop(?:text|call)\d+x\d+x")
_CONTENT_AFTER_RESULTS = (
    "This chat template puts an assistant's content after the results of its calls, and may end "
    "the turn there. Give it as reasoning, or go on from the sampled ids, as Conversation does."
)
_RESULTS_OUT_OF_ORDER = (
    "The tools' results are not in the order of their calls, and this chat template shows no ids. "
    "Put them in that order."
)


class Tags:
    """`messages` is to be rendered. Only the messages from `new_from` on are reported."""

    def __init__(self, messages: Sequence[Neutral], new_from: int) -> None:
        self._about, self._new_from = dict[str, str](), new_from
        self.messages = [self._tagged(*each) for each in enumerate(messages)]

    def lost(self, text: str) -> list[str]:
        return [self._about[tag] for tag in self._about.keys() - _TAG.findall(text)]

    def misplaced(self, text: str, traits: Traits) -> Iterator[str]:
        """A warning for each turn with calls whose results would be misread."""
        places = {found[0]: found.start() for found in _TAG.finditer(text)}
        for number in range(max(0, self._new_from - 1), len(self.messages)):
            message = self.messages[number]
            calls = {str(call["id"]): n for n, call in enumerate(message.get("tool_calls", ()))}
            results = results_after(self.messages, number) if calls else ()
            shown = sorted(
                (places[each["content"]], str(each.get("tool_call_id")))
                for each in results
                if each["content"] in places
            )
            if shown and places.get(message["content"], -1) > shown[0][0]:
                yield _CONTENT_AFTER_RESULTS
            order = [calls[call_id] for _, call_id in shown if call_id in calls]
            if order != sorted(order) and not traits.shows_call_ids:
                yield _RESULTS_OUT_OF_ORDER

    def _tagged(self, number: int, message: Neutral) -> Neutral:
        role, calls = message["role"], message.get("tool_calls", ())
        about = self._about if number >= self._new_from else {}
        tagged = message | ({"reasoning_content": "Hm"} if "reasoning_content" in message else {})
        if message["content"].strip():
            tag = tagged["content"] = f"endstoptext{number}x0x"
            kind = f"the role {role}" if role in ROLES else "a role that it does not know"
            about[tag] = "the content beside a tool call" if calls else f"a message with {kind}"
        tags = [f"endstopcall{number}x{place}x" for place in range(len(calls))]
        about |= dict.fromkeys(tags, "a tool call")
        marked = [
            with_arguments(call, {"word": tag}) for call, tag in zip(calls, tags, strict=True)
        ]
        return tagged | ({"tool_calls": marked} if calls else {})

"""A checkpoint's own chat template, and the checks that nothing is lost on the way through it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from endstop.chat import notices
from endstop.chat.control_tokens import ControlTokens, unused_mark, without_mark
from endstop.chat.families import UNKNOWN
from endstop.chat.family import Family
from endstop.chat.messages import Neutral
from endstop.chat.nested import strings_in, with_strings
from endstop.chat.parser import parse_text
from endstop.chat.shaping import Shaper
from endstop.chat.tags import Tags
from endstop.chat.tools import Tool
from endstop.chat.traits import Traits
from endstop.contract.errors import PromptError
from endstop.contract.names import quote

Arguments = Mapping[str, Any] | None  # chat_template_kwargs

# These steer `apply_chat_template` itself, and never reach the template.
_NOT_TEMPLATE_ARGUMENTS = {
    *("chat_template", "conversation", "max_length", "messages", "padding", "return_dict"),
    *("return_assistant_tokens_mask", "return_tensors", "tokenize", "tokenizer_kwargs"),
    *("tools", "truncation"),
}
_MOST_SEARCHES = 64  # of the whole prompt, for one chat


class Chat(NamedTuple):
    """All that is rendered, with the messages and tools in their neutral forms."""

    messages: Sequence[Neutral]
    tools: list[Tool]
    arguments: Arguments = None
    escapes: bool = False  # whether control tokens that are spelled in it stay text

    @property
    def lasting_arguments(self) -> dict[str, Any]:
        """Without those that are only about the last turn."""
        last = ("add_generation_prompt", "continue_final_message")
        return {name: value for name, value in (self.arguments or {}).items() if name not in last}


class Rendering(NamedTuple):
    """`mark` stands inside each spelling of a control token that is to stay text."""

    text: str
    mark: str = ""

    @property
    def plain(self) -> str:
        return without_mark(self.text, self.mark) if self.mark else self.text


def apply_template(
    tokenizer: Any, messages: list[Neutral], tools: list[Tool], **options: Any
) -> str:
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    if any(message["content"] is None for message in messages):
        # `apply_chat_template` would drop the key, and DeepSeek-R1-Distill's calls with it.
        from transformers.utils.chat_template_utils import render_jinja_template

        options = tokenizer.special_tokens_map | options
        template = tokenizer.get_chat_template(tools=tools or None)
        return str(
            render_jinja_template([messages], tools or None, None, template, **options)[0][0]
        )
    return str(
        tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False, **options)
    )


def source_of(tokenizer: Any) -> str:
    """A checkpoint may have several templates, by name."""
    template = tokenizer.chat_template or ""
    return "\n".join(template.values()) if isinstance(template, Mapping) else str(template)


class Template:
    """Renders neutral chats."""

    def __init__(
        self, tokenizer: Any, traits: Traits, family: Family, control: ControlTokens
    ) -> None:
        self._tokenizer, self._family, self._control = tokenizer, family, control
        self.source, self.traits = source_of(tokenizer), traits
        self._shaper = Shaper(traits, family.name == UNKNOWN.name or "developer" in self.source)

    def render(self, chat: Chat, new_from: int = 0) -> Rendering:
        """Only the messages from `new_from` on are escaped, and only they give warnings."""
        self._check_arguments(chat.arguments)
        mark = unused_mark([chat.messages, chat.tools])
        chat = chat._replace(messages=[self._readable(message, mark) for message in chat.messages])
        new, tools = chat.messages[new_from:], chat.tools
        is_spelled = self._spells_control_tokens(new, tools if chat.escapes or not new_from else [])
        if is_spelled and chat.escapes:
            hidden = [self._hidden(message, mark) for message in new]
            tools = with_strings(tools, lambda text: self._control.hidden(text, mark))
            chat = chat._replace(messages=[*chat.messages[:new_from], *hidden], tools=tools)
        elif is_spelled:
            notices.warn(
                "A message or a tool spells a control token, and it is encoded as that token. To "
                "keep it as text, turn on escape_control_tokens."
            )
        if tools and not new_from:
            self._check_tools(tools)
        text = self._apply(chat, mark, new_from)
        return (
            Rendering(text, mark)
            if is_spelled and chat.escapes
            else Rendering(without_mark(text, mark))
        )

    def warn_of_losses(self, chat: Chat, rendering: Rendering, new_from: int = 0) -> None:
        """Renders the chat with a tag for each text. Old reasoning is meant to go."""
        is_one_question = [message["role"] for message in chat.messages] == ["user"]
        if len(chat.messages) <= new_from or (is_one_question and self.traits.shows_users):
            return
        tags = Tags(chat.messages, new_from)
        try:
            tagged_text = self._apply(
                chat._replace(messages=tags.messages), " ", len(chat.messages)
            )
        except PromptError:  # it needs something that the real texts have
            return
        cut = self._cut_at_a_closer(chat.messages[new_from:], rendering.plain)
        for lost in sorted({*tags.lost(tagged_text), *cut}):
            notices.warn(f"The chat template leaves out {lost}, so the model does not see it.")
        for warning in dict.fromkeys(tags.misplaced(tagged_text, self.traits)):
            notices.warn(warning)

    def _apply(self, chat: Chat, blank: str, new_from: int) -> str:
        messages = self._shaper.messages(chat.messages, blank, new_from)
        tools = self._shaper.tools(chat.tools)
        try:
            return apply_template(self._tokenizer, messages, tools, **chat.arguments or {})
        except Exception as error:  # a template can raise anything
            raise PromptError(f"The chat template refused these messages: {error}") from error

    def _check_arguments(self, arguments: Arguments) -> None:
        if not self.source:
            raise PromptError(
                "This checkpoint has no chat template. Give a text prompt, or a chat_template."
            )
        if not isinstance(arguments, Mapping | None):
            raise PromptError(f"chat_template_kwargs should be a mapping, not {quote(arguments)}.")
        if reserved := sorted(_NOT_TEMPLATE_ARGUMENTS & (arguments or {}).keys()):
            raise PromptError(f"chat_template_kwargs may not set {', '.join(reserved)}.")

    def _check_tools(self, tools: list[Tool]) -> None:
        if not re.search(r"\btools\b", self.source):
            notices.warn(
                "This chat template does not show tools to the model. Describe them in a message."
            )
        if "$ref" in strings_in(tools) and self.traits.hides_definitions:
            notices.warn(
                "This chat template does not show the model what a tool's $ref points to. Write "
                "that schema in its place."
            )
        if self._family.name == UNKNOWN.name:
            notices.warn(
                "The format of this model's tool calls is unknown, so only <tool_call> with JSON "
                "is read. Name its family or describe it, as chat_format or --chat-format."
            )

    def _readable(self, message: Neutral, mark: str) -> Neutral:
        """gpt-oss's template refuses a message's header in any text, as of inline reasoning."""
        header_end, content = self._family.calls.header_end, message["content"]
        if not (header_end and message["role"] == "assistant"):
            return message
        if content.startswith(self._family.reasoning.opener) and "reasoning_content" not in message:
            parsed = parse_text(self._family, content, None, calls=False)
            message = message | {"content": parsed.content, "reasoning_content": parsed.reasoning}
        hidden = header_end[0] + mark + header_end[1:]
        texts = message.keys() & {"content", "reasoning_content"}
        return message | {key: message[key].replace(header_end, hidden) for key in texts}

    def _spells_control_tokens(self, messages: Sequence[Neutral], tools: list[Tool]) -> bool:
        own = [m | {"content": self._around_reasoning(m)[::2]} for m in messages]
        return any(map(self._control.pattern.search, strings_in([own, tools])))

    def _hidden(self, message: Neutral, mark: str) -> Neutral:
        def hide(text: str) -> str:
            return self._control.hidden(text, mark)

        pieces = enumerate(self._around_reasoning(message))
        content = "".join(piece if number % 2 else hide(piece) for number, piece in pieces)
        return dict(with_strings(message, hide)) | {"content": content}

    def _around_reasoning(self, message: Neutral) -> list[str]:
        """The content in pieces. Every second one is a marker of reasoning that it has inline."""
        content, form = message["content"], self._family.reasoning
        if message["role"] != "assistant" or self._family.calls.header_end:
            return [content]
        pieces = [content]
        if content.lstrip().startswith(form.opener.strip()):
            pieces = list(content.partition(form.opener.strip()))
        elif "reasoning_content" in message:
            return pieces
        return [*pieces[:-1], *pieces[-1].partition(form.closer)]

    def _cut_at_a_closer(self, messages: Sequence[Neutral], text: str) -> list[str]:
        """Some templates drop all before the last closer, even one in the middle of an answer."""
        closer = self._family.reasoning.closer
        answers = (self._around_reasoning(m)[-1] for m in messages if m["role"] == "assistant")
        heads = [answer.rpartition(closer)[0].strip() for answer in answers if closer in answer]
        is_cut = any(head not in text for head in heads[:_MOST_SEARCHES])
        return [f"an assistant's text before a {closer} in its answer"] if is_cut else []

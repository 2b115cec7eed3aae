"""A model family, as data. docs/families.md says how to write one."""

import re
from dataclasses import dataclass, field
from typing import Any

from pydantic import ConfigDict

from endstop.contract.errors import SettingError
from endstop.contract.reasoning import ReasoningFormat

SLOT = re.compile(r"\$(name|arguments|id|key|value)")


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """How a family writes a tool call: `opener`, one of `bodies`, and `closer`.

    A body has the slots `$name` and `$arguments`, and perhaps `$id`. Its line breaks are layout,
    which a model may leave out. With no opener, a call is a JSON object that begins the answer.
    With no closer, it ends with its arguments.
    """

    __pydantic_config__ = ConfigDict(extra="forbid")

    opener: str = ""
    bodies: tuple[str, ...]
    closer: str = ""
    section: tuple[str, str] = ("", "")  # around all the calls of a turn
    separator: str = ""
    in_list: bool = False  # one opener, and then the bodies as a JSON list
    parallel: bool = True

    # The arguments are a JSON object, unless one of these is given.
    pair: str = ""  # one argument, with the slots `$key` and `$value`
    string_pair: str = ""  # the same for a string, where the model says which values are strings
    quote: str = ""  # the marker on both sides of a string, in JSON with bare names

    header_end: str = ""  # set where a turn is several messages, and a header says what each is
    preamble: str = ""  # the header of content that comes before a call
    # Set for a format that only transformers' parser can read, from this template.
    response_template: dict[str, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        for body in self.bodies:
            if sorted(SLOT.findall(body)) not in (
                ["arguments", "name"],
                ["arguments", "id", "name"],
            ):
                raise SettingError(
                    f"A call's body needs $name and $arguments, once each: {body!r}."
                )
        for pair in filter(None, (self.pair, self.string_pair)):
            if not re.fullmatch(r"(?s)[^$]*[^$\s]\s*\$key[^$]+\$value\s*[^$\s][^$]*", pair):
                raise SettingError(
                    f"A pair needs $key and $value, with tags around them: {pair!r}."
                )
        if not (self.bodies or self.response_template):
            raise SettingError("A call format needs a body.")
        if not (self.opener or self.header_end or self.is_json):
            raise SettingError("A call that is not one JSON object needs an opener.")
        if self.pair and not self.closer:
            raise SettingError("A call whose arguments are pairs needs a closer.")

    @property
    def is_json(self) -> bool:
        """Whether a body is one JSON object, with the name inside it."""
        return bool(self.bodies) and self.bodies[0].lstrip().startswith("{")

    @property
    def is_bare(self) -> bool:
        return not (self.opener or self.header_end)

    @property
    def string_ends(self) -> tuple[str, str]:
        """The marks between which a closer is only text."""
        if self.pair:
            before, _, after = self.pair.partition("$value")
            key_opener, _, between = before.partition("$key")
            value_opener = between.split()[-1]
            is_tag = value_opener.startswith(("<", "["))
            return value_opener if is_tag else key_opener.strip(), after.strip()
        return (self.quote or '"',) * 2


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that Endstop needs to know of a chat format, beyond its template."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    name: str = "custom"
    calls: CallFormat
    reasoning: ReasoningFormat = field(default_factory=ReasoningFormat)
    signs: tuple[str, ...] = ()  # texts that its templates all have
    results_opener: str = ""  # an EOS token that opens the tools' results, and closes no turn
    call_ends_reasoning: bool = True  # reasoning that a call follows, but no closer

    def __post_init__(self) -> None:
        if not (self.reasoning.opener.strip() and self.reasoning.closer.strip()):
            raise SettingError("Reasoning needs an opener and a closer.")

    @property
    def texts(self) -> tuple[str, ...]:
        """Every text in which one of its markers stands."""
        calls, reasoning = self.calls, self.reasoning
        return (
            *(reasoning.opener, reasoning.closer, reasoning.after_closer, reasoning.answer_opener),
            *(calls.opener, *calls.bodies, calls.closer, *calls.section, calls.preamble),
            *(calls.pair, calls.string_pair, calls.quote),
        )

"""A contract case on the probe: a script, settings, and the result that the contract requires."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from endstop.contract.completion import Completion
from endstop.contract.request import Request
from endstop.contract.stop_matcher import StopMatcher
from endstop.diagnose.probe import PERIOD, Probe


class LeftOutError(Exception):
    """The case cannot be run on this subject."""


@dataclass(frozen=True)
class Role:
    """A token that each tokenizer spells its own way. In a text, it stands as `{name}`."""

    name: str


EOS = Role("eos")  # the tokenizer's
OTHER_EOS = Role("other_eos")  # one that only another file declares
SPECIAL = Role("special")  # a special token that ends nothing


@dataclass(frozen=True)
class NextBest:
    """What the probe says when its scripted token is banned."""

    banned: "ScriptToken"


ScriptToken = str | bytes | Role | NextBest


@dataclass(frozen=True)
class Outcome:
    """How a sample ended, in the fields that a case compares."""

    token_ids: list[int] | None  # `None` where they depend on the tokenizer
    text: str
    finish_reason: str | None
    stop_reason: str | int | None

    @classmethod
    def of(cls, completion: Completion) -> "Outcome":
        return cls(*(getattr(completion, each.name) for each in fields(cls)))


@dataclass(frozen=True)
class Trial:
    """A request, and the outcome that the contract requires of it."""

    prompt: list[int]
    settings: dict[str, Any]
    expected: Outcome


@dataclass(frozen=True)
class Case:
    """`output` is the pieces that must come, or how many of the script's. 0 leaves them open."""

    group: str
    name: str
    script: Sequence[ScriptToken]
    settings: Mapping[str, Any]
    output: int | Sequence[ScriptToken]
    text: str | None  # `None` where it depends on the tokenizer
    ends_on: str | Role | bytes | None = None  # a stop string, a stop token, or the limit


class Staged:
    """A case in the ids of one probe."""

    def __init__(self, case: Case, probe: Probe) -> None:
        self.case, self._probe = case, probe
        checkpoint = probe.checkpoint
        eos = checkpoint.tokenizer.eos_token_id
        self._roles = {
            EOS: eos,
            OTHER_EOS: min(checkpoint.eos_token_ids - {eos}, default=None),
            SPECIAL: min(checkpoint.special_token_ids - checkpoint.eos_token_ids, default=None),
        }
        script = list(map(self.token, case.script))
        self.prompt = script + [self.token("-")] * (PERIOD - len(script))
        own = {name: self._value(name, value) for name, value in case.settings.items()}
        self.settings: dict[str, Any] = {"temperature": 0, "max_tokens": 12} | own
        pieces = case.script[: case.output] if isinstance(case.output, int) else case.output
        token_ids = list(map(self.token, pieces))
        ending, stop_reason = case.ends_on, None
        if ending is not None:
            stop_reason = self._filled(ending) if isinstance(ending, str) else self.token(ending)
        text = self._text_of(token_ids) if case.text is None else self._filled(case.text)
        finish_reason = "length" if ending is None else "stop"
        self.expected = Outcome(token_ids or None, text, finish_reason, stop_reason)

    @property
    def trial(self) -> Trial:
        return Trial(self.prompt, self.settings, self.expected)

    @property
    def request(self) -> Request:
        return Request(self.prompt, **self.settings)

    def token(self, piece: ScriptToken) -> int:
        if isinstance(piece, NextBest):
            banned = self.token(piece.banned)
            checkpoint = self._probe.checkpoint
            others = checkpoint.special_token_ids if "regex" in self.case.settings else ()
            return self._probe.next_best(banned, {banned, *checkpoint.eos_token_ids, *others})
        if isinstance(piece, Role):
            token = self._roles[piece]
        else:
            token = self._probe.token(piece.encode() if isinstance(piece, str) else piece)
        if token is None:
            raise LeftOutError(f"the tokenizer has no token for {piece!r}")
        return int(token)

    def _value(self, name: str, value: Any) -> Any:
        if name == "stop_token_ids":
            return list(dict.fromkeys(map(self.token, value)))
        if name == "logit_bias":
            return {self.token(piece): bias for piece, bias in value.items()}
        if name == "stop":
            return list(map(self._filled, value))
        return self._filled(value) if isinstance(value, str) else value

    def _filled(self, text: str) -> str:
        for role in self._roles:
            if f"{{{role.name}" in text:
                token = self.token(role)
                spelling = self._probe.checkpoint.token_bytes[token].decode()
                text = text.replace(f"{{{role.name}}}", spelling)
                text = text.replace(f"{{{role.name}_id}}", str(token))
        return text

    def _text_of(self, token_ids: list[int]) -> str:
        matcher = StopMatcher(self._probe.checkpoint, self.settings)
        return matcher.feed(token_ids) + matcher.abort()

"""A contract case on the probe: a script, settings, and the result that the contract requires."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from endstop.contract import repetition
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
class Marker:
    """The reasoning's opener or closer, in as many tokens as the tokenizer needs for it."""

    name: Literal["opener", "closer", "closer's place"]


OPENER, CLOSER = Marker("opener"), Marker("closer")
CLOSERS_PLACE = Marker("closer's place")  # as many other tokens, for an inserted closer to replace
REPETITION = Role("repetition")  # not a token, but how a case may end


@dataclass(frozen=True)
class NextBest:
    """What the probe says when its scripted token is banned."""

    banned: "ScriptToken"


ScriptToken = str | bytes | Role | NextBest | Marker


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
    prompt_ends: Sequence[ScriptToken] = ()  # the prompt's last tokens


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
        script, last = self._tokens(case.script), self._tokens(case.prompt_ends)
        if len(script) + len(last) > PERIOD:
            raise LeftOutError("the tokenizer's reasoning markers are too long for the probe")
        self.prompt = script + [self.token("-")] * (PERIOD - len(script) - len(last)) + last
        own = {name: self._value(name, value) for name, value in case.settings.items()}
        self.settings: dict[str, Any] = {"temperature": 0, "max_tokens": 12} | own
        pieces = case.script[: case.output] if isinstance(case.output, int) else case.output
        token_ids = self._tokens(pieces)
        ending, finish_reason = case.ends_on, "length"
        stop_reason: str | int | None = None
        if ending == REPETITION:
            finish_reason, stop_reason = "repetition", repetition.STOP_REASON
        elif ending is not None:
            finish_reason = "stop"
            stop_reason = self._filled(ending) if isinstance(ending, str) else self.token(ending)
        text = self._text_of(token_ids) if case.text is None else self._filled(case.text)
        self.expected = Outcome(token_ids or None, text, finish_reason, stop_reason)

    @property
    def trial(self) -> Trial:
        return Trial(self.prompt, self.settings, self.expected)

    @property
    def request(self) -> Request:
        return Request(self.prompt, **self.settings)

    def _tokens(self, pieces: Sequence[ScriptToken]) -> list[int]:
        spelled = (self._marker(p) if isinstance(p, Marker) else [self.token(p)] for p in pieces)
        return [token for each in spelled for token in each]

    def _marker(self, marker: Marker) -> list[int]:
        checkpoint = self._probe.checkpoint
        form = checkpoint.markers.reasoning
        if form.answer_opener:
            raise LeftOutError("its answers have a header, for which the probe has no room")
        token_ids = checkpoint.chat_format.marker_ids(
            form.opener if marker == OPENER else form.closer
        )
        return [self.token("-")] * len(token_ids) if marker == CLOSERS_PLACE else token_ids

    def token(self, piece: ScriptToken) -> int:
        assert not isinstance(piece, Marker)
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
        matcher = StopMatcher(self._probe.checkpoint, self.settings, prompt_token_ids=self.prompt)
        return matcher.feed(token_ids) + matcher.abort()

"""`StopMatcher`: where a sequence ends, and what its text is."""

import codecs
from collections.abc import Iterable
from itertools import compress

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from endstop.contract.completion import FinishReason
from endstop.contract.errors import PromptError, SettingError
from endstop.contract.params import ParamsLike, as_params
from endstop.contract.stop_automaton import stop_automaton
from endstop.contract.values import plain
from endstop.contract.vocabulary import Vocabulary


class StopState(BaseModel):
    """A `StopMatcher`'s place in a sequence. It fits in JSON, and does not grow with the text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", ser_json_bytes="hex", val_json_bytes="hex"
    )

    tokens: NonNegativeInt = 0
    automaton: NonNegativeInt = 0
    held: bytes = b""  # bytes that may begin a stop
    shown: bytes = b""  # for each held byte, 0 if it belongs to a hidden token
    unfinished: bytes = b""  # the start of a character
    ended: bool = False
    stops_checksum: int | None = None  # `automaton` means nothing under other stop strings


_START = StopState()


class StopMatcher:
    """Reads one sequence's tokens, however they are grouped, and decides where it ends.

    Given another matcher's `state`, it goes on from there. `text`, `token_ids` and the reasons
    then cover only what it is fed itself.
    """

    def __init__(
        self, checkpoint: Vocabulary, params: ParamsLike = None, state: StopState | None = None
    ) -> None:
        params, state = as_params(params), state or _START
        if not isinstance(state, StopState):
            raise SettingError(
                "state should be a StopState. Read one with its model_validate_json."
            )
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.cut_bytes = 0  # how many of the tokens' last bytes a stop string cuts off

        self._vocabulary = checkpoint
        self._plain_texts = checkpoint.plain_texts
        self._ending_ids = checkpoint.ending_ids(params)
        self._hidden_ids = checkpoint.special_token_ids if params.skip_special_tokens else ()
        self._min_tokens = params.min_tokens - state.tokens
        self._max_tokens = params.max_tokens and params.max_tokens - state.tokens
        self._shows_stop = params.include_stop_str_in_output
        self._automaton = stop_automaton(params.stop)
        self._first_characters = self._automaton.first_characters

        self._checksum = self._automaton.checksum
        fits = state.automaton < len(self._automaton.match) and len(state.held) == len(state.shown)
        if not fits or state.stops_checksum not in (None, self._checksum):
            raise SettingError(
                "The saved state is from other stop strings. Give the same settings."
            )
        self._earlier_tokens, self._state, self._ended = state.tokens, state.automaton, state.ended
        self._held, self._held_shown, self._unfinished = state.held, state.shown, state.unfinished
        self._released: list[str] = []

    @property
    def state(self) -> StopState:
        return StopState(
            tokens=self._earlier_tokens + len(self.token_ids),
            automaton=self._state,
            held=self._held,
            shown=self._held_shown,
            unfinished=self._unfinished,
            ended=self._ended,
            stops_checksum=self._checksum,
        )

    @property
    def text(self) -> str:
        """The text released so far. Once the sequence has ended, all of it."""
        return "".join(self._released)

    def feed(self, token_ids: Iterable[int]) -> str:
        """Take the next tokens and return the text to release. Tokens past the end are dropped."""
        released = ""
        for token in token_ids if type(token_ids) is list else plain(token_ids):
            if self._ended:
                break
            text = self._plain_texts.get(token)
            if (
                text is None
                or self._state
                or self._unfinished
                or token in self._ending_ids
                or not self._first_characters.isdisjoint(text)
            ):
                text = self._take(token)
            else:
                self.token_ids.append(token)
            if len(self.token_ids) == self._max_tokens and not self.finish_reason:
                text += self._end("length")
            released += text
        self._released.append(released)
        return released

    def abort(self) -> str:
        """End the sequence here, unless it has ended, and return the text that was held."""
        released = "" if self._ended else self._end("abort")
        self._released.append(released)
        return released

    def _take(self, token: int) -> str:
        if not 0 <= token < self._vocabulary.vocab_size:
            raise PromptError(
                f"Token id {token} is outside the vocabulary of {self._vocabulary.vocab_size:,}."
            )
        self.token_ids.append(token)
        data = self._vocabulary.token_bytes[token]
        self._held += data
        self._held_shown += (b"\0" if token in self._hidden_ids else b"\1") * len(data)
        if token in self._ending_ids:
            return self._end("stop", token, drop=0 if self._shows_stop else len(data))

        automaton, state = self._automaton, self._state
        may_stop = len(self.token_ids) > self._min_tokens
        for seen, byte in enumerate(data, 1):
            state = automaton.step(state, byte)
            if may_stop and (stop := automaton.match[state]):
                self.cut_bytes = len(data) - seen + (0 if self._shows_stop else len(stop.encode()))
                return self._end("stop", stop, drop=self.cut_bytes)
        self._state = state
        return self._release(keep=0 if self._shows_stop else automaton.undecided[state])

    def _end(self, reason: FinishReason, stop: str | int | None = None, drop: int = 0) -> str:
        self.finish_reason, self.stop_reason, self._ended = reason, stop, True
        return self._release(keep=drop, final=True)

    def _release(self, keep: int, final: bool = False) -> str:
        count = len(self._held) - keep
        data, self._held = self._held[:count], self._held[count:]
        shown, self._held_shown = self._held_shown[:count], self._held_shown[count:]
        if 0 in shown:
            data = bytes(compress(data, shown))
        data = self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._unfinished = data[used:]
        return text

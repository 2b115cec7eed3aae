"""`StopMatcher`: where a sequence ends, and what its text is."""

import codecs
from collections.abc import Iterable, Sequence
from itertools import compress

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from endstop.contract import repetition
from endstop.contract.completion import FinishReason
from endstop.contract.errors import PromptError, SettingError
from endstop.contract.params import ParamsLike, as_params
from endstop.contract.reasoning import Phase, Place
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
    reasoning: Place = Place()
    undecided: tuple[NonNegativeInt, ...] = ()  # tokens that may begin the reasoning's opener
    recent: tuple[int, ...] = ()  # this and `runs` are the `RepetitionDetector`'s
    runs: dict[int, int] = {}


_START, _IN_THE_ANSWER = StopState(), Place(Phase.ANSWER)


class StopMatcher:
    """Reads one sequence's tokens, however they are grouped, and decides where it ends.

    Given another matcher's `state`, it goes on from there. `text`, `token_ids` and the reasons
    then cover only what it is fed itself. Under `stop_scope="answer"`, a new matcher needs the
    prompt's ids to see whether they end in open reasoning.
    """

    def __init__(
        self,
        checkpoint: Vocabulary,
        params: ParamsLike = None,
        state: StopState | None = None,
        *,
        prompt_token_ids: Sequence[int] = (),
    ) -> None:
        params, is_new, state = as_params(params), state is None, state or _START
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

        self._place, self._undecided = _IN_THE_ANSWER, list(state.undecided)
        if params.stop and params.stop_scope == "answer":
            self._reader, self._place = checkpoint.markers.reader(params), state.reasoning
            if is_new:
                self._place = checkpoint.markers.of_prompt(plain(prompt_token_ids), params).start
            elif not self._reader.has(self._place):
                raise SettingError("The saved state is from another model. Use that one.")
        self._repetition = None
        if setting := params.repetition_detection:
            self._repetition = repetition.RepetitionDetector(setting, state.recent, state.runs)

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
            reasoning=self._place,
            undecided=tuple(self._undecided),
            recent=tuple(self._repetition.recent) if self._repetition else (),
            runs=self._repetition.runs if self._repetition else {},
        )

    @property
    def held_bytes(self) -> int:
        """How many of the last bytes of `token_ids` are held back, or at the end are cut off."""
        return len(self._held)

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
            if self._place.phase is not Phase.ANSWER:
                released += self._before_the_answer(token)
                continue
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
            if self._repetition or len(self.token_ids) == self._max_tokens:
                text += self._end_if_due(token)
            released += text
        self._released.append(released)
        return released

    def abort(self) -> str:
        """End the sequence here, unless it has ended, and return the text that was held."""
        released = self._take_undecided(is_answer=False)
        released += "" if self._ended else self._end("abort")
        self._released.append(released)
        return released

    def _before_the_answer(self, token: int) -> str:
        self._check(token)
        was_undecided = self._place.phase is Phase.UNDECIDED
        self._place, of_the_answer = self._reader.step(self._place, token)
        if not was_undecided:
            return self._take(token, len(of_the_answer)) + self._end_if_due(token)
        # A stop in these tokens counts only if they turn out not to be the opener.
        self._undecided.append(token)
        if self._place.phase is Phase.UNDECIDED:
            count = len(self.token_ids) + len(self._undecided)
            if token not in self._ending_ids and count != self._max_tokens:
                return ""
            self._place = _IN_THE_ANSWER
        return self._take_undecided(is_answer=self._place.phase is Phase.ANSWER)

    def _take_undecided(self, is_answer: bool) -> str:
        released, token_ids, self._undecided = "", self._undecided, []
        for token in token_ids:
            if not self._ended:
                released += self._take(token, None if is_answer else 0) + self._end_if_due(token)
        return released

    def _end_if_due(self, token: int) -> str:
        """The ends that come after the stops: the length, and then repetition."""
        count = len(self.token_ids)
        if self._ended:
            return ""
        if count == self._max_tokens:
            return self._end("length")
        if self._repetition and self._repetition.add(token) and count >= self._min_tokens:
            return self._end("repetition", repetition.STOP_REASON)
        return ""

    def _check(self, token: int) -> None:
        if not 0 <= token < self._vocabulary.vocab_size:
            raise PromptError(
                f"Token id {token} is outside the vocabulary of {self._vocabulary.vocab_size:,}."
            )

    def _take(self, token: int, searched: int | None = None) -> str:
        """`searched` is how many of its last bytes stop strings can match, if not all."""
        self._check(token)
        self.token_ids.append(token)
        data = self._vocabulary.token_bytes[token]
        self._held += data
        self._held_shown += (b"\0" if token in self._hidden_ids else b"\1") * len(data)
        if token in self._ending_ids:
            return self._end("stop", token, drop=0 if self._shows_stop else len(data))

        automaton, state = self._automaton, self._state
        data = data if searched is None else data[len(data) - searched :]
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

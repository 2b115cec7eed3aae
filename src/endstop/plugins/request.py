"""One request's order, checked, and the sampler's row for each of its tokens."""

from array import array
from collections.abc import Callable, Sequence
from itertools import chain

import msgspec
import numpy as np
import torch

from endstop.backends.outside import plugin_wire as wire
from endstop.contract.bad_words import BadWordIds
from endstop.contract.errors import SettingError
from endstop.contract.layers import is_in_use, resolve
from endstop.contract.params import Kind, SamplingParams
from endstop.contract.sample import Sample
from endstop.sampling.row import Row
from endstop.sampling.transfer import index_tensor

ReadIds = Callable[[int, int], Sequence[int]]  # the engine's prompt and output, start to stop
_MAX_ORDER_CHARACTERS = 16 << 20


def read_order(text: object, vocab_size: int) -> tuple[wire.Order, SamplingParams]:
    """Raises `ValueError` for one that the sampler could not follow."""
    if text == wire.HELLO:
        raise ValueError(f"{wire.GREETING} {wire.PROTOCOL}.")
    try:
        if not isinstance(text, str) or len(text) > _MAX_ORDER_CHARACTERS:
            raise SettingError("it should be JSON text of at most 16 MiB.")
        order = msgspec.json.decode(text, type=wire.Order)
        if order.protocol != wire.PROTOCOL:
            raise SettingError(f"the plug-in speaks protocol {wire.PROTOCOL}.")
        if others := order.settings.keys() - set(wire.SETTINGS):
            raise SettingError(f"the plug-in does not take {min(others)!r:.40}.")
        params = resolve(SamplingParams(**order.settings))
        lists = params.logit_bias or (), order.stop_set, order.ending_ids, order.forced
        if max(chain(*lists, *order.bad_word_ids), default=0) >= vocab_size:
            raise SettingError(f"it has an id outside the vocabulary of {vocab_size:,}.")
        if order.has_grammar and order.forced:
            raise SettingError("forced tokens cannot go with the engine's grammar.")
    except (msgspec.MsgspecError, SettingError, RecursionError, UnicodeError) as error:
        raise ValueError(f"{wire.ORDER_KEY} is not valid: {error}") from None
    return order, params


class PluginRequest:
    """Lasts while the engine runs the request."""

    def __init__(self, text: object, prompt_length: int, vocab_size: int) -> None:
        order, params = read_order(text, vocab_size)
        if order.resumed > prompt_length:
            raise ValueError(f"{wire.ORDER_KEY} is not valid: resumed is longer than the prompt.")
        self.prompt_length, self.has_grammar = prompt_length, order.has_grammar
        self._order, self._output_start = order, prompt_length - order.resumed
        self._sample = Sample(
            prompt_token_ids=[],
            params=params.model_copy(
                update={"grammar": "the engine's"} if order.has_grammar else {}
            ),
            stop_set=frozenset(order.stop_set),
            ending_ids=frozenset(order.ending_ids),
            bad_word_ids=BadWordIds(order.bad_word_ids),
            forced_token_ids=tuple(order.forced),
        )
        has_long_words = any(len(word) > 1 for word in order.bad_word_ids)
        self._needs_ids = has_long_words or is_in_use(params, Kind.PENALTY)
        # As arrays, which become tensors quickly.
        self._prompt, self._output = array("q"), array("q")

    def row(self, length: int, read_ids: ReadIds, masked: torch.Tensor | None) -> Row:
        """For the token after the first `length`. `masked` is its logits under the grammar."""
        sample, new = self._sample, length - self.prompt_length
        # Reading ids waits for the device, and most settings need only their count.
        output = (
            self._read(length, read_ids) if self._needs_ids else range(length - self._output_start)
        )
        row = Row(sample.params, sample.params.seed or 0, len(output), self._prompt, output)
        row.banned, row.forced = sample.banned_after(output), sample.forced_at(new)
        if self._order.allowed is not None and not new:
            row.allowed = np.unpackbits(np.frombuffer(self._order.allowed, np.uint8)).view(np.bool_)
        elif self.has_grammar and masked is not None:
            row.allowed = self._with_contracts_endings(masked > -torch.inf, sample.may_stop(output))
        return row

    def _read(self, length: int, read_ids: ReadIds) -> Sequence[int]:
        start = self._output_start
        self._prompt = self._prompt or array("q", set(read_ids(0, start)))
        # The last one is read again, since a preempted request may draw it anew.
        known = max(0, min(len(self._output), length - start) - 1)
        self._output[known:] = array("q", read_ids(start + known, length))
        return self._output

    def _with_contracts_endings(self, allowed: torch.Tensor, may_stop: bool) -> torch.Tensor:
        """As in `GrammarCursor`: the other ending ids come only where nothing else can."""
        sample = self._sample
        held_back = sample.ending_ids - sample.stop_set if may_stop else sample.ending_ids

        def without(token_ids: frozenset[int]) -> torch.Tensor:
            places = index_tensor(token_ids, allowed.device)
            return allowed.index_fill(0, places, False)

        return torch.where(without(sample.ending_ids).any(), without(held_back), allowed)

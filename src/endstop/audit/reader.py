"""Rollouts from anywhere: plain rows, job files, session exports and objects in memory."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from endstop.audit.claims import Claims
from endstop.audit.rollouts import Rollout
from endstop.batch.input_file import read_rows
from endstop.batch.row import RawRow, structured_cell
from endstop.checkpoint import Checkpoint
from endstop.contract.completion import Completion
from endstop.contract.errors import InputError
from endstop.contract.names import quote, snake_case
from endstop.contract.params import SamplingParams
from endstop.contract.values import plain
from endstop.sessions.settings import recorded_settings
from endstop.sessions.turns import Trajectory

Rows = Iterable[Mapping[str, Any] | Completion | Trajectory]
Columns = Mapping[str, Any]  # or a DataFrame
Source = str | os.PathLike[str] | Rows | Columns

_ID_COLUMNS = ("prompt_token_ids", "token_ids")
_MOST_ROUNDING_ABOVE_ZERO = 0.02
_LEAST_PROMPT_TO_TELL = 4  # encoding again can change a length by less
_NOT_THE_SAMPLED_LOGPROBS = re.compile("prompt|top|mode|sum|mean|cumulative")


def raw_rows(source: Source, encoding: str | None) -> Iterator[RawRow]:
    if isinstance(source, str | os.PathLike):
        yield from read_rows(Path(source).expanduser(), encoding, _ID_COLUMNS)
        return
    if not isinstance(source, Iterable):
        raise InputError(f"rollouts should be a path or a list of rows, not {quote(source)}.")
    for number, each in enumerate(_by_row(source) if hasattr(source, "keys") else source):
        if isinstance(each, Completion):
            each = each.to_dict() | {"settings": recorded_settings(each)}
        yield RawRow(f"row {number}", vars(each) if isinstance(each, Trajectory) else each)


def _by_row(table: Any) -> Iterator[dict[str, Any]]:
    columns = {name: plain(table[name]) for name in table}
    are_lists = all(isinstance(each, list | tuple) for each in columns.values())
    if not are_lists or len(set(map(len, columns.values()))) > 1:
        raise InputError("rollouts should be a list of rows, or columns of equal length.")
    return (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))


class RowReader:
    """Reads a row's rollouts, or raises an `EndstopError` that says what is wrong with it."""

    def __init__(self, checkpoint: Checkpoint, claims: Claims) -> None:
        self._checkpoint, self._claims = checkpoint, claims

    def rollouts(self, number: int, raw: RawRow) -> list[Rollout]:
        columns = _columns(raw.content)
        if "trajectories" in columns:  # a session, as the server gives it
            parts = _list(columns, "trajectories")
            return [each for part in parts for each in self.rollouts(number, RawRow("", part))]
        is_session = "turns" in columns and "prompt_token_ids" not in columns
        columns = columns if is_session else _without_padding(columns)
        token_ids, logprobs = self._ids(columns, "token_ids"), _logprobs(columns)
        mask = _list(columns, "loss_mask") if "loss_mask" in columns else None
        if mask is not None and len(mask) != len(token_ids):
            raise InputError(f"loss_mask has {len(mask)} entries for {len(token_ids)} token_ids.")
        prompt = [] if is_session else self._ids(columns, "prompt_token_ids")
        if not is_session and "approximate" not in columns:
            self._check_layout(prompt, token_ids, logprobs or [])
            _check_no_misnamed_logprobs(columns)
        extra = _object(columns.get("extra"))
        inserted = set(_integers(extra, "inserted")) if "inserted" in extra else set()
        versions = _versions(extra if "weight_versions" in extra else columns)
        if is_session:
            turns = map(_columns, _list(columns, "turns"))
            spans = [(*_span(each, len(token_ids)), each) for each in turns if each.get("in_loss")]
        elif mask is None or inserted:
            spans = [(0, len(token_ids), columns)]
        else:  # what the mask leaves out is a tool's reply, or padding
            spans = [(start, end, columns) for start, end in _runs(mask)]
        inserted |= {position for position, counts in enumerate(mask or ()) if not counts}
        rollouts = []
        for start, end, own in spans:
            if not (start or prompt):
                raise InputError("The row's prompt is empty, so its first token cannot be scored.")
            rollout = Rollout(
                row=number,
                prompt_token_ids=prompt + token_ids[:start],
                token_ids=token_ids[start:end],
                logprobs=logprobs and logprobs[start : end if end < len(token_ids) else None],
                params=self._claims.of(own, raw.is_text),
                seed=_seed(own.get("seed")),
                is_ours="approximate" in own,
                approximate=list(map(str, _list(own, "approximate", []))),
                inserted=frozenset(at - start for at in inserted if start <= at < end),
                weight_versions=[(name, a - start, b - start) for name, a, b in versions],
                finish_reason=str(own["finish_reason"])[:40] if "finish_reason" in own else None,
            )
            self._check(rollout.params)
            rollouts.append(rollout)
        return rollouts

    def _ids(self, columns: dict[str, Any], name: str) -> list[int]:
        token_ids = _integers(columns, name)
        self._check_range(name, token_ids)
        return token_ids

    def _check_layout(self, prompt: list[int], token_ids: list[int], logprobs: list[float]) -> None:
        """A trainer's batch is laid out in ways that would pass for a fault of the engine."""
        tokenizer = self._checkpoint.tokenizer
        if prompt[:2] in ([tokenizer.pad_token_id] * 2, [tokenizer.eos_token_id] * 2):
            raise InputError("prompt_token_ids begins with padding. Give the prompt without it.")
        if len(prompt) <= _LEAST_PROMPT_TO_TELL:
            return
        if len(prompt) + len(token_ids) - len(logprobs) in (0, 1):
            raise InputError("logprobs covers the prompt too. Give only those of token_ids.")
        # A model can repeat its prompt, but then there are logprobs for that.
        is_negative = (each < 0 for each in logprobs[: len(prompt)])
        are_scored = len(logprobs) == len(token_ids) and any(is_negative)
        if logprobs and token_ids[: len(prompt)] == prompt and not are_scored:
            raise InputError("token_ids begins with the prompt. Give only the sampled ids.")

    def _check(self, params: SamplingParams) -> None:
        self._check_range("logit_bias", list(params.logit_bias or ()))
        self._check_range("stop_token_ids", list(params.stop_token_ids))

    def _check_range(self, name: str, token_ids: list[int]) -> None:
        size = self._checkpoint.model_vocab_size
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < size:
            outside = next(each for each in token_ids if not 0 <= each < size)
            raise InputError(
                f"{name} has id {quote(outside)}, outside the model's vocabulary of {size:,}. "
                "Is it padding, or from another model?"
            )


def _columns(content: Any) -> dict[str, Any]:
    """The cells that are not empty, by their names in snake case."""
    if isinstance(content, InputError):
        raise content
    if not isinstance(content, Mapping):
        raise InputError(f"A row should be an object, not {quote(content)}.")
    given = {str(name): plain(value) for name, value in content.items()}
    given = {name: value for name, value in given.items() if not _is_empty(value)}
    return {snake_case(name): value for name, value in given.items()} | given


def _is_empty(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _list(columns: dict[str, Any], name: str, default: list[Any] | None = None) -> list[Any]:
    if name not in columns and default is None:
        others = [each for each in columns if each == snake_case(each)]
        raise InputError(f"The row has no {name}" + (f", only {quote(others)}." if others else "."))
    value = columns.get(name, default)
    value = structured_cell(name, value) if isinstance(value, str) else value
    if value is not None and not isinstance(value, list | tuple):
        raise InputError(f"{name} should be a list, not {quote(value)}.")
    return list(value or ())


def _object(value: Any) -> dict[str, Any]:
    if isinstance(value, str) and value.startswith("{"):
        value = structured_cell("extra", value)
    return _columns(value) if isinstance(value, Mapping) else {}


def _integers(columns: dict[str, Any], name: str) -> list[int]:
    values = _list(columns, name)
    if set(map(type, values)) <= {int}:
        return values
    for value in (values := list(map(plain, values))):
        if not (type(value) is int or (type(value) is float and value.is_integer())):
            raise InputError(f"{name} should hold whole numbers, not {quote(value)}.")
    return list(map(int, values))


def _without_padding(columns: dict[str, Any]) -> dict[str, Any]:
    """What follows the mask's last 1 is not read, so it may be any value, such as -100."""
    mask = _list(columns, "loss_mask", [])
    if not mask or len(mask) != len(_list(columns, "token_ids")):
        return columns
    end = max((end for _, end in _runs(mask)), default=0)
    lists = {name: _list(columns, name, []) for name in ("token_ids", "logprobs", "loss_mask")}
    return columns | {name: each[:end] for name, each in lists.items() if len(each) == len(mask)}


def _check_no_misnamed_logprobs(columns: dict[str, Any]) -> None:
    for name in () if "logprobs" in columns else map(snake_case, columns):
        if re.search("log_?p", name) and not _NOT_THE_SAMPLED_LOGPROBS.search(name):
            raise InputError(f"The row has no logprobs, but {quote(name)}. Rename or drop that.")


def _logprobs(columns: dict[str, Any]) -> list[float] | None:
    values = _list(columns, "logprobs", [])
    try:
        logprobs = [math.nan if each is None else float(each) for each in values]
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise InputError(f"logprobs should hold one number a token, not {quote(values)}.") from None
    for each in logprobs:
        if each > _MOST_ROUNDING_ABOVE_ZERO:
            raise InputError(f"logprobs has {each:g}, which is above 0. Are they logits or losses?")
    return None if all(map(math.isnan, logprobs)) else logprobs


def _versions(columns: dict[str, Any]) -> list[tuple[str, int, int]]:
    ranges = map(_columns, _list(columns, "weight_versions", []))
    return [(str(each.get("version")), *_span(each, math.inf)) for each in ranges]


def _span(columns: dict[str, Any], length: float) -> tuple[int, int]:
    start, end = columns.get("start"), columns.get("end")
    if type(start) is not int or type(end) is not int or not 0 <= start <= end <= length:
        raise InputError(f"start and end should be positions in token_ids: {quote((start, end))}.")
    return start, end


def _runs(mask: list[Any]) -> Iterator[tuple[int, int]]:
    end = 0
    for counts, run in groupby(map(bool, mask)):
        start, end = end, end + len(list(run))
        if counts:
            yield start, end


def _seed(value: Any) -> int | None:
    """A seed that cannot be read only means that the noise is not replayed."""
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        return None

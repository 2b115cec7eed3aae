"""Sessions as a file with one row for each trajectory."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import parquet

_TOKENS_A_GROUP = 1 << 20
_SPAN = [("start", pa.int32()), ("end", pa.int32())]
_INTEGERS = pa.list_(pa.int32())
_EXPERTS = [
    ("data", pa.string()),
    ("dtype", pa.string()),
    ("shape", _INTEGERS),
    ("start", pa.int32()),
]
_TURN = [
    *_SPAN,
    ("in_loss", pa.bool_()),
    ("finish_reason", pa.string()),
    ("stop_reason", pa.string()),
    ("stop_token_id", pa.int32()),
    ("settings", pa.string()),
    ("logprobs_mode", pa.string()),
    ("approximate", pa.list_(pa.string())),
    ("seed", pa.int64()),
    ("response_id", pa.string()),
    ("index", pa.int32()),
]
_SCHEMA = pa.schema(
    [
        ("format_version", pa.int32()),
        ("session_id", pa.string()),
        ("trajectory", pa.int32()),
        ("reward", pa.float64()),
        ("token_ids", _INTEGERS),
        ("loss_mask", pa.list_(pa.int8())),
        ("logprobs", pa.list_(pa.float64())),
        ("weight_versions", pa.list_(pa.struct([("version", pa.string()), *_SPAN]))),
        ("turns", pa.list_(pa.struct(_TURN))),
        ("kept_sets", pa.struct([("ids", _INTEGERS), ("counts", _INTEGERS)])),
        ("routed_experts", pa.struct(_EXPERTS)),
    ]
)

Row = dict[str, Any]


def rows_of(session: dict[str, Any]) -> Iterator[Row]:
    """`session` is as `GET /sessions/ID` gives it."""
    head = {"format_version": session["format_version"], "session_id": session["id"]}
    for number, trajectory in enumerate(session["trajectories"]):
        yield head | {"trajectory": number, "reward": session["reward"]} | trajectory


def write_json_lines(rows: Iterable[Row], file: BinaryIO) -> None:
    file.writelines(f"{json.dumps(row, separators=(',', ':'))}\n".encode() for row in rows)


def write_parquet(rows: Iterable[Row], file: BinaryIO) -> None:
    with parquet.ParquetWriter(file, _SCHEMA) as writer:
        group, tokens = [], 0
        for row in rows:
            group.append(row | {"turns": [*map(_typed, row["turns"])]})
            if (tokens := tokens + _size_in_ids(row)) >= _TOKENS_A_GROUP:
                writer.write_table(pa.Table.from_pylist(group, _SCHEMA))
                group, tokens = [], 0
        if group:
            writer.write_table(pa.Table.from_pylist(group, _SCHEMA))


def _size_in_ids(row: Row) -> int:
    kept, experts = row.get("kept_sets", {}), row.get("routed_experts", {})
    return len(row["token_ids"]) + len(kept.get("ids", ())) + len(experts.get("data", "")) // 4


def _typed(turn: dict[str, Any]) -> dict[str, Any]:
    """A column has one type, so a stop id gets its own, and the settings are JSON text."""
    stop = turn["stop_reason"]
    by_type = {"stop_reason": None, "stop_token_id": stop} if isinstance(stop, int) else {}
    if (turn["seed"] or 0) >= 2**63:  # it samples the same as its negative twin
        by_type["seed"] = turn["seed"] - 2**64
    return turn | by_type | {"settings": json.dumps(turn["settings"])}

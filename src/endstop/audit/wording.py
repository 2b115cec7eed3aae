"""Lists of rows, as messages give them."""

from collections.abc import Sequence

_ROWS_NAMED = 8


def name_rows(rows: Sequence[int]) -> str:
    """Such as "rows 0-3, 7 and 12 more"."""
    runs: list[list[int]] = []
    for row in rows:
        if runs and row == runs[-1][1] + 1:
            runs[-1][1] = row
        else:
            runs.append([row, row])
    named = ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in runs[:_ROWS_NAMED])
    more = sum(last - first + 1 for first, last in runs[_ROWS_NAMED:])
    return f"row{'' if len(rows) == 1 else 's'} {named}" + (f" and {more:,} more" if more else "")

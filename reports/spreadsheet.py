"""CSV that a spreadsheet can open safely. It needs no pandas, so `plan --csv` stays quick."""

from __future__ import annotations

import csv
import io
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

FORMULA_STARTS = ("=", "+", "-", "@")


def csv_text(rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> str:
    """A header and the rows. Keys that `columns` leaves out follow in the order they appear."""
    names = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, line) for line in lines)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    if isinstance(value, list | tuple):
        value = shlex.join(map(str, value))
    if not isinstance(value, str):
        return value
    value = value.replace("\r\n", "\n").replace("\r", "\n")  # a bare CR would start a new row
    return f"'{value}" if value.lstrip().startswith(FORMULA_STARTS) else value

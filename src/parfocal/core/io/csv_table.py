"""A CSV file in which a spreadsheet finds no formula."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from parfocal.core.messages import printable

Rows = Iterator[Sequence[str | float]]
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def as_text_cell(text: str) -> str:
    """An apostrophe in front keeps a spreadsheet from computing the cell."""
    text = printable(text)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def write_table(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        write_rows(file, rows)


def write_rows(file: TextIO, rows: Rows) -> None:
    csv.writer(file).writerow(as_text_cell(str(title)) for title in next(rows))
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [as_text_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )

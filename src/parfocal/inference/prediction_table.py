"""Predictions as a CSV file in which a spreadsheet finds no formula."""

import csv
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from parfocal.core.messages import printable
from parfocal.inference.predictions import Prediction

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def as_text_cell(text: str) -> str:
    """An apostrophe in front keeps a spreadsheet from computing the cell."""
    text = printable(text)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def write_predictions(path: Path, predictions: Sequence[Prediction], top: int, *, multi_label: bool) -> None:
    """Each image's answer, then its `top` likeliest classes where that says more."""
    ranks = min(top, len(predictions[0].top)) if top > 1 or multi_label else 0
    header = ["path", *(["labels"] if multi_label else ["label", "score"])]
    header += [f"{title}_{rank}" for rank in range(1, ranks + 1) for title in ("top", "score")]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        csv.writer(file).writerow(header)
        for one in predictions:
            row: list[object] = [as_text_cell(one.path), ";".join(map(as_text_cell, one.labels))]
            row += [] if multi_label else [round(one.score, 6)]
            for name, score in islice(one.top.items(), ranks):
                row += [as_text_cell(name), round(score, 6)]
            writer.writerow(row)

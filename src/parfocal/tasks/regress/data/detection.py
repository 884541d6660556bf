"""Telling, where no task is named, that the labels are quantities and not classes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from parfocal.config.recipe import Recipe
from parfocal.config.sections.data import SYNTHETIC, Data
from parfocal.core.errors import BadInputError
from parfocal.core.in_memory import is_in_memory
from parfocal.core.messages import quiet
from parfocal.data.readers import find_splits, is_table, open_dataset
from parfocal.data.readers.archives import on_disk
from parfocal.data.readers.tables.grids import ITEM
from parfocal.data.readers.tables.label_cells import are_label_sets
from parfocal.data.readers.tables.label_columns import ambiguous, candidates, holds_measurements
from parfocal.data.readers.tables.reader import read_table
from parfocal.data.readers.tables.table import ImageTable
from parfocal.tasks.regress.data.numbers import Cell, is_missing

_MANY = 20


def claim(recipe: Recipe) -> str | None:
    """Fractions are claimed. Many rare whole numbers may be either, so they are refused."""
    data = recipe.data
    if data.train in (None, SYNTHETIC) or data.multi_label is True or data.table.label_separator != "auto":
        return None
    try:
        with quiet():
            path = find_splits(Path(data.train), data).train
            table = read_table(on_disk(path), data) if is_table(str(path)) else None
            columns = [_class_names(on_disk(path))] if table is None else []
    except (BadInputError, OSError):  # training says what is wrong
        return None
    if table is not None:
        chosen = [table.columns[at] for at in _label_columns(table, data)]
        columns = [[one.values[code].strip(ITEM) for code in one.codes.tolist()] for one in chosen]
    columns = [[text for text in column if not is_missing(text)] for column in columns]
    if not columns or not all(map(_are_quantities, columns)):
        return None
    if any(map(_has_fractions, columns)):
        return f"The labels of {path} are fractional numbers"
    counts = Counter(columns[0])
    if table is not None and len(counts) >= _MANY and 2 * sum(count <= 2 for count in counts.values()) > len(counts):
        raise BadInputError(
            f"The labels of {path} are {len(counts):,} different whole numbers, and most are seen only once or twice. "
            "If they are quantities, such as ages or prices, add task=regress. If each is a class, add task=classify."
        )
    return None


def _label_columns(table: ImageTable, data: Data) -> Sequence[int]:
    """With no task named, a column of measurements is as likely a label as one of classes."""
    if data.table.label_column:
        return list(map(table.column_named, data.table.label_column))
    found = candidates(table, with_numbers=True)
    if len(found) > 1 and any(holds_measurements(table, one[0]) for one in found):
        raise ambiguous(table, found)
    return found[0] if len(found) == 1 else ()


def _class_names(path: Path) -> list[str]:
    if is_in_memory(path):
        return list(open_dataset(path, needs_labels=False).classes)
    return [child.name for child in path.iterdir() if child.is_dir() and not child.name.startswith(".")]


def _are_quantities(texts: Sequence[str]) -> bool:
    """Mostly, so that a slip in one cell is named as such. `v1.2` and `1.5 mm` are names, as far as anyone can tell."""
    counts = Counter(texts)
    cells = {text: cell for text in counts if (cell := Cell.of(text)) and not any(map(str.isalpha, cell.unit))}
    return 10 * sum(map(counts.__getitem__, cells)) > 9 * len(texts) and not are_label_sets(counts)


def _has_fractions(texts: Sequence[str]) -> bool:
    cells = filter(None, map(Cell.of, set(texts)))
    return any(not value.is_integer() for cell in cells for value in cell.readings.values())

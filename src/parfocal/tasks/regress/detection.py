"""Telling, where no task is named, that the labels are quantities and not classes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from parfocal.config.recipe import Recipe
from parfocal.config.sections.data import SYNTHETIC, Data
from parfocal.core.errors import BadInputError
from parfocal.core.in_memory import is_in_memory
from parfocal.core.messages import quiet
from parfocal.data.readers import find_splits, is_table, open_dataset
from parfocal.data.readers.tables.columns import Columns
from parfocal.data.readers.tables.lists import open_table
from parfocal.data.readers.tables.rows import read_cells
from parfocal.tasks.regress.numbers import Cell, is_missing

_MANY = 20


def claim(recipe: Recipe) -> str | None:
    """Fractions are claimed. Many rare whole numbers may be either, so they are refused."""
    data = recipe.data
    if data.train in (None, SYNTHETIC) or data.multi_label is True or data.table.label_separator != "auto":
        return None
    path = find_splits(Path(data.train))[0]
    try:
        with quiet():
            columns = _table_labels(path, data) if is_table(str(path)) else [_class_names(path)]
    except (BadInputError, OSError):  # training says what is wrong
        return None
    columns = [[text for text in column if not is_missing(text)] for column in columns]
    if not columns or not all(map(_are_quantities, columns)):
        return None
    if any(map(_has_fractions, columns)):
        return f"The labels of {path} are fractional numbers"
    counts = Counter(columns[0])
    if is_table(str(path)) and len(counts) >= _MANY and 2 * sum(count <= 2 for count in counts.values()) > len(counts):
        raise BadInputError(
            f"The labels of {path} are {len(counts):,} different whole numbers, and most are seen only once or twice. "
            "If they are quantities, such as ages or prices, add task=regress. If each is a class, add task=classify."
        )
    return None


def _table_labels(path: Path, data: Data) -> list[list[str]]:
    """The cells that a classifier would take for its labels. Nothing, if the first rows show words."""
    with open_table(path, data) as (grid, finder):
        columns = Columns.find(grid, finder, data.table.image_column)
        is_alone = columns.width == 2 and not data.table.label_column
        chosen = [1 - columns.image] if is_alone else columns.labels(data.table.label_column, multi_label=False)
        first = [text for column in chosen for text in columns.values(column) if not is_missing(text)]
        if first and not _are_quantities(first):
            return []
        images, rows = read_cells(grid, columns, finder, chosen)
    return [[rows[row][1][place] for row in images.labels.tolist()] for place in range(len(chosen))]


def _class_names(path: Path) -> list[str]:
    if is_in_memory(path):
        return list(open_dataset(path, needs_labels=False).classes)
    return [child.name for child in path.iterdir() if child.is_dir() and not child.name.startswith(".")]


def _are_quantities(texts: Sequence[str]) -> bool:
    """Mostly, so that a slip in one cell is named as such. `v1.2` and `1.5 mm` are names, as far as anyone can tell."""
    counts = Counter(texts)
    cells = {text: cell for text in counts if (cell := Cell.of(text)) and not any(map(str.isalpha, cell.unit))}
    return 10 * sum(map(counts.__getitem__, cells)) > 9 * len(texts) and not _are_label_sets(counts)


def _are_label_sets(texts: Collection[str]) -> bool:
    """As `1`, `2` and `1,2` are: rising numbers, which also turn up alone or in front."""
    parts = [text.strip().split(",") for text in texts]
    if not all(re.fullmatch(r"0|[1-9]\d*", number) for part in parts for number in part):
        return False
    later = {number for part in parts for number in part[1:]}
    is_rising = all(sorted(set(part), key=int) == part for part in parts)
    return is_rising and len(later) > 1 and 2 * len(later & {part[0] for part in parts}) >= len(later)


def _has_fractions(texts: Sequence[str]) -> bool:
    cells = filter(None, map(Cell.of, set(texts)))
    return any(not value.is_integer() for cell in cells for value in cell.readings.values())

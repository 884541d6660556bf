"""Files that list images with their labels: one `path label` per line, or a table."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

from parfocal.config.sections.data import Data
from parfocal.data.dataset import Dataset
from parfocal.data.readers.folders import TEST_NAMES
from parfocal.data.readers.tables.columns import label_merit
from parfocal.data.readers.tables.grids import GRID_SUFFIXES, TABLE_SUFFIXES, Grid, open_grid
from parfocal.data.readers.tables.image_paths import END_OF_PATH, ImageFinder, unquoted
from parfocal.data.readers.tables.rows import read_table
from parfocal.data.readers.tables.split_column import may_have_splits

_SPLITS = ("train", "val")
_MOST_CUTS = 8


def find_splits(folder: Path) -> tuple[Path, Path | None] | None:
    """`train.csv` and `val.csv`; or MMPretrain's layout, in which `meta/val.txt` lists the images in `val/`."""
    if not (folder / "train").is_dir():
        table = _table_called(folder, "train")
        return None if table is None else (table, _table_called(folder, "val", "valid", "validation"))
    if not any((folder / "meta" / f"{name}.txt").is_file() for name in _SPLITS):
        return None
    train, val = (
        listed if (listed := folder / "meta" / f"{name}.txt").is_file() else folder / name for name in _SPLITS
    )
    return train, val if val.exists() else None


def find_test(folder: Path) -> Path | None:
    listed = folder / "meta" / "test.txt"
    return listed if listed.is_file() else _table_called(folder, *TEST_NAMES)


def may_be_divided(path: Path, data: Data) -> bool:
    """Whether a table may have a split column."""
    if not path.suffix or path.suffix.lower() not in GRID_SUFFIXES:
        return False
    with open_table(path, data) as (grid, _):
        return may_have_splits(grid)


@contextmanager
def open_table(path: Path, data: Data, root: Path | None = None) -> Iterator[tuple[Grid, ImageFinder]]:
    finder = ImageFinder(root or (Path(data.root) if data.root else usual_root(path)))
    with open_grid(path, partial(_cut_line, finder), partial(label_merit, finder), data.table.sheet) as grid:
        yield grid, finder


def usual_root(path: Path) -> Path:
    split = path.parent.parent / path.stem
    return split if path.parent.name == "meta" and split.is_dir() else path.parent


def read_list(
    path: Path, root: Path, class_count: int | None = None, data: Data | None = None, *, needs_labels: bool = True
) -> Dataset:
    """Of `data`, only `table` and `multi_label` are read."""
    with open_table(path, data := data or Data(), root) as (grid, finder):
        return read_table(grid, finder, data, class_count, needs_labels=needs_labels)


def _table_called(folder: Path, *names: str) -> Path | None:
    tables = (folder / f"{name}{suffix}" for name in names for suffix in TABLE_SUFFIXES if suffix != ".json")
    return next((table for table in tables if table.is_file()), None)


def _cut_line(finder: ImageFinder, line: str) -> list[str]:
    """The path and the label, both of which may hold spaces."""
    words = line.split(None, 2)
    if len(words) == 2 and finder.matches(words[0]):
        return [words[0], unquoted(words[1])]
    if sum(bool(cell.strip()) for cell in line.split("\t")) > 2:
        return line.split("\t")
    readings = list(_readings(line))
    found = next((reading for reading in readings if finder.matches(reading[0])), None)
    if found is None and (finder.matches(line) or not readings):
        return [line]
    return found or readings[0]


def _readings(line: str) -> Iterator[list[str]]:
    """Ways to cut a line, likeliest first."""
    cuts = [found.end() for found in islice(END_OF_PATH.finditer(line), _MOST_CUTS)]
    for cut in (*cuts, line.rfind("\t"), line.rfind(" "), line.find(" ")):
        written, label = (unquoted(part.strip()) for part in (line[:cut], line[cut:]))
        if cut > 0 and written and label:
            yield [written, label]

"""Opening a table or a list, and finding the folder that its paths lead into."""

import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

from parfocal.config.sections.data import Data
from parfocal.core.errors import BadInputError
from parfocal.data.readers.split_names import ROLE_OF
from parfocal.data.readers.tables.columns import Columns, grid_merit
from parfocal.data.readers.tables.grids import GRID_SUFFIXES, Grid, cell_at, is_remark, open_grid, without_count
from parfocal.data.readers.tables.image_paths import END_OF_PATH, ImageFinder, TreeFinder, finders, unquoted
from parfocal.data.readers.tables.label_cells import label_name
from parfocal.data.readers.tables.split_column import may_have_splits
from parfocal.data.readers.tables.table import ImageTable

_MOST_CUTS = 8
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?")


def read_table(path: Path, data: Data, known: Collection[str] = ()) -> ImageTable:
    with open_table(path, data, known) as (grid, finder):
        return ImageTable.read(grid, finder, data.table.image_column)


def may_be_divided(path: Path, data: Data) -> bool:
    """Whether a table may have a split column."""
    if not path.suffix or path.suffix.lower() not in GRID_SUFFIXES:
        return False
    with open_table(path, data) as (grid, finder):
        return isinstance(finder, TreeFinder) or may_have_splits(grid)


@contextmanager
def open_table(path: Path, data: Data, known: Collection[str] = ()) -> Iterator[tuple[Grid, ImageFinder]]:
    """With the narrowest finder that finds most of its first images, or else the one that finds the most."""
    split = path.parent.parent / path.stem  # MMPretrain's `meta/val.txt` lists the images in `val/`
    root = Path(data.root) if data.root else split if path.parent.name == "meta" and split.is_dir() else path.parent
    with ExitStack() as stack:
        tried = []
        for finder in finders(path, root, may_go_up=not data.root):
            grid = stack.enter_context(open_grid(path, partial(_cut_line, finder), partial(grid_merit, finder), data))
            tried.append((found := found_rows(grid, finder), grid, finder))
            if 2 * found > len(grid.head):
                break
        _, grid, finder = max(tried, key=lambda one: one[0])
        yield _in_columns(grid, finder, data, known) if grid.is_list else grid, finder


def found_rows(grid: Grid, finder: ImageFinder) -> int:
    """The most different images that one column of the first rows names, counting a repeated row again."""
    counts = [0]
    for column in range(max((len(cells) for _, cells in grid.head), default=0)):
        cells = [cell_at(cells, column) for _, cells in grid.head]
        found = [cell for cell in cells if finder.matches(cell)]
        # Labels that are numbers would pass for the ids of a few images.
        counts.append(len(set(found)) if all(map(str.isdecimal, found)) else len(found))
    return max(counts)


def _in_columns(grid: Grid, finder: ImageFinder, data: Data, known: Collection[str]) -> Grid:
    """A list whose rows all have three words or more is a table, unless those words make up one name."""
    spaced = Grid(grid.origin, lambda: ((number, _words(finder, cells)) for number, cells in grid.rows()))
    rows = [
        cells for _, cells in without_count(spaced.head) if not is_remark(cells) and any(map(finder.matches, cells))
    ]
    if len(widths := set(map(len, rows))) != 1 or widths.pop() < 3:
        return grid
    if any(" " in cell and label_name(cell) in known for _, cells in grid.head for cell in cells):
        return grid
    try:
        layout = Columns.find(spaced, finder, data.table.image_column)
    except BadInputError:
        return grid
    if len(layout.header) == layout.width > 2 or layout.image > 0:
        return spaced
    others = [set(column) for column in zip(*rows, strict=True)][1:]
    are_numbers = [all(map(_NUMBER.fullmatch, column)) for column in others]
    has_splits = any(ROLE_OF.keys() >= column and len(column) > 1 for column in others)
    is_named = any(isinstance(one, int) and one > 2 for one in data.table.label_column)
    is_table = are_numbers[0] or (any(are_numbers) and min(map(len, others)) > 1) or has_splits or is_named
    return spaced if is_table and data.multi_label is not True else grid


def _words(finder: ImageFinder, cells: list[str]) -> list[str]:
    """A path that leads to an image keeps its spaces."""
    return [word for cell in cells for word in ([cell] if finder.matches(cell) else cell.split())]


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

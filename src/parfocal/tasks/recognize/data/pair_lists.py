"""Pair lists: PLSC's `pathA<TAB>pathB<TAB>same`, also as a table, and LFW's `pairs.txt`."""

import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from parfocal.config.sections.data import Data
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log
from parfocal.data.class_names import class_name
from parfocal.data.dataset import Dataset
from parfocal.data.decode.decoder import decode
from parfocal.data.readers.tables.grids import Grid, Merit, Row, cell_at, column_key, is_remark, open_grid
from parfocal.data.readers.tables.image_paths import END_OF_PATH, ImageFinder, looks_like_image, unquoted
from parfocal.data.readers.tables.label_cells import flag_in, label_name
from parfocal.data.stores import Files
from parfocal.tasks.recognize.data.pairs import PairedImages

_Entry = tuple[list[str], bool]
_EntryOf = Callable[[list[str]], _Entry | None]

_WORDS = {"same": True, "different": False, "": None}
_SAME_NAME = re.compile(r"(is)?(same|match)|label|target")
_LFW_FORM = "`name i j` or `name1 i name2 j`"
_PLSC_FORM = "`pathA<TAB>pathB<TAB>same`, with 1 or 0 for `same`"
_MIRRORS_CHECKED = 4
_JPEG_NOISE = 6


def read_pair_list(path: Path, roots: Sequence[Path], data: Data) -> PairedImages | None:
    """None if the file holds labels, and not pairs. The images are in the first of `roots` that has the first one."""
    finders, table = [ImageFinder(root) for root in roots], data.table

    def exists(written: str) -> bool:
        return any(finder.matches(written) for finder in finders)

    with open_grid(path, _cut_line, partial(_merit, exists), data) as grid:
        rows = [row for row in grid.head if not is_remark(row[1])]
        if (start := _first(rows, partial(_image_columns, exists))) is not None:
            titles = grid.header or (rows[start - 1][1] if start else [])
            if isinstance(table.image_column, str) and column_key(table.image_column) in map(column_key, titles):
                return None  # labelled images, with other files beside them
            entry_of = _table_entry(grid, titles, rows, start, _image_columns(exists, rows[start][1]))
            return _without_mirrored_half(_read(grid, rows[start][0], entry_of, finders, _PLSC_FORM))
        start, counts = _first(rows, _lfw_entry), _first(rows[:5], _is_lfw_header)
        if start is None:
            if counts is not None and len(rows) == 1 and not any(map(exists, rows[0][1])):
                raise BadInputError(f"{path} has no pair of images.")
            return None
        named = (entry[0][0] for _, cells in rows if (entry := _lfw_entry(cells)))
        if not any(map(exists, named)) and (counts is None or any(map(exists, rows[start][1]))):
            return None
        first = rows[start if counts is None or counts > start else counts + 1][0]
        return _read(grid, first, _lfw_entry, finders, _LFW_FORM)


def _read(grid: Grid, first_line: int, entry_of: _EntryOf, finders: list[ImageFinder], form: str) -> PairedImages:
    finder, places, pairs, same = finders[0], dict[str, int](), array("q"), array("b")
    for number, cells in grid.rows():
        if number < first_line or is_remark(cells):
            continue
        if (entry := entry_of(cells)) is None:
            raise BadInputError(f"{grid.origin}:{number}: expected {form}: {' '.join(cells)[:100]!r}.")
        finder = finder if same else next((one for one in finders if one.matches(entry[0][0])), finder)
        for written in entry[0]:
            if len(found := finder.matches(written)) != 1:
                raise finder.refusal(f"{grid.origin}:{number}", written, "recognize.verification.root")
            pairs.append(places.setdefault(found[0], len(places)))
        same.append(entry[1])
    names = [class_name(file.partition("/")[0]) if form == _LFW_FORM else "" for file in places]
    images = Dataset.from_names(grid.origin, Files(finder.root, places), names)
    return PairedImages.of(images, np.reshape(pairs, (-1, 2)), same)


def _cut_line(line: str) -> list[str]:
    if "\t" in line:
        return [unquoted(cell.strip()) for cell in line.split("\t") if cell.strip()]
    words = line.split()
    if len(words) > 3 and len(ends := [found.end() for found in END_OF_PATH.finditer(line)]) == 2:  # paths with spaces
        words = [line[start:end].strip() for start, end in pairwise([0, *ends, len(line)])]
    return list(map(unquoted, words))


def _merit(exists: Callable[[str], bool], rows: list[Row]) -> Merit:
    pairs = [cells for _, cells in rows if _image_columns(exists, cells) or _lfw_entry(cells)]
    return len(pairs), sum(map(len, pairs)), sum(_is_lfw_header(cells) for _, cells in rows[:5])


def _first(rows: list[Row], test: Callable[[list[str]], object]) -> int | None:
    return next((place for place, (_, cells) in enumerate(rows) if test(cells)), None)


def _flag(cell: str) -> bool | None:
    return _WORDS.get(cell.strip().lower(), flag_in(cell))


def _image_columns(exists: Callable[[str], bool], cells: list[str]) -> list[int]:
    """The two cells that name images, if there are two. Bare numbers do not count, as labels are numbers too."""
    columns = [column for column, cell in enumerate(cells) if looks_like_image(cell)]
    if not columns and any(_flag(cell) is not None for cell in cells):
        columns = [column for column, cell in enumerate(cells) if not label_name(cell).isdecimal() and exists(cell)]
    return columns if len(columns) == 2 else []


def _table_entry(grid: Grid, header: list[str], rows: list[Row], start: int, images: list[int]) -> _EntryOf:
    others = [column for column, cell in enumerate(rows[start][1]) if column not in images and cell.strip()]
    if len(others) > 1:
        others = [
            c for c in others if all(_flag(cell_at(cells, c)) is not None for _, cells in rows[start:-1])
        ] or others
        others = [c for c in others if _SAME_NAME.fullmatch(column_key(cell_at(header, c)))] or others
    if len(others) > 1:
        raise BadInputError(
            f"{grid.origin}: any of the columns {some_of([column + 1 for column in others])} could say whether a pair "
            "is of one identity. Call the one that does `same`, in a header."
        )

    def entry_of(cells: list[str]) -> _Entry | None:
        same = _flag(cell_at(cells, others[0])) if others else None
        return None if same is None else ([cell_at(cells, column) for column in images], same)

    for number, cells in rows[:start]:  # a first pair that is wrong must not pass for a title
        if (entry := entry_of(cells)) and any(entry[0]) and not _SAME_NAME.fullmatch(column_key(cells[others[0]])):
            raise BadInputError(f"{grid.origin}:{number}: expected {_PLSC_FORM}: {' '.join(cells)[:100]!r}.")
    return entry_of


def _fields(cells: list[str]) -> list[str]:
    return [label_name(cell) for cell in cells if cell.strip()]


def _is_lfw_header(cells: list[str]) -> bool:
    return len(fields := _fields(cells)) <= 2 and all(field.isdecimal() for field in fields)


def _lfw_entry(cells: list[str]) -> _Entry | None:
    fields = _fields(cells)
    whole = [*fields[:2], fields[0], fields[2]] if len(fields) == 3 else fields
    if len(whole) != 4 or any(map(looks_like_image, whole)) or not all(number.isdecimal() for number in whole[1::2]):
        return None
    named = zip(whole[::2], whole[1::2], strict=True)
    return [f"{name}/{name}_{number.zfill(4)}.jpg" for name, number in named], whole[0] == whole[2]


def _without_mirrored_half(images: PairedImages) -> PairedImages:
    """PLSC's lists repeat all their pairs mirrored. Left in, each fold would choose its threshold on its own pairs."""
    half = len(images.same) // 2
    if not np.array_equal(images.same[:half], images.same[half:]):
        return images
    for original, mirror in images.pairs[:, 0].reshape(2, half).T[:_MIRRORS_CHECKED]:
        try:
            with images.open(original) as first, images.open(mirror) as second:
                one, other = (np.asarray(decode(image, 3), np.int16) for image in (first, second))
                if np.abs(one - other[:, ::-1]).mean() > _JPEG_NOISE:
                    return images
        except (OSError, ValueError):  # unreadable, or of different sizes
            return images
    log.info(f"The second half of {images.origin} mirrors the first. It is left out, as the flip test does that.")
    used, pairs = np.unique(images.pairs[:half], return_inverse=True)
    return replace(images.subset(used), pairs=pairs.reshape(-1, 2), same=images.same[:half])

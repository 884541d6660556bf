"""A grid of images and their labels, as a data set."""

import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from parfocal.config.sections.data import Data
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log
from parfocal.data.class_names import is_number, label_outside, sorted_classes
from parfocal.data.dataset import Column, Dataset, Indices, Numbers
from parfocal.data.label_sets import LabelSets
from parfocal.data.readers.tables import label_cells
from parfocal.data.readers.tables.columns import Columns, LabelError
from parfocal.data.readers.tables.grids import ITEM, Grid, Row, cell_at, is_remark
from parfocal.data.readers.tables.image_paths import ImageFinder
from parfocal.data.readers.tables.split_column import find_roles
from parfocal.data.stores import Files

_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!)")

_LabelCell = Callable[[int, list[str]], str]
"""From a row to all its labels, as one cell."""


@dataclass
class _Entries:
    """A label cell is kept and interpreted once, however many rows have it."""

    paths: list[str] = field(default_factory=list)
    codes: "array[int]" = field(default_factory=lambda: array("q"))
    """For each path, the place of its cell among `cells`."""
    cells: dict[str, int] = field(default_factory=dict)
    lines: list[int] = field(default_factory=list)
    """Where each of `cells` first stands."""
    others: dict[str, Column] = field(default_factory=dict)

    def without(self, cell: int) -> "_Entries":
        codes = np.frombuffer(self.codes, np.int64)
        rows, cells = np.flatnonzero(codes != cell), [text for text, code in self.cells.items() if code != cell]
        return _Entries(
            [self.paths[row] for row in rows],
            array("q", (codes - (codes > cell))[rows].tobytes()),
            {text: code for code, text in enumerate(cells)},
            self.lines[:cell] + self.lines[cell + 1 :],
            {title: column.subset(rows) for title, column in self.others.items()},
        )


def read_table(grid: Grid, finder: ImageFinder, data: Data, class_count: int | None, *, needs_labels: bool) -> Dataset:
    """Where labels are not needed and cannot be told, all images are of one nameless class."""
    columns = Columns.find(grid, finder, data.table.image_column)
    try:
        chosen = columns.labels(data.table.label_column, multi_label=data.multi_label is True)
        entries = _read_entries(grid, columns, finder, _label_cell(columns, chosen, data), chosen)
        images = _labelled(grid, finder, entries, data, class_count, is_plain_list=grid.is_list and not columns.header)
    except LabelError as error:
        if needs_labels:
            raise
        entries = _read_entries(grid, columns, finder, lambda *_: "", [])
        if columns.width > 1:
            log.info(f"The images are read without labels. {error}")
        rows, store = np.arange(len(entries.paths)), Files(finder.root, entries.paths)
        return Dataset(grid.origin, store, rows, np.zeros_like(rows), ("",), columns=entries.others)
    if columns.width > 2 and not data.table.label_column:
        titles = some_of([columns.title(column) for column in chosen])
        log.info(f"{grid.origin}: the images are in {columns.title(columns.image)}, and the labels in {titles}.")
    return images


def read_cells(grid: Grid, columns: Columns, finder: ImageFinder, chosen: list[int]) -> tuple[Dataset, list[Row]]:
    """For labels that are no classes. An image's label is the place of its cells among the distinct rows of them."""
    width = max(columns.width, max(chosen) + 1)

    def joined(number: int, cells: list[str]) -> str:
        # Such as an unquoted decimal comma, which shifts all that follows it.
        if len(cells) > max(width, len(columns.header)) and any(map(str.strip, cells[width:])):
            raise LabelError(
                f"{grid.origin}:{number}: the row has more cells than the table has columns. "
                "Quote a value that holds the delimiter."
            )
        return ITEM.join(cell_at(cells, column).replace(ITEM, ";") for column in chosen)

    entries = _read_entries(grid, columns, finder, joined, chosen)
    store, labels = Files(finder.root, entries.paths), np.frombuffer(entries.codes, np.int64)
    images = Dataset(
        grid.origin, store, np.arange(len(labels)), labels, Numbers(len(entries.cells)), columns=entries.others
    )
    return images, [(line, cells.split(ITEM)) for line, cells in zip(entries.lines, entries.cells, strict=True)]


def _label_cell(columns: Columns, chosen: list[int], data: Data) -> _LabelCell:
    width, first = max(columns.width, max(chosen) + 1), chosen[0]
    is_open_ended = data.multi_label is True and max(chosen) == width - 1 and not data.table.label_column
    if not columns.header and (data.table.label_column or len(chosen) == 1):
        width = max(width, min(len(cells) for _, cells in columns.head))

    def surplus(number: int, cells: list[str]) -> list[str]:
        extra = [cell for cell in cells[width:] if cell.strip()]
        # Under a header, a column that has no name may well hold remarks.
        if extra and not is_open_ended and len(cells) > len(columns.header):
            raise LabelError(
                f"{columns.origin}:{number}: the row has more cells than the table has columns, from {extra[0][:50]!r} "
                "on. Quote a value that holds the delimiter, or for several labels set data.multi_label=true."
            )
        return extra if is_open_ended and len(cells) > len(columns.header) else []

    def flagged(number: int, cells: list[str]) -> str:
        flags = [label_cells.flag_in(cell_at(cells, column)) for column in chosen]
        if None in flags or surplus(number, cells):
            column = chosen[flags.index(None)] if None in flags else width
            raise LabelError(
                f"{columns.origin}:{number}: {columns.title(column)} should be 1 or 0, not {cell_at(cells, column)!r}."
            )
        return ITEM + ITEM.join(columns.header[column] for column, flag in zip(chosen, flags, strict=True) if flag)

    def listed(number: int, cells: list[str]) -> str:
        if len(cells) == width and len(chosen) == 1:
            return cells[first]
        labels = [cells[column] if column < len(cells) else "" for column in chosen] + surplus(number, cells)
        return labels[0] if len(labels) == 1 else ITEM + ITEM.join(labels)

    return flagged if columns.hold_flags(chosen) else listed


def _read_entries(
    grid: Grid, columns: Columns, finder: ImageFinder, label_cell: _LabelCell, labels: list[int]
) -> _Entries:
    entries, image, first_line = _Entries(), columns.image, columns.head[0][0]
    others = {at: (dict[str, int](), array("q")) for at in range(columns.width) if at not in (image, *labels)}
    for number, cells in grid.rows():
        if number < first_line:
            continue
        written = cells[image] if image < len(cells) else ""
        if len(found := finder.matches(written)) != 1:
            is_header_again = [cell.strip().lstrip("\ufeff") for cell in cells] == columns.header
            if not found and (is_header_again or (is_remark(cells) and (image == 0 or not written.strip()))):
                continue
            if not written.strip():
                raise BadInputError(
                    f"{grid.origin}:{number}: {columns.title(image)} is empty, and should name an image."
                )
            raise finder.refusal(f"{grid.origin}:{number}", written, "data.root")
        code = entries.cells.setdefault(label_cell(number, cells), len(entries.cells))
        if code == len(entries.lines):
            entries.lines.append(number)
        entries.paths.append(found[0])
        entries.codes.append(code)
        for column, (values, codes) in others.items():
            codes.append(values.setdefault(cell_at(cells, column), len(values)))
    if not entries.paths:
        raise BadInputError(f"{grid.origin} lists no images.")
    for column, (values, codes) in others.items():
        title = cell_at(columns.header, column) or str(column + 1)
        entries.others.setdefault(title, Column(list(values), np.frombuffer(codes, np.int64)))
    return entries


def _labelled(
    grid: Grid, finder: ImageFinder, entries: _Entries, data: Data, class_count: int | None, *, is_plain_list: bool
) -> Dataset:
    origin, asked, paths = grid.origin, data.multi_label, entries.paths
    is_multi_label = None if asked == "auto" else asked
    if is_multi_label is None and is_plain_list and data.table.label_separator == "auto":
        label_cells.warn_of_joined_labels(origin, entries.cells)
        is_multi_label = False
    separator = label_cells.separator_of(
        origin, entries.cells, data.table.label_separator, is_multi_label=is_multi_label
    )
    written = [label_cells.labels_in(cell, separator) for cell in entries.cells]
    names = [list(map(label_cells.label_name, part)) for part in written]
    names = label_cells.positions_of_ones(names) or names
    if is_multi_label is None:
        is_multi_label = separator is not None or any(len(part) > 1 for part in names)
    if not is_multi_label and [] in names and _are_for_test(entries, blank := names.index([])):
        log.info(f"The test rows of {origin} that have no label are left out.")
        return _labelled(grid, finder, entries.without(blank), data, class_count, is_plain_list=is_plain_list)
    for line, part in zip(entries.lines, names, strict=True):
        _check_labels(f"{origin}:{line}", part, class_count, is_multi_label=is_multi_label)
    if not (classes := sorted_classes(name for part in names for name in part)):
        raise LabelError(f"No image of {origin} has a label.")
    label_cells.report_spellings(origin, dict.fromkeys(name for part in written for name in part), classes)
    numbers = {name: int(name) if class_count else label for label, name in enumerate(classes)}
    by_cell = LabelSets.of_sizes(list(map(len, names)), [numbers[name] for part in names for name in part])
    by_row, first_rows = by_cell.subset(np.frombuffer(entries.codes, np.int64)), _first_rows(paths)
    if not is_multi_label:
        if asked == "auto" and (again := np.flatnonzero(by_row.members != by_row.members[first_rows])).size:
            log.warning(
                f"{origin} lists these images under more than one label: {some_of([paths[row] for row in again], 3)}. "
                "If all the labels hold, set data.multi_label=true."
            )
        all_classes = Numbers(class_count) if class_count else classes
        store = Files(finder.root, paths)
        return Dataset(origin, store, np.arange(len(paths)), by_row.members, all_classes, columns=entries.others)
    kept, owners = np.unique(first_rows, return_inverse=True)
    sets = LabelSets.of_pairs(owners[by_row.owners], by_row.members, len(kept))
    store = Files(finder.root, (paths[row] for row in kept.tolist()))
    others = {title: column.subset(kept) for title, column in entries.others.items()}
    return Dataset(origin, store, np.arange(len(kept)), sets.rarest(), classes, label_sets=sets, columns=others)


def _are_for_test(entries: _Entries, cell: int) -> bool:
    if (found := find_roles(entries.others)) is None:
        return False
    codes = found[1].codes[np.frombuffer(entries.codes, np.int64) == cell]
    return all(found[1].values[code] == "test" for code in np.unique(codes))


def _check_labels(place: str, names: list[str], class_count: int | None, *, is_multi_label: bool) -> None:
    if not names and not is_multi_label:
        raise LabelError(
            f"{place}: expected a label, and there is none. Add it or remove the line. "
            "If an image may have any number of labels, set data.multi_label=true."
        )
    if len(names) > 1 and not is_multi_label:
        raise LabelError(
            f"{place}: the image has several labels ({some_of(names)}), where one is needed. "
            "Only a classifier can have more, with data.multi_label=true."
        )
    for name in names:
        if _SPREADSHEET_ERROR.fullmatch(name):
            raise LabelError(f"{place}: the label {name} is a spreadsheet's error. Correct its formula.")
        if class_count and not (is_number(name) and len(name) < 19 and int(name) < class_count):
            raise label_outside(place, name, class_count)


def _first_rows(paths: list[str]) -> Indices:
    """For each row, the first that has its path."""
    hashes = np.sort(np.fromiter(map(hash, paths), np.int64, len(paths)))
    if (hashes[1:] != hashes[:-1]).all():
        return np.arange(len(paths))
    first: dict[str, int] = {}
    return np.fromiter((first.setdefault(path, row) for row, path in enumerate(paths)), np.int64, len(paths))

"""A table's label columns as classes."""

import posixpath
import re
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np
import numpy.typing as npt

from parfocal.config.sections.data import Data
from parfocal.core.errors import some_of
from parfocal.core.messages import log
from parfocal.data.class_names import class_name, is_number, label_outside, sorted_classes
from parfocal.data.dataset import Column, Dataset, Indices, Numbers
from parfocal.data.label_sets import LabelSets
from parfocal.data.readers.split_names import role_in
from parfocal.data.readers.tables import label_cells
from parfocal.data.readers.tables.grids import ITEM
from parfocal.data.readers.tables.label_columns import Candidate, are_classes, label_columns
from parfocal.data.readers.tables.split_column import find_roles
from parfocal.data.readers.tables.table import ImageTable, LabelError
from parfocal.data.readers.wanted import Wanted
from parfocal.data.stores import Files

_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!)")


def classified(table: ImageTable, data: Data, wanted: Wanted) -> Dataset:
    """Where labels are not needed and cannot be told, all images are of one nameless class."""
    if not wanted.needs_labels and tuple(wanted.known) == ("",):
        return table.images()
    try:
        chosen = label_columns(table, data, wanted.known, are_identities=wanted.are_identities)
        cells = _label_cells(table, chosen, data, wanted) if chosen else _folders(table, wanted)
        return _labelled(table, table.images(chosen), cells, data, wanted)
    except LabelError as error:
        if wanted.needs_labels:
            raise
        if table.columns:
            log.info(f"The images are read without labels. {error}")
        return table.images()


def _folders(table: ImageTable, wanted: Wanted) -> Column:
    """A list of paths alone takes its classes from their folders, below those that all share and the splits."""
    folders = Column.of(posixpath.dirname(path) for path in table.paths)
    parts = [folder.split("/") for folder in folders.values]
    shared = sum(
        1 for _ in takewhile(lambda level: len(set(level)) == 1, zip(*(part[:-1] for part in parts), strict=False))
    )
    parts = [part[shared + (len(part) > shared + 1 and role_in(part[shared]) is not None) :] for part in parts]
    names = [class_name("/".join(part[: wanted.class_depth])) for part in parts]
    if not all(names) or not (wanted.known or (wanted.needs_labels and len(set(names)) > 1)):
        raise LabelError(
            f"{table.origin}:{table.lines[0]}: expected a label beside {table.paths[0][:100]!r}. "
            "Add a column of labels, or keep the images in class folders."
        )
    return Column([ITEM + name for name in names], folders.codes)


def _label_cells(table: ImageTable, chosen: Candidate, data: Data, wanted: Wanted) -> Column:
    """All the labels of each row, as one cell."""
    columns = [table.columns[at] for at in chosen]
    if are_classes(table, chosen, wanted.known):
        table.refuse_surplus()
        columns = [
            Column([table.name(at) if label_cells.flag_in(value) else "" for value in column.values], column.codes)
            for at, column in zip(chosen, columns, strict=True)
        ]
    elif data.multi_label is True and max(chosen) >= max(table.image, *table.columns) and not data.table.label_column:
        columns += [table.surplus] * (len(table.surplus.values) > 1)
    else:
        table.refuse_surplus(", or for several labels set data.multi_label=true")
    columns = [_unnested(table, column, {*wanted.known}) for column in columns]
    if len(columns) == 1:
        return columns[0]
    rows, codes = np.unique(np.stack([column.codes for column in columns], 1), axis=0, return_inverse=True)
    joined = ["".join(ITEM + one.values[code] for one, code in zip(columns, row, strict=True)) for row in rows.tolist()]
    return Column(joined, codes.ravel())


def _unnested(table: ImageTable, column: Column, known: Container[str]) -> Column:
    values = []
    for code, cell in enumerate(column.values):
        if (plain := cell if cell in known else label_cells.unnested(cell)) is None:
            raise LabelError(
                f"{table.place(column, code)}: {cell.lstrip(ITEM)[:60]!r} is an object, and no label. "
                "Name another column in data.table.label_column, or export the labels as JSON."
            )
        values.append(plain)
    return Column(values, column.codes)


def _labelled(table: ImageTable, images: Dataset, cells: Column, data: Data, wanted: Wanted) -> Dataset:
    origin, count = table.origin, wanted.class_count
    is_multi_label = None if data.multi_label == "auto" else data.multi_label
    if is_multi_label is None and table.is_list and not table.header and data.table.label_separator == "auto":
        label_cells.warn_of_joined_labels(origin, cells.values)
        separator = None
    else:
        asked = data.table.label_separator
        separator = label_cells.separator_of(origin, cells.values, asked, is_multi_label=is_multi_label)
    written = [label_cells.labels_in(cell, separator) for cell in cells.values]
    names = [list(map(label_cells.label_name, part)) for part in written]
    missing = label_cells.missing_words({name for part in names for name in part}, data.table.missing) - {*wanted.known}
    names = [[name for name in part if name not in missing] for part in names]
    names = label_cells.positions_of_ones(names) or names
    if is_multi_label is None:
        is_multi_label = separator is not None or any(len(part) > 1 for part in names)

    is_blank = np.array([not part and not is_multi_label for part in names])[cells.codes]
    if (faulty := np.flatnonzero(is_blank & ~_is_for_test(images))).size:
        cell = cells.values[cells.codes[faulty[0]]].replace(ITEM, "").strip()
        other = (
            f"If {cell!r} is a class, set 'data.table.missing=[]'"
            if cell
            else ("If an image may have any number of labels, set data.multi_label=true")
        )
        more = f", as it is in {len(faulty) - 1:,} more" * (len(faulty) > 1)
        raise LabelError(
            f"{origin}:{table.lines[faulty[0]]}: the label is missing{more}. Add it or remove the line. {other}."
        )
    for code, part in enumerate(names):
        _check_labels(partial(table.place, cells, code), part, count, is_multi_label=is_multi_label)
    if not (classes := sorted_classes(name for part in names for name in part)):
        raise LabelError(f"No image of {origin} has a label.")
    label_cells.report_spellings(origin, dict.fromkeys(name for part in written for name in part), classes)
    if is_blank.any():
        log.info(f"The test rows of {origin} that have no label are left out.")

    numbers, rows = (
        {name: int(name) if count else label for label, name in enumerate(classes)},
        np.flatnonzero(~is_blank),
    )
    by_cell = LabelSets.of_sizes(list(map(len, names)), [numbers[name] for part in names for name in part])
    paths = [table.paths[row] for row in rows.tolist()] if is_blank.any() else table.paths
    by_row, first_rows = by_cell.subset(cells.codes[rows]), _first_rows(paths)
    if not is_multi_label:
        if data.multi_label == "auto" and (again := np.flatnonzero(by_row.members != by_row.members[first_rows])).size:
            log.warning(
                f"{origin} lists these images under more than one label: {some_of([paths[row] for row in again], 3)}. "
                "If all the labels hold, set data.multi_label=true."
            )
        return replace(_only(images, table, rows), labels=by_row.members, classes=Numbers(count) if count else classes)
    kept, owners = np.unique(first_rows, return_inverse=True)
    sets = LabelSets.of_pairs(owners[by_row.owners], by_row.members, len(kept))
    return replace(_only(images, table, kept), labels=sets.rarest(), classes=classes, label_sets=sets)


def _only(images: Dataset, table: ImageTable, rows: Indices) -> Dataset:
    """As if the table had no other rows."""
    if len(rows) == len(images):
        return images
    store = Files(table.root, (table.paths[row] for row in rows.tolist()))
    columns = {title: column.subset(rows) for title, column in images.columns.items()}
    return replace(images, store=store, rows=np.arange(len(rows)), columns=columns)


def _is_for_test(images: Dataset) -> npt.NDArray[np.bool_]:
    if (found := find_roles(images.columns)) is None:
        return np.zeros(len(images), bool)
    return np.asarray(np.array(found[1].values)[found[1].codes] == "test")


def _check_labels(place: Callable[[], str], names: list[str], class_count: int | None, *, is_multi_label: bool) -> None:
    if len(names) > 1 and not is_multi_label:
        raise LabelError(
            f"{place()}: the image has several labels ({some_of(names)}), where one is needed. "
            "Only a classifier can have more, with data.multi_label=true."
        )
    for name in names:
        if _SPREADSHEET_ERROR.fullmatch(name):
            raise LabelError(f"{place()}: the label {name} is a spreadsheet's error. Correct its formula.")
        if class_count and not (is_number(name) and len(name) < 19 and int(name) < class_count):
            raise label_outside(place(), name, class_count)


def _first_rows(paths: list[str]) -> Indices:
    """For each row, the first that has its path."""
    hashes = np.sort(np.fromiter(map(hash, paths), np.int64, len(paths)))
    if (hashes[1:] != hashes[:-1]).all():
        return np.arange(len(paths))
    first: dict[str, int] = {}
    return np.fromiter((first.setdefault(path, row) for row, path in enumerate(paths)), np.int64, len(paths))

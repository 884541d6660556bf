"""A table's column that says which rows are for training, for validation and for the test."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log
from parfocal.data.dataset import Column, Dataset, Numbers
from parfocal.data.readers.split_names import ROLE_OF, role_of_path
from parfocal.data.readers.tables.grids import Grid, column_key
from parfocal.data.readers.tables.label_cells import flag_in

_FLAG_COLUMNS = {"isvalid": ("train", "val"), "istest": ("train", "test"), "istrain": ("test", "train")}
"""The roles of a no and of a yes."""


def may_have_splits(grid: Grid) -> bool:
    """From its first rows, which is far quicker than reading it."""
    cells = {cell for _, row in grid.head for cell in row} | set(grid.header or ())
    return any(column_key(cell) in _FLAG_COLUMNS or role_of_path(cell) for cell in cells)


def find_roles(columns: Mapping[str, Column]) -> tuple[str, Column] | None:
    """The title of the split column, and the column with `train`, `val`, `test` or an empty text for its values."""
    found = {title: roles for title, column in columns.items() if (roles := roles_of(title, column)) is not None}
    if len(found) > 1:
        found = {title: roles for title, roles in found.items() if column_key(title) == "split"} or found
    if len({tuple(np.array(roles.values)[roles.codes]) for roles in found.values()} if len(found) > 1 else ()) > 1:
        raise BadInputError(
            f"The columns {some_of(list(map(repr, found)))} each divide the rows into training and other images. "
            "Call the one to use 'split'."
        )
    return next(iter(found.items()), None)


def roles_in(images: Dataset) -> set[str]:
    """Empty where no column divides the rows."""
    found = find_roles(images.columns)
    return set() if found is None else {found[1].values[code] for code in np.unique(found[1].codes[images.rows])}


def rows_for(images: Dataset, *wanted: str) -> Dataset:
    """The rows of the first of these roles that has any. All rows, if no column divides them."""
    present, found = roles_in(images), find_roles(images.columns)
    if found is None:
        return images
    title, column = found
    if (role := next((role for role in wanted if role in present), None)) is None:
        raise BadInputError(f"No row of {images.origin} says {wanted[0]} in the column {title!r}, which divides it.")
    roles = np.array(column.values)[column.codes[images.rows]]
    if role == "train":
        counts = ", ".join(f"{(roles == one).sum():,} {one}" for one in ("train", "val", "test") if one in present)
        log.info(f"The column {title!r} of {images.origin} divides its rows: {counts}.")
        if "" in present:
            log.warning(f"{(roles == '').sum():,} rows are left out, as {title!r} is not train, val or test there.")
    part = images.subset(np.flatnonzero(roles == role))
    if isinstance(part.classes, Numbers) or part.label_sets is not None:
        return part
    used, labels = np.unique(part.labels, return_inverse=True)
    return replace(part, labels=labels, classes=tuple(part.classes[label] for label in used))


def roles_of(title: str, column: Column) -> Column | None:
    if len(column.values) > len(ROLE_OF):
        return None
    if sides := _FLAG_COLUMNS.get(column_key(title)):
        roles = ["" if (flag := flag_in(value)) is None else sides[flag] for value in column.values]
    else:
        roles = [ROLE_OF.get(column_key(value), "") for value in column.values]
    # A column of vehicles has `train` too, but no other split.
    is_named = column_key(title) == "split" and "train" in roles and "" in roles
    return Column(roles, column.codes) if is_named or len(set(roles) - {""}) > 1 else None

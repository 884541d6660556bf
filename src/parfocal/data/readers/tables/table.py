"""A table as it was read: each row's image, and every other column whole."""

import posixpath
from array import array
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from parfocal.core.errors import BadInputError, some_of
from parfocal.data.dataset import Column, Dataset, Indices
from parfocal.data.readers.split_names import role_of_path
from parfocal.data.readers.tables.columns import Columns, no_images, no_such_column
from parfocal.data.readers.tables.grids import ITEM, Grid, cell_at, column_key, is_remark
from parfocal.data.readers.tables.image_paths import ImageFinder
from parfocal.data.readers.tables.split_column import find_roles
from parfocal.data.stores import Files

FOLDER = "the folders"
"""The title of the column that stands for the splits that the images' folders name."""


class LabelError(BadInputError):
    """The images are known, but not their labels. That is enough where none are needed."""


@dataclass(frozen=True)
class ImageTable:
    origin: str
    root: Path
    paths: list[str]
    lines: Indices
    image: int
    header: list[str]
    """Empty for a table without one."""
    columns: dict[int, Column]
    """By their places, from 0."""
    surplus: Column
    """What a row has beyond the last column, as one cell."""
    is_list: bool

    @classmethod
    def read(cls, grid: Grid, finder: ImageFinder, image_column: str | int | None) -> Self:
        layout = Columns.find(grid, finder, image_column)
        image, width, first_line = layout.image, layout.width, layout.head[0][0]
        others = {at: (dict[str, int](), array("q")) for at in range(width) if at != image}
        paths, lines, extras, extra_codes = list[str](), array("q"), {"": 0}, array("q")
        for number, cells in grid.rows():
            if number < first_line:
                continue
            written = cells[image] if image < len(cells) else ""
            if len(found := finder.matches(written)) > 1:
                found = finder.narrowed(found, cells[:image] + cells[image + 1 :])
            if len(found) != 1:
                is_header_again = [cell.strip().lstrip("\ufeff") for cell in cells] == layout.header
                if not found and (is_header_again or (is_remark(cells) and (image == 0 or not written.strip()))):
                    continue
                if not written.strip():
                    title = _title(layout.header, image)
                    raise BadInputError(f"{grid.origin}:{number}: {title} is empty, and should name an image.")
                raise finder.refusal(f"{grid.origin}:{number}", written, "data.root")
            paths.append(found[0])
            lines.append(number)
            for at, (values, codes) in others.items():
                codes.append(values.setdefault(cells[at].strip() if at < len(cells) else "", len(values)))
            extra = "".join(ITEM + cell for cell in cells[width:] if cell.strip()) if len(cells) > width else ""
            extra_codes.append(extras.setdefault(extra, len(extras)))
        if not paths:
            raise no_images(grid.origin)
        columns = {at: Column(list(values), np.frombuffer(codes, np.int64)) for at, (values, codes) in others.items()}
        surplus, numbers = Column(list(extras), np.frombuffer(extra_codes, np.int64)), np.frombuffer(lines, np.int64)
        return cls(grid.origin, finder.root, paths, numbers, image, layout.header, columns, surplus, grid.is_list)

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, column: int) -> str:
        """Its title as it is written. Empty if it has none."""
        return cell_at(self.header, column)

    def title(self, column: int) -> str:
        """For a message."""
        return _title(self.header, column)

    def place(self, column: Column, code: int) -> str:
        """The first line that has this value."""
        return f"{self.origin}:{self.lines[np.argmax(column.codes == code)]}"

    def column_named(self, name: str | int) -> int:
        if isinstance(name, str):
            keys = {at: column_key(self.name(at)) for at in (*self.columns, self.image)}
            found = [at for at in keys if self.name(at) == name]
            found = found or [at for at, key in keys.items() if key and key == column_key(name)]
            if not found and not self.header and len(self.columns) == 1:
                return next(iter(self.columns))  # a plain list beside the table that the name is meant for
        else:
            found = [name - 1] if name - 1 in (*self.columns, self.image) else []
        if not found:
            raise no_such_column(self.origin, "label_column", name, self.header)
        if len(found) > 1 or found[0] == self.image:
            problem = "is there twice; give its number, from 1" if len(found) > 1 else "holds the images"
            raise BadInputError(f"{self.origin}: data.table.label_column names {name!r}, which {problem}.")
        return found[0]

    def refuse_surplus(self, hint: str = "") -> None:
        """A stray delimiter shifts all that follows it."""
        if len(self.surplus.values) > 1:
            raise LabelError(
                f"{self.place(self.surplus, 1)}: the row has more cells than the table has columns, from "
                f"{self.surplus.values[1].split(ITEM)[1][:50]!r} on. Quote a value that holds the delimiter{hint}."
            )

    def images(self, labels: Collection[int] = ()) -> Dataset:
        """Of one nameless class, with every column but those of the `labels`."""
        others: dict[str, Column] = {}
        for at, column in self.columns.items():
            if at not in labels:
                others.setdefault(self.name(at) or str(at + 1), column)
        folders = Column.of(map(posixpath.dirname, self.paths))
        roles = [role_of_path(folder) or "" for folder in folders.values]
        if all(roles) and "train" in roles and len(set(roles)) > 1 and find_roles(others) is None:
            names = Column.of(roles)
            others[FOLDER] = Column(names.values, names.codes[folders.codes])
        where = posixpath.commonpath(folders.values) if len({f[:1] == "/" for f in folders.values}) == 1 else ""
        reading = f"{self.title(self.image)} names the images in {self.root / where}"
        if labels:
            reading += f", and the labels are in {some_of([self.title(at) for at in labels])}"
        rows, store = np.arange(len(self)), Files(self.root, self.paths)
        return Dataset(self.origin, store, rows, np.zeros_like(rows), ("",), columns=others, reading=reading)


def _title(header: list[str], column: int) -> str:
    return repr(name[:50]) if (name := cell_at(header, column)) else f"column {column + 1}"

"""Where a table's data starts, which column names the images, and which hold the labels."""

import re
from dataclasses import dataclass
from itertools import pairwise

from parfocal.core.errors import BadInputError, some_of, suggestion
from parfocal.data.readers.tables.grids import Grid, Merit, Row, cell_at, column_key, is_remark
from parfocal.data.readers.tables.image_paths import ImageFinder, looks_like_image
from parfocal.data.readers.tables.label_cells import flag_in

_IMAGE_NAME = re.compile(r"(image|img|photo|picture|file)s?(file)?(path|name|id)?|(rel|relative)?path|fname")
_ID_NAME = re.compile(r"id|name")
_LABEL_NAMES = (
    re.compile(r"(label|class|classe|category|categorie|target)s?(name|id|idx|index)?s?|classlabel"),
    re.compile(r"tags?|identity|person(id)?|species|breed|diagnosis|y"),
)
"""The second kind counts only where there is none of the first."""
_OTHER_NAME = re.compile(
    r"|unnamed\d+|index|row|width|height|size|bytes|date|time|timestamp|notes?|comments?|remarks?|caption"
    r"|description|url|source|author|licen[cs]e|score|confidence|md5|sha\d+|hash"
    r"|split|set|subset|dataset|partition|usage|fold|isvalid"
)
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")


class LabelError(BadInputError):
    """The images are known, but not their labels. That is enough where none are needed."""


def label_merit(finder: ImageFinder, rows: list[Row]) -> Merit:
    found = [cells for _, cells in rows if any(map(finder.matches, dict.fromkeys(cells)))]
    divided = [cells for _, cells in rows if len(cells) > 1]
    return (
        len(found),
        sum(len(cells) > 1 for cells in found),
        sum(any(map(looks_like_image, cells)) for cells in divided),
        sum(any(map(_names_images, cells)) for cells in divided),
    )


@dataclass(frozen=True)
class Columns:
    origin: str
    image: int
    header: list[str]
    """Empty for a table without one."""
    head: list[Row]
    """The first rows of data."""

    @classmethod
    def find(cls, grid: Grid, finder: ImageFinder, named: str | int | None) -> "Columns":
        grid.check_head()
        if not (rows := [row for row in grid.head if len(row[1]) > 1 or not is_remark(row[1])] or grid.head):
            raise no_images(grid.origin)
        if grid.header is not None:
            rows = [(0, grid.header), *rows]
        image = _image_column(grid, rows, finder, named)
        start, header = (1, grid.header) if grid.header else _data_start(grid.origin, rows, image, finder, named)
        head = [row for row in rows[start:] if not is_remark(row[1]) or finder.matches(cell_at(row[1], image))]
        if not head:
            raise no_images(grid.origin)
        return cls(grid.origin, image, [name.strip() for name in header], head)

    @property
    def width(self) -> int:
        """Up to the last column with a name, or without a header, with a value in the first row."""
        cells = self.header or self.head[0][1]
        return max(self.image, *(place if cell.strip() else 0 for place, cell in enumerate(cells))) + 1

    def title(self, column: int) -> str:
        return repr(name[:50]) if (name := cell_at(self.header, column)) else f"column {column + 1}"

    def values(self, column: int) -> list[str]:
        return [cell_at(cells, column) for _, cells in self.head]

    def hold_flags(self, columns: list[int]) -> bool:
        """Whether each of these columns is a class, with a yes or no for each image."""
        return (
            len(columns) > 1 and all(cell_at(self.header, column) for column in columns) and not self._no_flags(columns)
        )

    def labels(self, named: tuple[str | int, ...], *, multi_label: bool) -> list[int]:
        if named:
            return [self._named_label(name) for name in named]
        widest = self.width if self.header else max(len(cells) for _, cells in self.head)
        others = [column for column in range(widest) if column != self.image]
        keys = {column: column_key(name) for column in others if (name := cell_at(self.header, column))}
        if self.hold_flags(named_columns := [c for c in keys if not _is_usual_extra(keys[c])]) and not any(
            _LABEL_NAMES[0].fullmatch(key) for key in keys.values()
        ):
            return named_columns
        for pattern in _LABEL_NAMES:
            if known := [column for column, key in keys.items() if pattern.fullmatch(key)]:
                # A class's name beside its number is one labelling.
                rows = set(zip(*map(self.values, known), strict=True))
                if any(len(set(self.values(column))) < len(rows) for column in known):
                    raise self._ambiguous(known)
                return [min(known, key=lambda column: keys[column] != "label")]
        if self.header:
            others = [column for column in others if not _OTHER_NAME.fullmatch(keys.get(column, ""))]
        others = [column for column in others if any(self.values(column))]
        likely = [c for c in others if not self._is_bookkeeping(c) and not _names_images(keys.get(c, ""))] or others
        if not likely:
            number, cells = self.head[0]
            raise LabelError(
                f"{self.origin}:{number}: expected a label beside {cell_at(cells, self.image)[:100]!r}. "
                "Add a column of labels, or name it in data.table.label_column."
            )
        if len(likely) > 1 and not self.hold_flags(likely) and not (multi_label and not self.header):
            raise self._ambiguous(likely)
        # Row numbers stand before the image, and a label that is a number may look like one.
        return (
            [c for c in others if c in likely or c > self.image]
            if multi_label and not self.header and len(likely) > 1
            else likely
        )

    def _named_label(self, name: str | int) -> int:
        keys = [column_key(title) for title in self.header]
        if isinstance(name, int):
            found = [name - 1] if name <= max(len(self.header), *(len(cells) for _, cells in self.head)) else []
        else:
            found = [place for place, title in enumerate(self.header) if title == name]
            found = found or [place for place, key in enumerate(keys) if key and key == column_key(name)]
        if not self.header and not found and self.width == 2 and isinstance(name, str):
            return 1 - self.image  # a plain list beside the table that the name is meant for
        if not found:
            raise _no_such_column(self.origin, "label_column", name, self.header)
        if len(found) > 1 or found[0] == self.image:
            problem = "is there twice; give its number, from 1" if len(found) > 1 else "holds the images"
            raise BadInputError(f"{self.origin}: data.table.label_column names {name!r}, which {problem}.")
        return found[0]

    def _is_bookkeeping(self, column: int) -> bool:
        """Row numbers, measurements or other files."""
        values = [value for value in self.values(column) if value]
        if len(values) > 2 and all(value.isdecimal() and len(value) < 19 for value in values):
            return all(int(after) - int(before) == 1 for before, after in pairwise(values))
        fractions = sum(len(value) < 40 and "." in value and bool(_FRACTION.fullmatch(value)) for value in values)
        return 2 * fractions > len(values) or all(map(looks_like_image, values))

    def _no_flags(self, columns: list[int]) -> list[tuple[int, str]]:
        cells = ((number, cell_at(cells, column)) for number, cells in self.head for column in columns)
        return [(number, cell) for number, cell in cells if flag_in(cell) is None]

    def _ambiguous(self, columns: list[int]) -> LabelError:
        odd = self._no_flags(columns)
        is_near = 0 < 3 * len(odd) < len(columns) * len(self.head)
        hint = (
            f" If each is a class, line {odd[0][0]} has {odd[0][1][:30]!r} in the place of 1 or 0." if is_near else ""
        )
        shown = [f"{self.title(column)} (such as {max(self.values(column)[:3])[:30]!r})" for column in columns]
        example = cell_at(self.header, columns[0]) or columns[0] + 1
        return LabelError(
            f"{self.origin}: the labels could be in any of {some_of(shown, 8)}. Name the column, as in "
            f"data.table.label_column={example!r}, or a list of columns for several labels per image.{hint}"
        )


def no_images(origin: str) -> BadInputError:
    return BadInputError(f"{origin} lists no images. Each line holds an image's path and its label.")


def _names_images(name: str) -> bool:
    return bool(_IMAGE_NAME.fullmatch(key := column_key(name)) or _ID_NAME.fullmatch(key))


def _is_usual_extra(key: str) -> bool:
    return bool(_OTHER_NAME.fullmatch(key)) or _names_images(key)


def _image_column(grid: Grid, rows: list[Row], finder: ImageFinder, named: str | int | None) -> int:
    width = max(len(cells) for _, cells in rows)
    if isinstance(named, int):
        if named > width:
            raise _no_such_column(grid.origin, "image_column", named, [])
        return named - 1
    values = [[cell_at(cells, column) for _, cells in rows] for column in range(width)]
    files = [{found[0] for value in set(column) if (found := finder.matches(value))} for column in values]
    if named is not None:
        titled = [c for c in range(width) if any(_is_title(value, named) for value in set(values[c]))]
        if titled:
            return max(titled, key=lambda column: len(files[column]))
        if grid.header or width > 2 or not any(map(finder.matches, rows[0][1])):
            header = next((cells for _, cells in rows if sum(map(bool, cells)) > 1), rows[0][1])
            raise _no_such_column(grid.origin, "image_column", named, header)

    def is_titled(column: int) -> bool:
        above = next((place for place, value in enumerate(values[column]) if finder.matches(value)), len(rows))
        return any(_IMAGE_NAME.fullmatch(column_key(value)) for value in values[column][:above])

    def merit(column: int) -> tuple[int, ...]:
        # Whole names come before ids: the labels 0 and 1 would also pass for the ids of 0.jpg and 1.jpg.
        paths, is_id = any(map(looks_like_image, values[column])), any(map(_names_images, values[column][:20]))
        title = is_titled(column)
        return bool(files[column]) and paths, title and bool(files[column]), paths, title, is_id, len(files[column])

    merits = {c: merit(c) for c in range(width) if files[c] or not any(files) or any(map(looks_like_image, values[c]))}
    best = max(merits, key=merits.__getitem__)
    if not any(merits[best]):
        number, cells = rows[min(1, len(rows) - 1)]
        raise BadInputError(
            f"{grid.origin}:{number}: nothing in {' | '.join(cells)[:100]!r} names an image in {finder.root}. "
            "Each line holds an image's path and its label; if the paths start from another folder, set data.root."
        )
    rivals = [column for column in merits if merits[column] == merits[best]]
    if any(files[column] != files[best] for column in rivals):
        raise BadInputError(
            f"{grid.origin}: the columns {some_of([column + 1 for column in rivals])} all name images. Choose one, as "
            f"in data.table.image_column={best + 1}. A list of pairs is validation data, for task=recognize."
        )
    return best


def _data_start(
    origin: str, rows: list[Row], image: int, finder: ImageFinder, named: str | int | None
) -> tuple[int, list[str]]:
    """The place of the first row of data, and the header. Rows above those are a title."""

    def is_title(cell: str) -> bool:
        return _names_images(cell) or (isinstance(named, str) and _is_title(cell, named))

    def is_data(cells: list[str]) -> bool:
        cell = cell_at(cells, image)
        if found := finder.matches(cell):
            return not is_title(cell) and not origin.endswith(found[0])
        return looks_like_image(cell) and not is_remark(cells) and (len(cells) > 1 or " " not in cell)

    start = next((place for place, (_, cells) in enumerate(rows) if is_data(cells)), len(rows))
    above = [(place, cells) for place, (_, cells) in enumerate(rows[:start])]
    if titled := [(place, cells) for place, cells in above if is_title(cell_at(cells, image))]:
        return titled[-1][0] + 1, titled[-1][1]
    # An id whose file is missing must not pass for a header: a row is data if it is shaped like the data below it.
    below = {_shape(cell_at(cells, image)) for _, cells in rows[start:]}
    seen = {(column, cell.strip()) for _, cells in rows[start:] for column, cell in enumerate(cells) if cell.strip()}
    header: list[str] = []
    for place, cells in reversed(above):
        cell = cell_at(cells, image)
        if is_remark(cells) and image == 0:
            continue
        if not (
            (re.search(r"\d", cell) and _shape(cell) in below)
            or any((column, one.strip()) in seen for column, one in enumerate(cells))
        ):
            header = cells if cell and sum(bool(one.strip()) for one in cells) > 1 else []
            break
        start = place
    return (start if below else min(1, len(rows) - 1)), header


def _is_title(cell: str, name: str) -> bool:
    return cell == name or column_key(cell) == (column_key(name) or None)


def _shape(cell: str) -> str:
    return re.sub(r"[0-9a-f]+", "0", cell)


def _no_such_column(origin: str, key: str, name: str | int, header: list[str]) -> BadInputError:
    titles = [title.strip() for title in header if title.strip()]
    known = f" Its columns are {some_of(titles, 20)}." if titles else " Without a header, give a number, from 1."
    return BadInputError(
        f"{origin} has no column {name!r}, which data.table.{key} names.{suggestion(str(name), titles)}{known}"
    )

"""Where a table's data starts, and which column names the images."""

import re
from collections import Counter
from dataclasses import dataclass

from parfocal.core.errors import BadInputError, some_of, suggestion
from parfocal.data.readers.tables.grids import Grid, Merit, Row, cell_at, column_key, is_remark, without_count
from parfocal.data.readers.tables.image_paths import ImageFinder, looks_like_image

_IMAGE_NAME = re.compile(r"(image|img|photo|picture|file)s?(file)?(path|name|id)?|(rel|relative)?path|fname")
_ID_NAME = re.compile(r"id|name")


def grid_merit(finder: ImageFinder, rows: list[Row]) -> Merit:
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
        rows = [row for row in without_count(grid.head) if len(row[1]) > 1 or not is_remark(row[1])] or grid.head
        if not rows:
            raise no_images(grid.origin)
        if grid.header is not None:
            rows = [(0, grid.header), *rows]
        image = _image_column(grid, rows, finder, named)
        start, header = (1, grid.header) if grid.header else _data_start(grid.origin, rows, image, finder, named)
        head = [row for row in rows[start:] if not is_remark(row[1]) or finder.matches(cell_at(row[1], image))]
        if not head:
            raise no_images(grid.origin)
        header = [name.strip() for name in header]
        # R, and some lists of attributes, give the first column no title.
        if (
            header
            and image == 0
            and not _names_images(header[0])
            and all(len(row) == len(header) + 1 for _, row in head)
        ):
            header = ["", *header] if all(row[-1].strip() for _, row in head) and len(header) > 1 else header
        return cls(grid.origin, image, header, head)

    @property
    def width(self) -> int:
        """Without a header, that of most rows."""
        lengths = Counter(len(cells) for _, cells in self.head if len(cells) > 1)
        usual = max(lengths, key=lambda length: (lengths[length], -length), default=1)
        return max(self.image + 1, len(self.header) or usual)


def no_images(origin: str) -> BadInputError:
    return BadInputError(f"{origin} lists no images. Each line holds an image's path and its label.")


def _names_images(name: str) -> bool:
    return bool(_IMAGE_NAME.fullmatch(key := column_key(name)) or _ID_NAME.fullmatch(key))


def _image_column(grid: Grid, rows: list[Row], finder: ImageFinder, named: str | int | None) -> int:
    width = max(len(cells) for _, cells in rows)
    if isinstance(named, int):
        if named > width:
            raise no_such_column(grid.origin, "image_column", named, [])
        return named - 1
    values = [[cell_at(cells, column) for _, cells in rows] for column in range(width)]
    files = [{found[0] for value in set(column) if (found := finder.matches(value))} for column in values]
    if named is not None:
        titled = [c for c in range(width) if any(_is_title(value, named) for value in set(values[c]))]
        if titled:
            return max(titled, key=lambda column: len(files[column]))
        if grid.header or width > 2 or not any(map(finder.matches, rows[0][1])):
            header = next((cells for _, cells in rows if sum(map(bool, cells)) > 1), rows[0][1])
            raise no_such_column(grid.origin, "image_column", named, header)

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
    widths = {len(cells) for _, cells in rows[start:]}
    titled = [(place, cells) for place, cells in above if is_title(cell_at(cells, image))]
    # A comment is the header only if it has a title for each column, and no more.
    if titled := [(place, cells) for place, cells in titled if not is_remark(cells) or len(cells) in widths]:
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


def no_such_column(origin: str, key: str, name: str | int, header: list[str]) -> BadInputError:
    titles = [title.strip() for title in header if title.strip()]
    known = f" Its columns are {some_of(titles, 20)}." if titles else " Without a header, give a number, from 1."
    return BadInputError(
        f"{origin} has no column {name!r}, which data.table.{key} names.{suggestion(str(name), titles)}{known}"
    )

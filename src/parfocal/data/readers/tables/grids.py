"""Delimited text, JSON Lines and workbooks, all as rows of text cells."""

import csv
import io
import json
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from parfocal.config.sections.data import Data
from parfocal.core.errors import BadInputError, first_line, some_of, suggestion
from parfocal.core.io.files import read_text
from parfocal.data.readers.tables.records import cvat_records, flat, records_in

Row = tuple[int, list[str]]
"""A line's number and its cells."""
Merit = tuple[int, ...]
"""How well a grid suits its reader: first the rows that it can use, then what breaks a tie."""

ITEM = "\0"
"""Stands before each item in a cell that was a JSON array. No text file holds it."""
LONGEST_LINE = 1 << 20
LARGEST_WORKBOOK = 4 << 30
"""Bytes, unpacked."""
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json", ".manifest")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_UNREAD_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES, *_WORKBOOK_SUFFIXES, ".xml")
GRID_SUFFIXES = (*TABLE_SUFFIXES, "", ".txt", ".lst", ".list")
_HEAD_ROWS = 200


class _BrokenRowError(BadInputError):
    """Perhaps only under a delimiter that is not the file's."""


@dataclass(frozen=True)
class Grid:
    origin: str
    rows: Callable[[], Iterator[Row]]
    """Those that are not blank, anew at each call."""
    header: list[str] | None = None
    """Where the format itself names the columns."""
    is_list: bool = False
    """Whether the cells were cut at white space."""

    @cached_property
    def head(self) -> list[Row]:
        """The first rows, by which the layout is judged."""
        head: list[Row] = []
        with suppress(_BrokenRowError):
            head.extend(islice(self.rows(), _HEAD_ROWS))
        return head

    def check_head(self) -> None:
        """Say why, if `head` ends at a row that cannot be read."""
        next(islice(self.rows(), len(self.head), None), None)


@contextmanager
def open_grid(
    path: Path, cut_line: Callable[[str], list[str]], merit: Callable[[list[Row]], Merit], data: Data
) -> Iterator[Grid]:
    """Of the delimiters, `cut_line` among them, or of the sheets, the one whose first rows have most merit."""
    suffix = path.suffix.lower()
    if suffix in _UNREAD_WORKBOOKS:
        raise BadInputError(f"{path} is a kind of workbook that Parfocal does not read. Save it as .xlsx or .csv.")
    if suffix in _WORKBOOK_SUFFIXES:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions, which do not matter here
            with closing(_workbook(path)) as book:
                yield _best_sheet(path, book, merit, data.table.sheet)
        return
    if suffix == ".xml":
        yield _record_grid(path, partial(enumerate, cvat_records(path), 1))
        return
    text = read_text(path, data.encoding)
    if suffix in _JSON_SUFFIXES:
        yield _json_grid(path, text)
        return
    comma, semicolon, bar, tab = (Grid(str(path), partial(_delimited, path, text, mark, merit)) for mark in ",;|\t")
    listed = Grid(str(path), partial(_listed, path, text, cut_line), is_list=True)
    grids = [comma, semicolon, bar, *((tab, listed) if suffix in TABLE_SUFFIXES else (listed, tab))]
    yield max(grids, key=lambda grid: merit(grid.head))


def cell_at(cells: list[str], column: int) -> str:
    return cells[column].strip() if column < len(cells) else ""


def column_key(name: str) -> str:
    """A column's name without what people vary: case, spaces, punctuation and width."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def is_remark(cells: list[str]) -> bool:
    return cells[0].lstrip().startswith(("#", "```"))


def without_count(rows: list[Row]) -> list[Row]:
    """A lone number above the rows counts them, as in CelebA's lists. It would pass for the last image's id."""
    is_count = len(rows) > 1 and len(rows[0][1]) == 1 and rows[0][1][0].strip().isdecimal()
    return rows[1:] if is_count and all(len(cells) > 1 for _, cells in rows[1:]) else rows


def _lines(path: Path, text: str) -> Iterator[str]:
    """A block at a time, as all the lines at once would take several times the text's memory."""
    start = 0
    while start < len(text):
        is_last = len(text) - start <= LONGEST_LINE
        if not (end := len(text) if is_last else text.rfind("\n", start, start + LONGEST_LINE + 1) + 1):
            number = text.count("\n", 0, start) + 1
            raise BadInputError(f"{path}:{number}: the line is longer than {LONGEST_LINE:,} characters.")
        yield from io.StringIO(text[start:end])
        start = end


def _listed(path: Path, text: str, cut_line: Callable[[str], list[str]]) -> Iterator[Row]:
    for number, line in enumerate(_lines(path, text), start=1):
        if line := line.strip():
            yield number, cut_line(line)


def _delimited(path: Path, text: str, delimiter: str, merit: Callable[[list[Row]], Merit]) -> Iterator[Row]:
    reader, number = csv.reader(_lines(path, text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if reader.line_num > number:  # a cell may hold line breaks, but not what would be rows
                inside = (line.split(delimiter) for cell in cells for line in cell.split("\n")[1:])
                if merit([(number, row) for row in inside if len(row) > 1])[0]:
                    raise csv.Error("a quote opens here, and takes in the rows below")
            if "".join(cells).strip():
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise _BrokenRowError(f"{path}:{number}: {error}. Close or remove any stray quote.") from error


def _json_grid(path: Path, text: str) -> Grid:
    records: Callable[[], Iterable[tuple[int, Any]]] = partial(_json_lines, path, text)
    first, _, rest = text.lstrip().partition("\n")
    is_lines = re.fullmatch(r"\{.*\},?|\[[^\[{].*\],?|(#|//|```).*", first.strip()) and rest.strip()
    if text.strip() and not is_lines and (path.suffix.lower() == ".json" or first.startswith("[")):
        try:  # one document, whose records are counted as lines would be
            records = partial(enumerate, records_in(_json(path, text, 1)), 1)
        except (LookupError, TypeError) as error:
            raise BadInputError(f"{path} looks like COCO's format, but lacks {first_line(error)}.") from error
    return _record_grid(path, records)


def _record_grid(path: Path, records: Callable[[], Iterable[tuple[int, Any]]]) -> Grid:
    head = [flat(record) for _, record in islice(records(), _HEAD_ROWS) if isinstance(record, dict)]
    keys = list(dict.fromkeys(key for record in head for key in record))

    def rows() -> Iterator[Row]:
        for number, record in records():
            if not isinstance(record, dict if keys else list):
                raise BadInputError(
                    f'{path}:{number}: expected an object, such as {{"path": "a.jpg", "label": "cat"}}.'
                )
            if record:
                yield number, list(map(_text, map(flat(record).get, keys) if isinstance(record, dict) else record))

    return Grid(str(path), rows, keys or None)


def _json_lines(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_lines(path, text), start=1):
        if (line := line.strip()) and not line.startswith(("#", "//", "```")):
            yield number, _json(path, line.removesuffix(","), number)


def _json(path: Path, text: str, number: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line, problem = number + getattr(error, "lineno", 1) - 1, getattr(error, "msg", None) or first_line(error)
        raise BadInputError(f"{path}:{line}: not valid JSON: {problem}. Write one object on each line.") from error


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ITEM + ITEM.join("" if item is None else _scalar(item) for item in value)
    return "" if value is None else _scalar(value)


def _scalar(value: Any) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value)
    return value.replace(ITEM, "") if isinstance(value, str) else str(value)


def _workbook(path: Path) -> Any:
    import openpyxl

    with _as_damaged(path):
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > LARGEST_WORKBOOK:
                raise BadInputError(f"{path} unpacks to more than {LARGEST_WORKBOOK >> 30} GB. Save it as .csv.")
        return openpyxl.load_workbook(path, read_only=True, data_only=True)


def _best_sheet(path: Path, book: Any, merit: Callable[[list[Row]], Merit], asked: str | None) -> Grid:
    sheets = {sheet.title: sheet for sheet in book.worksheets if asked or sheet.sheet_state == "visible"}
    grids = {
        title: Grid(f"{path}[{title}]" if len(sheets) > 1 else str(path), partial(_sheet_rows, path, sheet))
        for title, sheet in sheets.items()
        if asked is None or title.strip().casefold() == asked.casefold()
    }
    if not grids:
        name = f" {asked!r}.{suggestion(asked, sheets)} Its sheets are {some_of(list(sheets))}" if asked else ""
        raise BadInputError(f"{path} has no sheet{name}.")
    if len(usable := [title for title, grid in grids.items() if merit(grid.head)[0]]) > 1:
        raise BadInputError(f"{path} lists images on several sheets: {some_of(usable)}. Name one in data.table.sheet.")
    return max(grids.values(), key=lambda grid: merit(grid.head))


def _sheet_rows(path: Path, sheet: Any) -> Iterator[Row]:
    with _as_damaged(path):
        sheet.reset_dimensions()  # some programs state too small a size, and the rows beyond it would be lost
        for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
            if "".join(cells := list(map(_text, values))).strip():
                yield number, cells


@contextmanager
def _as_damaged(path: Path) -> Iterator[None]:
    try:
        yield
    except (BadInputError, MemoryError):
        raise
    except Exception as error:  # from the archive, the XML or openpyxl, of many kinds
        raise BadInputError(
            f"{path} cannot be read as a workbook: {first_line(error)}. Save it again, without a password, or as .csv."
        ) from error

"""From what a table's cells say to the names of classes."""

import functools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from decimal import Decimal

from parfocal.core.errors import some_of
from parfocal.core.messages import log
from parfocal.data.class_names import class_name, is_number, spellings_alike
from parfocal.data.readers.tables.grids import ITEM, column_key
from parfocal.data.readers.tables.image_paths import unquoted
from parfocal.data.readers.tables.records import flattened

_SEPARATORS = {"semicolon": ";", "bar": "|", "comma": ",", "space": " "}
_DECIMAL = re.compile(r"-?[0-9]{1,18}(\.[0-9]{1,20}([eE][+-]?[0-9]{1,2})?|[eE][+-][0-9]{1,2}|,00?)")
_FLAGS = dict.fromkeys(["1", "true", "yes", "y", "x"], True) | dict.fromkeys(["0", "-1", "false", "no", "n", ""], False)
_GUARDED_FORMULA = re.compile(r"'(?=[=+\-@])")


SUBJECTS = "patient|subject|participant|person|individual|donor|lesion|specimen"
SUBJECT_COLUMN = re.compile(rf"({SUBJECTS})s?(id|uid|no|nr|num|number|name|code|key)?")
_MISSING = frozenset({"", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "null", "NULL", "\\N"})
"""As R, NumPy, pandas, spreadsheets and databases write it."""


def names_subject(title: str) -> bool:
    return SUBJECT_COLUMN.fullmatch(column_key(title)) is not None


def is_missing_word(cell: str) -> bool:
    return cell in _MISSING


def missing_words(names: Collection[str], asked: Sequence[str] | str) -> set[str]:
    """Those of these labels that stand for none. `None` is Python's, unless other classes have a capital too."""
    if asked != "auto":
        return set(asked)
    has_capitals = any(name[:1].isupper() for name in names if name != "None" and name not in _MISSING)
    return {*_MISSING, *["None"] * (not has_capitals)}


def are_label_sets(texts: Collection[str]) -> bool:
    """As `1`, `2` and `1,2` are, and decimals are not: rising numbers, which also turn up alone or in front."""
    parts = [text.strip().split(",") for text in texts]
    if not all(re.fullmatch(r"0|[1-9]\d{0,8}", number) for part in parts for number in part):
        return False
    later = {number for part in parts for number in part[1:]}
    is_rising = all(sorted(set(part), key=int) == part for part in parts)
    return is_rising and len(later) > 1 and 2 * len(later & {part[0] for part in parts}) >= len(later)


def unnested(cell: str) -> str | None:
    """The values in a cell that holds a JSON object, as a list. None if they are under several keys."""
    if not cell.lstrip(ITEM).startswith(("{", "[{")):
        return cell
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        return None if re.search(r"""\{\s*["']""", cell) else cell
    leaves = list(flattened({"": value}).values()) or [[]]
    items = leaves[0] if isinstance(leaves[0], list) else leaves
    return ITEM + ITEM.join(str(item) for item in items if item is not None) if len(leaves) == 1 else None


def label_name(written: str) -> str:
    """One spelling of spaces, accents and whole numbers."""
    name = _tidied(written)
    if name.isdecimal() and not name.isascii():  # full-width digits
        name = unicodedata.normalize("NFKC", name)
    if _DECIMAL.fullmatch(name) and (number := Decimal(name.replace(",", "."))) == int(number):
        return str(int(number))
    return name[1:] if _GUARDED_FORMULA.match(name) else name


@functools.lru_cache(256)
def flag_in(cell: str) -> bool | None:
    """None for a cell that says neither yes nor no. An empty one says no."""
    return _FLAGS.get(label_name(cell).lower())


def separator_of(origin: str, cells: Collection[str], asked: str, *, is_multi_label: bool | None) -> str | None:
    """What stands between the labels in a cell. `is_multi_label` is None where the cells are to tell."""
    if is_multi_label is False or asked != "auto":
        return None if is_multi_label is False else _SEPARATORS.get(asked)
    word = _likely_separator(cells)
    if word is None:
        return None
    parts = [labels_in(cell, _SEPARATORS[word]) for cell in cells if cell.strip()]
    if is_multi_label:
        is_plain = word != "space" or _recurring(parts) > 0.5 or all(is_number(name) for part in parts for name in part)
        return _SEPARATORS[word] if is_plain else None
    least = {"semicolon": 0.0, "bar": 0.0, "comma": 0.5, "space": 1.0}[word]
    if _recurring(parts) > least and len(set(map(len, parts))) > 1:
        log.info(f"{origin} has several labels per image, with a {word} between. If not, set data.multi_label=false.")
        return _SEPARATORS[word]
    warn_of_joined_labels(origin, cells)
    return None


def warn_of_joined_labels(origin: str, cells: Collection[str]) -> None:
    if (word := _likely_separator(cells)) is None:
        return
    parts = {cell: labels_in(cell, _SEPARATORS[word]) for cell in cells}
    if word in ("semicolon", "bar") or _recurring(list(parts.values())) > 0.5:
        joined = [repr(cell.strip()) for cell, part in parts.items() if len(part) > 1]
        if joined:
            log.warning(
                f"In {origin}, each of {some_of(joined, 3)} is taken for one class. If they are several labels, set "
                "data.multi_label=true; if not, false."
            )


def labels_in(cell: str, separator: str | None) -> list[str]:
    """As they are written."""
    if cell.startswith(ITEM):
        parts = cell.split(ITEM)
    elif separator is None:
        parts = [cell]
    else:
        cell = cell.strip()
        if re.fullmatch(r"\[([\s\d.,]*|\s*['\"].*['\"]\s*)\]", cell):  # a list, as pandas saves it
            cell = cell[1:-1]
        parts = [unquoted(part.strip()) for part in cell.split(separator.strip() or None)]
    return [part for part in parts if part.strip()]


def positions_of_ones(names: list[list[str]]) -> list[list[str]] | None:
    """Where each cell has a 0 or a 1 for every class, the classes that have a 1."""
    are_flags = len(set(map(len, names))) == 1 and all(name in ("0", "1") for part in names for name in part)
    if not are_flags or all(len(set(part)) == len(part) for part in names):
        return None
    return [[str(place) for place, name in enumerate(part) if name == "1"] for part in names]


def report_spellings(origin: str, written: Collection[str], classes: Sequence[str]) -> None:
    if groups := spellings_alike(written, _tidied):
        log.warning(
            f"These labels of {origin} differ only by spacing or Unicode form, and each group is taken for one class: "
            f"{some_of(groups)}."
        )
    words = [name for name in classes if not is_number(name)]
    if 0 < len(words) < len(classes) / 2:
        log.warning(f"Most labels in {origin} are whole numbers, but these are classes too: {some_of(words)}.")


def _tidied(written: str) -> str:
    if written.isascii():
        return " ".join(written.split())
    return class_name(" ".join(written.encode(errors="backslashreplace").decode().split()))


def _likely_separator(cells: Collection[str]) -> str | None:
    plain = [cell.strip() for cell in cells if not cell.startswith(ITEM)]
    return next((word for word, mark in _SEPARATORS.items() if any(mark in cell for cell in plain)), None)


def _recurring(parts: list[list[str]]) -> float:
    """The share of labels that turn up in different company, as the parts of `tench, Tinca tinca` never do."""
    counts = Counter(name for part in {frozenset(map(label_name, part)) for part in parts} for name in part)
    return sum(count > 1 for count in counts.values()) / max(1, len(counts))

"""Numbers as people write them: with a decimal point or comma, grouped digits, and a unit."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from parfocal.data.dataset import Floats

_MISSING = frozenset({"", "-", "--", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown"})
_CELL = re.compile(r"([+-]?)([^\d.,+-]*)([+-]?)([.,]?\d(?:[\d.,' ]*\d)?)[.,]?(e[+-]?\d+)?([^\d.,+-][^.,]*?)?\.?", re.I)
_NUMBER = {
    "point": re.compile(r"(\d*|[1-9]\d{0,2}((,\d\d)*,\d{3}|([,' ]\d{3})+))(\.\d+)?"),
    "comma": re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d+)?"),
}
_TYPOGRAPHY = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})


class NotNumberError(ValueError):
    def __init__(self, place: int, problem: str) -> None:
        super().__init__(problem)
        self.place = place


@dataclass(frozen=True)
class Cell:
    readings: dict[str, float]
    """By the decimal mark under which it is a number."""
    prefix: str
    suffix: str
    has_mark: bool

    @classmethod
    def of(cls, text: str) -> Self | None:
        """None if it is no number."""
        if (found := _CELL.fullmatch(unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY).strip())) is None:
            return None
        before, prefix, sign, digits, exponent, suffix = found.groups("")
        # As in `2 to 3` and `10:30`; but `m2` is a unit.
        if (before and sign) or (re.search(r"\d", suffix) and not re.fullmatch(r" ?[a-z][a-z/]*[23]", suffix, re.I)):
            return None
        if re.search(r"[<>≤≥~(#]", prefix + suffix):  # a bound is no value, and brackets may be a minus
            return None
        readings = {}
        for name, mark in (("point", "."), ("comma", ",")):
            if _NUMBER[name].fullmatch(digits):
                readings[name] = float(before + sign + re.sub(rf"[^\d{mark}]", "", digits).replace(",", ".") + exponent)
        is_number = bool(readings) and all(map(math.isfinite, readings.values()))
        return cls(readings, prefix.strip(), suffix.strip(), not digits.isdecimal()) if is_number else None

    @property
    def unit(self) -> str:
        return self.prefix + self.suffix

    @property
    def is_ambiguous(self) -> bool:
        return len(set(self.readings.values())) > 1


def is_missing(text: str) -> bool:
    return text.strip().casefold() in _MISSING


def read_numbers(texts: Sequence[str], decimal: str = "auto") -> tuple[Floats, str]:
    """One column, with NaN for what is missing; and its unit, if the cells write one."""
    cells = {}
    for place, text in enumerate(texts):
        if not is_missing(text):
            if (cell := Cell.of(text)) is None or decimal not in ("auto", *cell.readings):
                how = "" if cell is None else f" with a decimal {decimal}"
                raise NotNumberError(place, f"is no number{how}. Correct it, or leave the cell empty")
            cells[place] = cell
    unit = next((cell.unit for cell in cells.values() if cell.unit), "")
    for place, cell in cells.items():
        # A bare 0.5 beside 50% may be either.
        if cell.unit != unit and (cell.unit or (unit == "%" and any(cell.readings.values()))):
            raise NotNumberError(place, f"is not in {unit!r}, as other values are. Write all in one unit")
    mark = _decimal_mark(cells) if decimal == "auto" else decimal
    values = np.full(len(texts), np.nan)
    values[list(cells)] = [cell.readings.get(mark, next(iter(cell.readings.values()))) for cell in cells.values()]
    return values, unit


def _decimal_mark(cells: Mapping[int, Cell]) -> str:
    """For cells such as `1,250`, which the others must explain."""
    if not (doubtful := {place: cell for place, cell in cells.items() if cell.is_ambiguous}):
        return "point"
    if len(shown := {next(iter(cell.readings)) for cell in cells.values() if len(cell.readings) == 1}) == 1:
        return shown.pop()
    # Programs write three decimals. But beside `950`, `1.200` is more likely a thousand and more.
    has_hundreds = any(not cell.has_mark and abs(cell.readings["point"]) >= 100 for cell in cells.values())
    if not has_hundreds and all(abs(one.readings["point"]) < abs(one.readings["comma"]) for one in doubtful.values()):
        return "point"
    place, cell = next(iter(doubtful.items()))
    point, comma = cell.readings["point"], cell.readings["comma"]
    raise NotNumberError(place, f"may be {point:g} or {comma:g}. Set regress.decimal=point or regress.decimal=comma")

"""Reading images with their target values: from a table's columns, or from labels that are numbers."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset, Floats, Indices
from parfocal.data.readers import is_table
from parfocal.data.readers.archives import on_disk
from parfocal.data.readers.tables.grids import ITEM, column_key
from parfocal.data.readers.tables.label_columns import ambiguous, counts_rows, is_titled
from parfocal.data.readers.tables.reader import read_table
from parfocal.data.readers.tables.table import ImageTable, LabelError
from parfocal.data.splits.reader import Reader
from parfocal.tasks.regress.data.numbers import Cell, NotNumberError, is_missing, read_numbers

_HALVES = ("lower half", "upper half")
_IDENTIFIER = re.compile(r"(^|[\W_])(id|no|nr|index|fold)$|(?-i:[a-z](Id|ID))$|^unnamed", re.IGNORECASE)
_UNNAMED = "value"


@dataclass(frozen=True)
class ValuedImages(Dataset):
    """Its classes are only strata: ranges of the values, to split and sample by."""

    values: Floats
    """(images, targets), NaN where one is missing."""
    targets: tuple[str, ...]
    units: tuple[str, ...]

    def subset(self, indices: Indices) -> Self:
        return replace(super().subset(indices), values=self.values[indices])

    def label_text(self, index: int) -> str:
        return "; ".join("missing" if math.isnan(value) else f"{value:.12g}" for value in self.values[index].tolist())

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.store.identity() + self.rows.astype("<i8").tobytes())
        digest.update(np.nan_to_num(self.values, nan=np.inf).astype("<f8").tobytes())
        return digest.hexdigest()[:32]

    def in_order_of(self, targets: Sequence[str], owner: str) -> Self:
        """A single target needs no name. Of several, one that this set lacks is missing."""
        if len(targets) == len(self.targets) == 1:
            return replace(self, targets=tuple(targets))
        places = {column_key(name): place for place, name in enumerate(self.targets)}
        if unknown := [name for name in self.targets if column_key(name) not in map(column_key, targets)]:
            raise BadInputError(
                f"{self.origin} has the targets {some_of(unknown)}, and those of {owner} are {some_of(targets)}. "
                "Rename the columns, or name them in data.table.label_column."
            )
        order = [places.get(column_key(name), -1) for name in targets]
        values = np.column_stack([self.values, np.full(len(self), np.nan)])[:, order]
        return replace(self, values=values, targets=tuple(targets), units=tuple((*self.units, "")[at] for at in order))

    def ranks(self) -> Floats:
        """From 0 to 1: where each image's first value lies among those of its target. Equal values rank alike."""
        ranks = np.full(len(self), 0.5)
        for column in self.values.T[::-1]:
            known = np.sort(column[is_known := ~np.isnan(column)])
            ranks[is_known] = sum(known.searchsorted(column[is_known], side) for side in ("left", "right")) / 2
            ranks[is_known] /= max(1, len(known))
        return ranks


@dataclass
class ValueReader(Reader):
    decimal: str = "auto"
    expected: Sequence[str] = ()
    """The titles to look for, where the recipe names no columns."""

    def read(self, where: str, needs_labels: bool = True, **how: Any) -> Dataset:
        try:
            return self._from_table(on_disk(Path(where))) if is_table(where) else self._from_labels(where)
        except LabelError:
            if needs_labels:
                raise
            return super().read(where, needs_labels=False)

    def _from_labels(self, where: str) -> ValuedImages:
        images = super().read(where, needs_labels=False)
        try:
            values, unit = read_numbers(images.classes, self.decimal)
        except NotNumberError as error:
            raise LabelError(f"{images.origin}: the label {images.classes[error.place]!r} {error}.") from None
        return _labelled(images, values[images.labels, None], [_UNNAMED], [unit])

    def _from_table(self, path: Path) -> ValuedImages:
        (table := read_table(path, self.data)).refuse_surplus()
        chosen, values, units = self._target_columns(table), [], []
        for at in chosen:
            column = table.columns[at]
            try:
                own, unit = read_numbers([cell.strip(ITEM) for cell in column.values], self.decimal)
            except NotNumberError as error:
                place, cell = table.place(column, error.place), column.values[error.place].strip(ITEM)
                raise LabelError(f"{place}: {cell[:50]!r} in {table.title(at)} {error}.") from None
            values.append(own[column.codes])
            units.append(unit)
        names = [table.name(at) or (_UNNAMED if len(chosen) == 1 else table.title(at)) for at in chosen]
        images = _labelled(table.images(chosen), np.stack(values, 1), names, units)
        # Fine strata would pass for evidence of groups, as each would have only a few of any column's values.
        return replace(images, labels=(images.ranks() > 0.5).astype(np.int64), classes=_HALVES)

    def _target_columns(self, table: ImageTable) -> list[int]:
        titles = [column_key(title) for title in table.header]
        if named := self.data.table.label_column or tuple(one for one in self.expected if column_key(one) in titles):
            return list(dict.fromkeys(map(table.column_named, named)))
        found = [at for at in table.columns if len(table.columns) == 1 or _holds_quantities(table, at)]
        if len(found := [at for at in found if is_titled(table, at)] or found) > 1:
            raise ambiguous(table, [(at,) for at in found], "target")
        if not found:
            raise LabelError(
                f"{table.origin} has no column of numbers to predict. Add one, or name it in data.table.label_column."
            )
        return found


def _holds_quantities(table: ImageTable, column: int) -> bool:
    """Mostly numbers, and neither row numbers nor ids. A few other cells are faults, to be named."""
    texts = [text.strip(ITEM) for text in table.columns[column].values[:1000] if not is_missing(text)]
    numbers = sum((cell := Cell.of(text)) is not None and not cell.prefix[:1].isalpha() for text in texts)
    is_id = _IDENTIFIER.search(table.name(column)) is not None or counts_rows(table, column)
    return 2 * numbers > len(texts) > 1 and not is_id


def _labelled(images: Dataset, values: Floats, names: Sequence[str], units: Sequence[str]) -> ValuedImages:
    valued = ValuedImages(**vars(images), values=values, targets=tuple(names), units=tuple(units))
    if not len(kept := np.flatnonzero(~np.isnan(values).all(1))):
        raise LabelError(f"No image of {images.origin} has a value. Name a table with a number for each image.")
    if len(kept) < len(images):
        log.info(f"{len(images) - len(kept):,} images of {images.origin} have no value, and are left out.")
    return valued.subset(kept)


def valued(images: Dataset) -> ValuedImages:
    assert isinstance(images, ValuedImages)
    return images

"""What is known of the images in one shard or in several, in arrays."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from parfocal.config.sections.data import Data
from parfocal.core.errors import BadInputError
from parfocal.data.dataset import Indices
from parfocal.data.readers.tables.label_cells import label_name
from parfocal.data.texts import NamedArrays, Texts

LABEL_NAMES = ("label", "cls", "class", "labels", "fine_label", "identity", "category", "target")
"""Of a column, a JSON key or a file's extension, likeliest first."""

_TEXTS, _NUMBERS = ("names", "labels", "classes"), ("starts", "lengths", "label_places", "counts")
_QUANTITY = re.compile(r"-(?!1$)\d+|-?\d+(\.\d+|(\.\d+)?e[+-]\d+)")


class Fields(NamedTuple):
    """Those that the user names. In a tar, each is a file's extension, or for the label a JSON key."""

    image: str | None = None
    label: str | None = None

    @classmethod
    def of(cls, data: Data) -> "Fields":
        image, (label, *more) = data.table.image_column, data.table.label_column or (None,)
        if more or isinstance(image, int) or isinstance(label, int):
            raise BadInputError("For shards, data.table.image_column and label_column should each be one name.")
        return cls(image, label)


class Entry(NamedTuple):
    name: str
    start: int
    length: int
    label: str
    """Empty where there is none."""


@dataclass(frozen=True)
class Listing:
    names: Texts
    starts: Indices
    lengths: Indices
    labels: Texts
    """Each different label, once."""
    label_places: Indices
    """The place in `labels` of each image's own."""
    classes: Texts
    """The names that the shards give to numbered labels, if they do."""
    counts: Indices
    """The number of images in each shard."""

    @classmethod
    def of(cls, entries: Sequence[Entry], classes: Iterable[str] = ()) -> Self:
        places: dict[str, int] = {}
        numbers = [(entry.start, entry.length, places.setdefault(entry.label, len(places))) for entry in entries]
        starts, lengths, label_places = np.array(numbers, np.int64).reshape(-1, 3).T
        names, counts = Texts.of(entry.name for entry in entries), np.array([len(entries)])
        return cls(names, starts, lengths, Texts.of(places), label_places, Texts.of(classes), counts)

    @classmethod
    def joined(cls, parts: Sequence["Listing"]) -> Self:
        """The label -1 stands for none, except among other negative numbers or fractions."""
        are_values = any(_QUANTITY.fullmatch(label) for part in parts for label in part.labels)
        places, label_places = dict[str, int](), []
        for part in parts:
            labels = ("" if label == "-1" and not are_values else label for label in part.labels)
            own = np.array([places.setdefault(label, len(places)) for label in labels], np.int64)
            label_places.append(own[part.label_places])
        return cls(
            Texts.joined([part.names for part in parts]),
            np.concatenate([part.starts for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            Texts.of(places),
            np.concatenate(label_places),
            parts[0].classes,
            np.concatenate([part.counts for part in parts]),
        )

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        fields: dict[str, Any] = {name: Texts.from_arrays(arrays, name) for name in _TEXTS}
        fields |= {name: arrays[name] for name in _NUMBERS}
        return cls(**fields)

    def as_arrays(self) -> dict[str, Any]:
        arrays: dict[str, npt.NDArray[Any]] = {name: getattr(self, name) for name in _NUMBERS}
        for name in _TEXTS:
            arrays |= getattr(self, name).as_arrays(name)
        return arrays


def label_text(value: object) -> str:
    """One spelling for a label however it is stored; empty for none."""
    if isinstance(value, bytes):
        value = value.decode("utf-8-sig")
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):  # a name may start with a bracket
            value = json.loads(value.replace("'", '"') if '"' not in value else value)
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if not isinstance(value, str | int | float | Decimal | None):
        raise ValueError(f"the label {str(value)[:60]} is not one name or number")
    return "" if value is None else label_name(str(value))

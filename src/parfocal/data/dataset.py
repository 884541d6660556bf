"""A labelled set of images, held in arrays so that forked loader workers share it."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from PIL import Image

from parfocal.core.errors import BadInputError, some_of, suggestion
from parfocal.data.class_names import sorted_classes
from parfocal.data.label_sets import LabelSets
from parfocal.data.stores import Files, Packed, Store

Indices = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]
Floats = npt.NDArray[np.float64]
Values = npt.NDArray[np.float32]
"""What a network takes or gives, with a row for each image."""


@dataclass(frozen=True)
class Numbers(Sequence[str]):
    """The classes `0`, `1`, …, which as so many texts would take gigabytes."""

    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, place: Any) -> Any:
        found = range(self.size)[place]
        return tuple(map(str, found)) if isinstance(found, range) else str(found)


@dataclass(frozen=True)
class Column:
    """A text for each row. Each distinct one is kept once."""

    values: Sequence[str]
    codes: Indices

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        numbers: dict[str, int] = {}
        codes = np.fromiter((numbers.setdefault(text, len(numbers)) for text in texts), np.int64)
        return cls(list(numbers), codes)

    def subset(self, rows: Indices) -> Self:
        return replace(self, codes=self.codes[rows])


@dataclass(frozen=True)
class Dataset:
    origin: str
    """What to call it in a message."""
    store: Store
    rows: Indices
    """The place in the store of each sample."""
    labels: Indices
    """With `label_sets`, each sample's rarest class, which serves to stratify by."""
    classes: Sequence[str]
    label_sets: LabelSets | None = field(default=None, kw_only=True)
    """Where a sample has any number of labels."""
    samples_per_image: int = field(default=1, kw_only=True)
    columns: Mapping[str, Column] = field(default_factory=dict, kw_only=True)
    """A table's other columns, by their titles, with a value for each place in the store."""
    groups: Indices | None = field(default=None, kw_only=True)
    """A number for each sample, shared by those that belong together. None if each stands alone."""
    reading: str = field(default="", kw_only=True)
    """How it was read, for people."""

    @classmethod
    def from_names(cls, origin: str, store: Store, names: Sequence[str]) -> Self:
        """From the class name of each image. Classes are sorted: as numbers if they all are, else as text."""
        classes = sorted_classes(names)
        number = {name: label for label, name in enumerate(classes)}
        labels = np.fromiter((number[name] for name in names), np.int64, len(names))
        return cls(origin, store, np.arange(len(names)), labels, classes)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def distinct_images(self) -> int:
        return len(self) // self.samples_per_image

    def name(self, index: int) -> str:
        return self.store.name(self.rows[index])

    def paths(self) -> Iterator[str] | None:
        """From the data's own root, with forward slashes. None for images that only have numbers."""
        store = self.store
        paths = store.paths if isinstance(store, Files) else store.names if isinstance(store, Packed) else None
        return None if paths is None else (paths[row].replace("\\", "/") for row in self.rows.tolist())

    def group_numbers(self) -> Indices:
        return np.arange(len(self)) if self.groups is None else self.groups

    def label(self, index: int) -> int:
        return int(self.labels[index])

    def label_text(self, index: int) -> str:
        """The name of its class, or of all its classes."""
        if (sets := self.label_sets) is None:
            return self.classes[self.label(index)]
        return "; ".join(self.classes[label] for label in sets.members[sets.offsets[index] : sets.offsets[index + 1]])

    def open(self, index: int) -> Image.Image:
        return self.store.open(self.rows[index])

    def class_counts(self) -> Indices:
        return np.bincount(self.all_labels().members, minlength=len(self.classes))

    def all_labels(self) -> LabelSets:
        return LabelSets(np.arange(len(self) + 1), self.labels) if self.label_sets is None else self.label_sets

    def subset(self, indices: Indices) -> Self:
        sets = None if self.label_sets is None else self.label_sets.subset(indices)
        groups = None if self.groups is None else self.groups[indices]
        return replace(self, rows=self.rows[indices], labels=self.labels[indices], label_sets=sets, groups=groups)

    def relabelled(self, classes: Sequence[str], owner: str) -> Self:
        """The same samples, numbered as in `classes`. Labels are matched by name, so a missing class shifts none."""
        number = {name: label for label, name in enumerate(classes)}
        present = [self.classes[label] for label in np.union1d(self.labels, self.all_labels().members)]
        if unknown := [name for name in present if name not in number]:
            raise BadInputError(
                f"{self.origin} has classes that {owner} lacks: {some_of([repr(name) for name in unknown])}."
                f"{suggestion(unknown[0], classes)} Rename or remove them; the classes are {some_of(classes)}."
            )
        renumbering = np.array([number.get(name, -1) for name in self.classes], np.int64)
        sets = None if self.label_sets is None else self.label_sets.renumbered(renumbering)
        return replace(self, labels=renumbering[self.labels], classes=tuple(classes), label_sets=sets)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.store.identity())
        sets = () if self.label_sets is None else (self.label_sets.offsets, self.label_sets.members)
        for part in (self.rows, self.labels, *sets):
            digest.update(part.astype("<i8").tobytes())
        return digest.hexdigest()[:32]

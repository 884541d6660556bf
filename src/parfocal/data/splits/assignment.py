"""`splits.npz`: which images a run gave to which set. It is kept, so that no later search can redraw it."""

import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Self

import numpy as np

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.files import read_versioned_json, replacing
from parfocal.data.audit.duplicates import Digests
from parfocal.data.dataset import Dataset, Indices, Mask

ASSIGNMENT_VERSION = 1
TRAIN, VAL, TEST = "data.train", "data.val.", "data.test"
HELD_OUT = f"{VAL}val"


def as_typed(part: str) -> str:
    """The key that users know it by."""
    return "data.val" if part == HELD_OUT else part


@dataclass(frozen=True)
class Part:
    source: str
    """The fingerprint of the set that it is taken from."""
    kept: Mask
    groups: Indices | None = None
    """Of the kept images."""

    def of(self, images: Dataset) -> Dataset:
        return replace(images if self.kept.all() else images.subset(np.flatnonzero(self.kept)), groups=self.groups)


@dataclass(frozen=True)
class Assignment:
    parts: Mapping[str, Part]
    """By the recipe's key: `data.train`, `data.val.NAME` and `data.test`."""
    request: str
    """The settings and the sets that it was made from."""
    leaks: Mapping[str, str] = field(default_factory=dict)
    """For each part whose scores say nothing of new images, why not."""
    trained_on: Digests = field(default_factory=lambda: np.empty(0, np.uint64))
    """What the run's model has seen, in this run or in those that it started from."""
    is_fresh: bool = True
    """Whether the starting weights have seen none of the training images."""

    def write(self, path: Path) -> None:
        sources = {name: [part.source, len(part.kept)] for name, part in self.parts.items()}
        about = {"version": ASSIGNMENT_VERSION, "request": self.request, "parts": sources}
        about |= {"leaks": dict(self.leaks), "is_fresh": self.is_fresh}
        arrays = {"about": np.array(json.dumps(about)), "trained_on": self.trained_on}
        for number, part in enumerate(self.parts.values()):
            arrays[f"kept.{number}"] = np.packbits(part.kept)
            arrays |= {} if part.groups is None else {f"groups.{number}": part.groups}
        with replacing(path) as temporary, temporary.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                about = read_versioned_json(str(arrays["about"]), path, ASSIGNMENT_VERSION)
                parts = {
                    name: Part(source, np.unpackbits(arrays[f"kept.{at}"], count=size) > 0, arrays.get(f"groups.{at}"))
                    for at, (name, (source, size)) in enumerate(about["parts"].items())
                }
                return cls(parts, about["request"], about["leaks"], arrays["trained_on"], about["is_fresh"])
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise BadInputError(
                f"{path} is damaged: {first_line(error)}. Delete it, and the images are divided anew."
            ) from error


@dataclass(frozen=True)
class Seen:
    """The images that some model has trained on."""

    origin: str
    digests: Digests
    names: Mapping[str, str]
    """Their labels, by their names."""

    def among(self, images: Dataset, digests: Digests) -> Mask:
        names = [images.name(index) for index in range(len(images))] if self.names else []
        seen: Mask = np.isin(digests, self.digests) | np.array([name in self.names for name in names] or False)
        if names and not seen.any() and not (len(self.digests) and digests.any()):
            # The data may have moved, and there are no pixels to tell by.
            ends = {(Path(name).parts[-2:], label) for name, label in self.names.items()}
            return np.array([(Path(name).parts[-2:], images.label_text(at)) in ends for at, name in enumerate(names)])
        return seen


@dataclass(frozen=True)
class Lineage:
    """What earlier runs have settled about the images."""

    assignment: Assignment | None = None
    """That of the run that is resumed or scored. It holds for as long as the data is the same."""
    is_of_first_release: bool = False
    """That run is of version 1: its seed drew the hold-out, image by image, and it took every row of a table."""
    seen: tuple[Seen, ...] = ()
    """By the starting weights and the teacher."""
    classes: Sequence[str] = ()
    """Those that the run or the model has. They tell how a table was read, whatever would be taken unasked today."""

    def barred(self, images: Dataset, digests: Digests) -> Mask:
        return reduce(np.logical_or, (seen.among(images, digests) for seen in self.seen), np.zeros(len(images), bool))

    def kept(self, images: Dataset) -> Dataset:
        """What the run scored of a set that it was given. Any other set is whole."""
        parts, source = self.assignment.parts if self.assignment else {}, images.fingerprint()
        own = (part for name, part in parts.items() if part.source == source != parts[TRAIN].source)
        return next((part.of(images) for part in own), images)

    @property
    def origins(self) -> str:
        return " or ".join(seen.origin for seen in self.seen)

"""Decoding every image of some sets, and finding the faults among them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import numpy.typing as npt

from parfocal.core.errors import first_line
from parfocal.core.progress import Progress
from parfocal.core.system.parallel import on_all_cores
from parfocal.data.audit.components import components, links_of_equals
from parfocal.data.dataset import Dataset, Indices
from parfocal.data.decode.decoder import decode

Place = tuple[int, int]
"""The number of a set, and that of an image in it."""

_FACTS = np.dtype([("width", np.int32), ("height", np.int32), ("digest", "S16")])
_IMAGES_AT_ONCE = 64


@dataclass(frozen=True)
class Audit:
    facts: npt.NDArray[np.void]
    """Of the images of all sets, one after another. An unreadable one has no width."""
    starts: Indices
    unreadable: dict[Place, str]
    """Each with its cause."""

    def sizes(self, number: int) -> tuple[npt.NDArray[np.int32], npt.NDArray[np.int32]]:
        """The widths and heights of one set's readable images, upright."""
        facts = self.facts[self.starts[number] : self.starts[number + 1]]
        return facts["width"][facts["width"] > 0], facts["height"][facts["width"] > 0]

    def copies(self) -> Iterator[list[Place]]:
        """Groups of images with the same pixels, in the order of their first."""
        same = links_of_equals(self.facts["digest"], np.flatnonzero(self.facts["width"]))
        return map(self._places, _members(components(len(self.facts), same)))

    def near_copies(self, links: Indices) -> Iterator[list[Place]]:
        """The groups that these links make, unless all of one have the same pixels."""
        groups = _members(components(len(self.facts), links))
        return (self._places(group) for group in groups if len(set(self.facts["digest"][group])) > 1)

    def _places(self, positions: list[int]) -> list[Place]:
        sets = self.starts.searchsorted(positions, "right") - 1
        return list(zip(sets.tolist(), (positions - self.starts[sets]).tolist(), strict=True))


def _members(groups: Indices) -> list[list[int]]:
    """Of each group with several."""
    members: dict[int, list[int]] = {}
    for position in np.flatnonzero(np.bincount(groups)[groups] > 1).tolist():
        members.setdefault(int(groups[position]), []).append(position)
    return list(members.values())


def audit(sets: Sequence[Dataset]) -> Audit:
    parts = [(number, start) for number, images in enumerate(sets) for start in range(0, len(images), _IMAGES_AT_ONCE)]
    facts, unreadable = [], dict[Place, str]()
    with (
        on_all_cores(partial(_examine, sets), parts) as results,
        Progress("checking", sum(map(len, sets))) as progress,
    ):
        for own_facts, causes in results:
            facts.append(own_facts)
            unreadable |= causes
            progress.advance(len(own_facts), f"{len(unreadable):,} unreadable" if unreadable else "")
    return Audit(np.concatenate(facts), np.cumsum([0, *map(len, sets)]), unreadable)


def _examine(sets: Sequence[Dataset], first: Place) -> tuple[npt.NDArray[np.void], dict[Place, str]]:
    number, start = first
    indices = range(len(sets[number]))[start : start + _IMAGES_AT_ONCE]
    facts, causes = np.zeros(len(indices), _FACTS), {}
    for index in indices:
        try:
            with sets[number].open(index) as image:
                picture = decode(image, channels=3)
                digest = hashlib.sha256(str(picture.size).encode())
                digest.update(picture.tobytes())
        except Exception as error:  # Pillow's decoders raise many kinds
            causes[number, index] = getattr(error, "strerror", None) or first_line(error)
        else:
            facts[index - start] = (*picture.size, digest.digest()[:16])
    return facts, causes

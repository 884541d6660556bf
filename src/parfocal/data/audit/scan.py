"""Decoding every image of some sets, and finding the faults among them."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from parfocal.core.errors import first_line
from parfocal.core.progress import Progress
from parfocal.core.system.parallel import on_all_cores
from parfocal.data.audit.components import components, links_of_equals
from parfocal.data.audit.near_duplicates import thumbnail
from parfocal.data.audit.registration import SIDE
from parfocal.data.dataset import Dataset, Indices
from parfocal.data.decode.decoder import USUAL_TONES, Tones, decode, depends_on_tones, detached
from parfocal.data.decode.depth import is_deep, values_of
from parfocal.data.decode.tones import Look, tones_for

Place = tuple[int, int]
"""The number of a set, and that of an image in it."""
Facts = npt.NDArray[np.void]
"""A row for each image of some sets, one set after another. An unreadable image has zeros."""

DIGEST = np.dtype([("digest", np.uint64)])
"""Of a large JPEG's pixels at a reduced size, which is quicker. Runs store these, so they must never change."""
THUMBNAIL = np.dtype([*DIGEST.descr, ("thumbnail", np.uint8, (SIDE, SIDE))])
_FULL = np.dtype([*THUMBNAIL.descr, ("width", np.int32), ("height", np.int32), ("full_digest", "S16")])
WORTH_WORKERS = 256
_LEAST_DECODED_SIDE = 4 * SIDE
_IMAGES_AT_ONCE = 64


@dataclass(frozen=True)
class Audit:
    """The images are decoded on first use, so that a cache can note the state of their files before."""

    sets: Sequence[Dataset]

    @cached_property
    def _scanned(self) -> tuple[Facts, dict[Place, str]]:
        return scan(self.sets, _FULL, "checking")

    @property
    def facts(self) -> Facts:
        return self._scanned[0]

    @property
    def unreadable(self) -> dict[Place, str]:
        """Each with its cause."""
        return self._scanned[1]

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum([0, *map(len, self.sets)])

    def sizes(self, number: int) -> tuple[npt.NDArray[np.int32], npt.NDArray[np.int32]]:
        """The widths and heights of one set's readable images, upright."""
        facts = self.facts[self.starts[number] : self.starts[number + 1]]
        return facts["width"][facts["width"] > 0], facts["height"][facts["width"] > 0]

    def copies(self) -> Iterator[list[Place]]:
        """Groups of images with the same pixels, in the order of their first."""
        same = links_of_equals(self.facts["full_digest"], np.flatnonzero(self.facts["width"]))
        return map(self._places, _members(components(len(self.facts), same)))

    def near_copies(self, links: Indices) -> Iterator[list[Place]]:
        """The groups that these links make, unless all of one have the same pixels."""
        groups = _members(components(len(self.facts), links))
        return (self._places(group) for group in groups if len(set(self.facts["full_digest"][group])) > 1)

    def _places(self, positions: list[int]) -> list[Place]:
        sets = self.starts.searchsorted(positions, "right") - 1
        return list(zip(sets.tolist(), (positions - self.starts[sets]).tolist(), strict=True))


def _members(groups: Indices) -> list[list[int]]:
    """Of each group with several."""
    members: dict[int, list[int]] = {}
    for position in np.flatnonzero(np.bincount(groups)[groups] > 1).tolist():
        members.setdefault(int(groups[position]), []).append(position)
    return list(members.values())


def scan(sets: Sequence[Dataset], wanted: np.dtype[np.void], title: str) -> tuple[Facts, dict[Place, str]]:
    """The facts that are `wanted`, and why each unreadable image is so."""
    jobs = [(number, start) for number, images in enumerate(sets) for start in range(0, len(images), _IMAGES_AT_ONCE)]
    examine, total, parts, unreadable = partial(_examine, sets, wanted), sum(map(len, sets)), [], dict[Place, str]()
    # A check must outlive a decoder's crash, however few the images are.
    has_workers = total >= WORTH_WORKERS or wanted == _FULL
    with (
        on_all_cores(examine, jobs) if has_workers else nullcontext(map(examine, jobs)) as results,
        Progress(title, total) as progress,
    ):
        for facts, causes in results:
            parts.append(facts)
            unreadable |= causes
            progress.advance(len(facts), f"{len(unreadable):,} unreadable" if unreadable else "")
    return np.concatenate(parts), unreadable


def _examine(sets: Sequence[Dataset], wanted: np.dtype[np.void], first: Place) -> tuple[Facts, dict[Place, str]]:
    number, start = first
    indices = range(len(sets[number]))[start : start + _IMAGES_AT_ONCE]
    facts, causes = np.zeros(len(indices), wanted), {}
    for index in indices:
        try:
            facts[index - start] = _facts(sets[number], index, wanted)
        except Exception as error:  # Pillow's decoders raise many kinds
            if isinstance(error, MemoryError) and wanted != _FULL:  # a split must not depend on the free memory
                raise
            causes[number, index] = getattr(error, "strerror", None) or first_line(error)
    return facts, causes


def _facts(images: Dataset, index: int, wanted: np.dtype[np.void]) -> tuple[Any, ...]:
    with images.open(index) as image:
        pixels = image.width * image.height
        picture, digest = _seen(image, shrink=min(image.size) // _LEAST_DECODED_SIDE)
        short = int.from_bytes(digest[:8])
        facts = (short,) if wanted == DIGEST else (short, thumbnail(picture))
    if wanted != _FULL:
        return facts
    if picture.width * picture.height < pixels:  # only at full size does it equal a copy in another format
        with images.open(index) as image:
            picture, digest = _seen(image)
    return *facts, *picture.size, digest[:16]


def _seen(image: Image.Image, shrink: int = 1) -> tuple[Image.Image, bytes]:
    """The picture in the tones that suit it alone, and a digest that no tones change, as it outlives the set."""
    if not depends_on_tones(image):
        return (picture := decode(image, 3, shrink)), _digest(picture)
    look = Look.at(image := detached(image, 3))
    lost = b""  # by the usual tones
    if is_deep(image) and ((values := values_of(image)) % 257).any():
        lost = values.astype("<u2").tobytes()
    elif look.hidden_by(USUAL_TONES.background):
        lost = decode(image, 3, tones=Tones(background=(0, 0, 0))).tobytes()
    usual, tones = decode(image, 3), tones_for([look])
    return usual if tones == USUAL_TONES else decode(image, 3, tones=tones), _digest(usual, lost)


def _digest(picture: Image.Image, more: bytes = b"") -> bytes:
    digest = hashlib.sha256(str(picture.size).encode())
    digest.update(picture.tobytes())
    digest.update(more)
    return digest.digest()

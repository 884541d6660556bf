"""Which images are copies of each other, or shots of one scene, within and between sets."""

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import numpy.typing as npt

from parfocal.core.progress import Progress
from parfocal.core.system.parallel import on_all_cores
from parfocal.data.audit.components import links_of_equals
from parfocal.data.audit.near_duplicates import Thumbnails, near_duplicates, thumbnail
from parfocal.data.audit.registration import SIDE
from parfocal.data.dataset import Dataset, Indices
from parfocal.data.decode.decoder import decode
from parfocal.data.readers.index_cache import Watch, cached_index
from parfocal.data.stores import Arrays, Files, OnDisk
from parfocal.data.texts import NamedArrays

MOST_DECODED = 200_000
"""Beyond it, decoding every image would hold up the start of a run for too long."""
_SEARCH_VERSION = 1
"""Raise it whenever the same images would give other links."""
_LEAST_DECODED_SIDE = 4 * SIDE
_IMAGES_PER_JOB = 64
_WORTH_WORKERS = 256
"""A smaller set is also quicker to search than to cache."""

Digests = npt.NDArray[np.uint64]
"""Of the pixels. 0 for an image that was not decoded."""


@dataclass(frozen=True)
class Duplicates:
    """Of the images of some sets, numbered one set after another."""

    digests: Digests
    links: Indices
    """(pairs, 2)."""


def find_duplicates(sets: Sequence[Dataset], *, decoding: bool = True) -> Duplicates:
    """Without `decoding`, only an image that is listed twice is found."""
    listed = links_of_equals(np.concatenate([_places(images) for images in sets]))
    if not decoding:
        return Duplicates(np.zeros(sum(map(len, sets)), np.uint64), listed)
    found = _remembered(sets, with_scenes=True)
    return Duplicates(found["digests"], np.concatenate([listed, found["links"]]))


def digests_of(images: Dataset) -> Digests:
    if len(images) > MOST_DECODED:
        return np.zeros(len(images), np.uint64)
    return _remembered([images], with_scenes=False)["digests"]


def covers_all(repeats: npt.NDArray[np.bool_], digests: Digests) -> bool:
    """Whether nothing would be left to score. Unreadable images are never found to be repeats."""
    return bool(repeats.any() and repeats[digests > 0 if digests.any() else slice(None)].all())


def _places(images: Dataset) -> Indices:
    """A number for where each image is kept, which holds within this process."""
    if not isinstance(store := images.store, Files):
        return images.rows ^ hash(images.origin)
    root = f"{store.root.absolute()}/"
    return np.fromiter((hash(root + path) for path in store.paths), np.int64, len(store.paths))[images.rows]


def _remembered(sets: Sequence[Dataset], *, with_scenes: bool) -> NamedArrays:
    def search(watch: Watch) -> tuple[int, NamedArrays]:
        for images in sets:
            for file in images.store.files() if isinstance(images.store, OnDisk) else ():
                watch(file)
        digests, thumbnails = _decoded(sets)
        return len(digests), {"digests": digests} | (
            {"links": _links(sets, digests, thumbnails)} if with_scenes else {}
        )

    # A user's object may give other pixels under the same name.
    if sum(map(len, sets)) < _WORTH_WORKERS or not all(isinstance(one.store, OnDisk | Arrays) for one in sets):
        return search(lambda _: None)[1]
    key = [(images.origin, images.name(0), images.fingerprint()) for images in sets]
    return cached_index(("copies", _SEARCH_VERSION, with_scenes, key), search, fewest=_WORTH_WORKERS)


def _links(sets: Sequence[Dataset], digests: Digests, thumbnails: Thumbnails) -> Indices:
    same = links_of_equals(digests, np.flatnonzero(digests))
    distinct = np.setdiff1d(np.flatnonzero(digests), same[:, 0])
    numbers: dict[str, int] = {}
    labels = [np.array([numbers.setdefault(name, len(numbers)) for name in one.classes])[one.labels] for one in sets]
    return np.concatenate([same, distinct[near_duplicates(thumbnails[distinct], np.concatenate(labels)[distinct])]])


def _decoded(sets: Sequence[Dataset]) -> tuple[Digests, Thumbnails]:
    jobs = [(number, start) for number, images in enumerate(sets) for start in range(0, len(images), _IMAGES_PER_JOB)]
    examine, total, parts = partial(_examine, sets), sum(map(len, sets)), []
    with (
        on_all_cores(examine, jobs) if total >= _WORTH_WORKERS else nullcontext(map(examine, jobs)) as results,
        Progress("looking for copies", total) as progress,
    ):
        for part in results:
            parts.append(part)
            progress.advance(len(part[0]))
    return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])


def _examine(sets: Sequence[Dataset], job: tuple[int, int]) -> tuple[Digests, Thumbnails]:
    images, indices = sets[job[0]], range(len(sets[job[0]]))[job[1] : job[1] + _IMAGES_PER_JOB]
    digests, thumbnails = np.zeros(len(indices), np.uint64), np.zeros((len(indices), SIDE, SIDE), np.uint8)
    for place, index in enumerate(indices):
        try:
            with images.open(index) as image:
                picture = decode(image, channels=3, shrink=min(image.size) // _LEAST_DECODED_SIDE)
                digest = hashlib.sha256(str(picture.size).encode() + picture.tobytes()).digest()
                digests[place], thumbnails[place] = int.from_bytes(digest[:8]), thumbnail(picture)
        except MemoryError:
            raise
        except Exception:  # training meets the same fault, and reports it
            continue
    return digests, thumbnails

"""Which images are copies of each other, or shots of one scene, within and between sets."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import numpy.typing as npt

from parfocal.data.audit.components import links_of_equals
from parfocal.data.audit.near_duplicates import near_duplicates
from parfocal.data.audit.scan import DIGEST, THUMBNAIL, WORTH_WORKERS, Audit, Facts, scan
from parfocal.data.dataset import Column, Dataset, Indices
from parfocal.data.readers.index_cache import Watch, cached_index
from parfocal.data.stores import Arrays, Files, OnDisk
from parfocal.data.texts import NamedArrays

MOST_DECODED = 200_000
"""Beyond it, decoding every image would hold up the start of a run for too long."""
_SEARCH_VERSION = 3
"""Raise it whenever the same images would give other links."""

Digests = npt.NDArray[np.uint64]
"""Of the pixels. 0 for an image that was not decoded."""


@dataclass(frozen=True)
class Duplicates:
    """Of the images of some sets, numbered one set after another."""

    digests: Digests
    links: Indices
    """(pairs, 2)."""


def find_duplicates(sets: Sequence[Dataset], *, decoding: bool = True, audit: Audit | None = None) -> Duplicates:
    """Without `decoding`, only an image that is listed twice is found. An `audit` of these sets lends its facts."""
    listed = links_of_equals(np.concatenate([_places(images) for images in sets]))
    if not decoding:
        return Duplicates(np.zeros(sum(map(len, sets)), np.uint64), listed)
    found = _cached_search(sets, THUMBNAIL, audit)
    return Duplicates(found["digests"], np.concatenate([listed, found["links"]]))


def digests_of(images: Dataset) -> Digests:
    if len(images) > MOST_DECODED:
        return np.zeros(len(images), np.uint64)
    return _cached_search([images], DIGEST)["digests"]


def covers_all(repeats: npt.NDArray[np.bool_], digests: Digests) -> bool:
    """Whether nothing would be left to score. Unreadable images are never found to be repeats."""
    return bool(repeats.any() and repeats[digests > 0 if digests.any() else slice(None)].all())


def _places(images: Dataset) -> Indices:
    """A number for where each image is kept, which holds within this process."""
    if not isinstance(store := images.store, Files):
        return images.rows ^ hash(images.origin)
    root = f"{store.root.absolute()}/"
    return np.fromiter((hash(root + path) for path in store.paths), np.int64, len(store.paths))[images.rows]


def _cached_search(sets: Sequence[Dataset], wanted: np.dtype[np.void], audit: Audit | None = None) -> NamedArrays:
    def search(watch: Watch) -> tuple[int, NamedArrays]:
        for images in sets:
            for file in images.store.files() if isinstance(images.store, OnDisk) else ():
                watch(file)
        facts = audit.facts if audit else scan(sets, wanted, "looking for copies")[0]
        return len(facts), {"digests": facts["digest"].copy()} if wanted == DIGEST else _found(sets, facts)

    # A small set is quicker to search than to cache, and a user's object may give other pixels under the same name.
    if sum(map(len, sets)) < WORTH_WORKERS or not all(isinstance(one.store, OnDisk | Arrays) for one in sets):
        return search(lambda _: None)[1]
    key = [(images.origin, images.name(0), images.fingerprint()) for images in sets]
    return cached_index(("copies", _SEARCH_VERSION, wanted != DIGEST, key), search, fewest=WORTH_WORKERS)


def _found(sets: Sequence[Dataset], facts: Facts) -> NamedArrays:
    digests = facts["digest"].copy()  # a view would keep the thumbnails alive
    same = links_of_equals(digests, np.flatnonzero(digests))
    distinct = np.setdiff1d(np.flatnonzero(digests), same[:, 0])
    classes = Column.of(chain([""], *(images.classes for images in sets))).codes[1:] - 1  # no name is no label
    starts = np.cumsum([0, *(len(images.classes) for images in sets)])
    labels = np.concatenate([classes[start:][images.labels] for start, images in zip(starts, sets, strict=False)])
    near = distinct[near_duplicates(facts["thumbnail"][distinct], labels[distinct])]
    return {"digests": digests, "links": np.concatenate([same, near])}

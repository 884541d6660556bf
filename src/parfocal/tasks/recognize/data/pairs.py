"""Pairs of images that are of one identity or of two, and drawing them from labelled images."""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import numpy.typing as npt

from parfocal.core.errors import BadInputError
from parfocal.core.seeding import numpy_random
from parfocal.data.dataset import Dataset, Indices

_DRAWS_PER_PAIR = 8


@dataclass(frozen=True)
class PairedImages(Dataset):
    """Where identities are not known, all images are of one nameless class."""

    pairs: Indices
    """(pairs, 2): places among these images."""
    same: npt.NDArray[np.bool_]

    @classmethod
    def of(cls, images: Dataset, pairs: npt.ArrayLike, same: npt.ArrayLike) -> Self:
        flags = np.asarray(same, bool)
        if flags.all() or not flags.any():
            kind = "two identities" if flags.any() else "one identity" if len(flags) else "images"
            raise BadInputError(f"{images.origin} has no pair of {kind}, and verification needs both kinds.")
        return cls(**vars(images), pairs=np.asarray(pairs, np.int64), same=flags)

    def subset(self, indices: Indices) -> Self:
        """With the pairs that lie within it."""
        places = np.full(len(self), -1)
        places[indices] = np.arange(len(indices))
        is_whole = (places[self.pairs] >= 0).all(1)
        return replace(super().subset(indices), pairs=places[self.pairs[is_whole]], same=self.same[is_whole])

    def fingerprint(self) -> str:
        pairs = self.pairs.astype("<i8").tobytes() + self.same.tobytes()
        return hashlib.sha256(super().fingerprint().encode() + pairs).hexdigest()[:32]


def draw_pairs(images: Dataset, count: int, seed: int) -> PairedImages:
    """Different pairs, the two kinds in turn. There are fewer than `count` where the images give no more."""
    random, order = numpy_random(seed, "pairs"), np.argsort(images.labels, kind="stable")
    labels = images.labels[order]
    first = random.randint(len(order), size=count * _DRAWS_PER_PAIR)
    start, end = (np.searchsorted(labels, labels[first], side) for side in ("left", "right"))
    partners = random.randint(start, end), random.randint(len(order), size=len(first))
    kinds = []
    for second, usable in zip(partners, (partners[0] != first, labels[partners[1]] != labels[first]), strict=True):
        drawn = np.sort(np.stack([first, second], 1)[usable], 1)
        kinds.append(drawn[np.sort(np.unique(drawn, axis=0, return_index=True)[1])])
    if not (each := min(count // 2, *map(len, kinds))):
        raise BadInputError(
            f"{images.origin} gives no pairs to verify: that takes two identities, one of them with two images. "
            "Name others in data.val, or set data.val=0."
        )
    pairs = np.stack([kind[:each] for kind in kinds], 1).reshape(-1, 2)
    return PairedImages.of(images, order[pairs], np.tile([True, False], each))

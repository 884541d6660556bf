"""Any number of labels for each image."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt

Indices = npt.NDArray[np.int64]


@dataclass(frozen=True)
class LabelSets:
    """Image `i` has the classes `members[offsets[i]:offsets[i + 1]]`."""

    offsets: Indices
    members: Indices

    @classmethod
    def of_sizes(cls, sizes: npt.ArrayLike, members: npt.ArrayLike) -> Self:
        return cls(np.concatenate([np.zeros(1, np.int64), np.cumsum(sizes)]), np.asarray(members, np.int64))

    @classmethod
    def of_pairs(cls, owners: Indices, members: Indices, images: int) -> Self:
        """From each label and the image that has it, in any order and with any repeats."""
        classes = int(members.max(initial=0)) + 1
        owners, members = np.divmod(np.unique(owners * classes + members), classes)
        return cls.of_sizes(np.bincount(owners, minlength=images), members)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Indices:
        return np.diff(self.offsets)

    @property
    def owners(self) -> Indices:
        """The image of each member."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def subset(self, indices: Indices) -> Self:
        starts, sizes = self.offsets[indices], self.offsets[indices + 1] - self.offsets[indices]
        places = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        return self.of_sizes(sizes, self.members[places])

    def renumbered(self, numbers: Indices) -> Self:
        return self.of_pairs(self.owners, numbers[self.members], len(self))

    def rarest(self) -> Indices:
        """Each image's rarest class. An image without any gets the commonest of all."""
        by_rarity = np.argsort(np.bincount(self.members), kind="stable")
        ranks = np.full(len(self), len(by_rarity) - 1)
        np.minimum.at(ranks, self.owners, np.argsort(by_rarity)[self.members])
        return by_rarity.take(ranks)

    def flags(self, classes: int) -> npt.NDArray[np.bool_]:
        """(images, classes)."""
        flags = np.zeros((len(self), classes), bool)
        flags[self.owners, self.members] = True
        return flags

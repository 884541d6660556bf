"""Several sets of images as one store."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from parfocal.data.dataset import Dataset
from parfocal.data.stores import Arrays, OnDisk, Store


def joined_store(sets: Sequence[Dataset]) -> Store:
    """Its rows are the samples of one set after another."""
    return (_JoinedFiles if all(isinstance(one.store, OnDisk | Arrays) for one in sets) else _Joined)(sets)


class _Joined:
    def __init__(self, sets: Sequence[Dataset]) -> None:
        self._sets, self._starts = sets, np.cumsum([0, *map(len, sets)])

    def name(self, index: int) -> str:
        images, place = self._find(index)
        return images.name(place)

    def open(self, index: int) -> Image.Image:
        images, place = self._find(index)
        return images.open(place)

    def identity(self) -> bytes:
        return b"".join(images.fingerprint().encode() for images in self._sets)

    def _find(self, index: int) -> tuple[Dataset, int]:
        number = int(self._starts.searchsorted(index, "right")) - 1
        return self._sets[number], int(index - self._starts[number])


class _JoinedFiles(_Joined):
    def files(self) -> Iterator[str | Path]:
        return (file for one in self._sets if isinstance(one.store, OnDisk) for file in one.store.files())

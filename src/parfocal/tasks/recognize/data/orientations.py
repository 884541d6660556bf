"""Turned and mirrored images as further identities."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from parfocal.data.dataset import Dataset, Numbers
from parfocal.data.decode.decoder import detached
from parfocal.data.stores import Store

_TURNS = ("ROTATE_90", "ROTATE_180", "ROTATE_270", "FLIP_LEFT_RIGHT", "FLIP_TOP_BOTTOM", "TRANSPOSE", "TRANSVERSE")


@dataclass(frozen=True)
class _Oriented:
    store: Store
    count: int
    channels: int

    def name(self, index: int) -> str:
        return self.store.name(index // self.count)

    def open(self, index: int) -> Image.Image:
        row, turn = divmod(index, self.count)
        if not turn:
            return self.store.open(row)
        with self.store.open(row) as image:
            return detached(image, self.channels).transpose(Image.Transpose[_TURNS[turn - 1]])

    def identity(self) -> bytes:
        return self.store.identity()


def in_orientations(images: Dataset, count: int, channels: int) -> Dataset:
    if count == 1:
        return images
    rows, labels = ((values[:, None] * count + np.arange(count)).ravel() for values in (images.rows, images.labels))
    return Dataset(
        images.origin,
        _Oriented(images.store, count, channels),
        rows,
        labels,
        Numbers(len(images.classes) * count),
        samples_per_image=count,
    )

"""Small images stay in memory once they are decoded, as opening a file takes longer than all else that is done to them.

Unlike `data.cache`, this changes no pixel and writes nothing.
"""

import mmap
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from parfocal.data.dataset import Dataset
from parfocal.data.decode.decoder import depends_on_tones, is_jpeg
from parfocal.data.decode.pixels import SMALL_PIXELS, Decoded, decode_pixels
from parfocal.data.stores import OnDisk, Store

T = TypeVar("T")

_MOST_BYTES = 512 << 20
_CHANNELS = {"L": 1, "RGB": 3}


def cached_in_memory(images: T, smallest_side: int) -> T:
    """If the first image is small. `smallest_side` is that of the network's inputs."""
    if isinstance(images, Dataset) and isinstance(images.store, OnDisk) and len(images):
        with suppress(Exception), images.open(0) as first:  # whoever asks for it meets the same fault, and reports it
            if (pixels := first.width * first.height) <= SMALL_PIXELS:
                rows, places = np.unique(images.rows, return_inverse=True)
                store = _MemoryCache(images.store, rows, pixels * _CHANNELS[first.mode], smallest_side)
                return replace(images, store=store, rows=places)
    return images


class _MemoryCache:
    """Each image has a slot in memory that forked workers share. Two that race write the same bytes, the shape last."""

    def __init__(self, store: Store, rows: Any, slot_bytes: int, smallest_side: int) -> None:
        self._store, self._rows, self._slot_bytes, self._smallest_side = store, rows, slot_bytes, smallest_side
        count = min(len(rows), _MOST_BYTES // slot_bytes)
        self._slots = np.frombuffer(mmap.mmap(-1, count * slot_bytes), np.uint8).reshape(count, slot_bytes)
        self._shapes = np.frombuffer(mmap.mmap(-1, count * 6), np.int16).reshape(count, 3)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self._rows, self._slot_bytes, self._smallest_side)

    def name(self, index: int) -> str:
        return self._store.name(self._rows[index])

    def identity(self) -> bytes:
        return self._store.identity()

    def open(self, index: int) -> Image.Image:
        if index >= len(self._slots):
            return self._store.open(self._rows[index])
        height, width, channels = self._shapes[index].tolist()
        if size := height * width * channels:
            pixels = self._slots[index, :size].reshape(height, width, channels)
            pixels.flags.writeable = False
            return Decoded(pixels)
        image = self._store.open(self._rows[index])
        if not self._is_kept(image):
            return image
        with image:
            pixels = decode_pixels(image, _CHANNELS[image.mode])
        self._slots[index, : pixels.size], self._shapes[index] = pixels.ravel(), pixels.shape
        return Decoded(pixels)

    def _is_kept(self, image: Image.Image) -> bool:
        """A JPEG of twice the side may be decoded smaller, to other pixels."""
        pixels = image.width * image.height
        if image.mode not in _CHANNELS or pixels > min(SMALL_PIXELS, self._slot_bytes // _CHANNELS[image.mode]):
            return False
        is_scaled = is_jpeg(image) and min(image.size) >= 2 * self._smallest_side
        return not (is_scaled or depends_on_tones(image))

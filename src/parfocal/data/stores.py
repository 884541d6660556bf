"""Where the images of a set are kept."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import numpy.typing as npt
from PIL import Image


class Store(Protocol):
    """Where images are kept."""

    def name(self, index: int) -> str: ...
    def open(self, index: int) -> Image.Image: ...
    def identity(self) -> bytes:
        """What tells these images from others, wherever they have been moved."""


class Files:
    """Image files, by their paths from one root."""

    def __init__(self, root: Path, paths: Iterable[str]) -> None:
        encoded = [os.fsencode(path) for path in paths]
        self._root, self._text = root, b"".join(encoded)
        self._offsets = np.cumsum([0, *map(len, encoded)])

    def name(self, index: int) -> str:
        return str(self._root / os.fsdecode(self._text[self._offsets[index] : self._offsets[index + 1]]))

    def open(self, index: int) -> Image.Image:
        return Image.open(self.name(index))

    def identity(self) -> bytes:
        return self._text


@dataclass(frozen=True)
class Arrays:
    """Decoded images: (count, height, width) for grey, (count, height, width, 3) for colour."""

    origin: Path
    pixels: npt.NDArray[np.uint8]

    def name(self, index: int) -> str:
        return f"{self.origin}#{index}"

    def open(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index])

    def identity(self) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(self.pixels).data).digest()

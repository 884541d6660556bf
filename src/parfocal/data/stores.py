"""Where the images of a set are kept."""

import hashlib
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import numpy.typing as npt
from PIL import Image

from parfocal.core.io.cache import state_of
from parfocal.data.decode.decoder import open_image
from parfocal.data.decode.pixels import Decoded
from parfocal.data.texts import Texts

LONGEST_RECORD = 256 << 20
"""Bytes of one image inside a shard or a RecordIO file. A damaged length could otherwise fill the memory."""


class Store(Protocol):
    """Where images are kept."""

    def name(self, index: int) -> str: ...
    def open(self, index: int) -> Image.Image: ...
    def identity(self) -> bytes:
        """What tells these images from others, wherever they have been moved."""


@runtime_checkable
class OnDisk(Protocol):
    """A store that reads its images when they are asked for, so that they can change while its identity does not."""

    def files(self) -> Iterable[str | Path]: ...


def contents_state(store: Store) -> str:
    """A short text that changes when any image does. It asks the file system about each file, and reads none."""
    files = state_of(store.files()) if isinstance(store, OnDisk) else ""
    return hashlib.sha256(store.identity() + files.encode()).hexdigest()[:24]


def check_record_length(length: int) -> None:
    if length > LONGEST_RECORD:
        raise OSError(f"a record of {length:,} bytes is above the limit of {LONGEST_RECORD >> 20} MB")


class Files:
    """Image files, by their paths from one root."""

    def __init__(self, root: Path, paths: Iterable[str]) -> None:
        self.root, self.paths = root, Texts.of(paths)

    def name(self, index: int) -> str:
        return str(self.root / self.paths[index])

    def open(self, index: int) -> Image.Image:
        return open_image(self.name(index))

    def identity(self) -> bytes:
        return self.paths.data

    def files(self) -> Iterable[Path]:
        return (self.root / path for path in self.paths)


@dataclass(frozen=True)
class Packed:
    """Encoded images that lie one after another in shards."""

    shards: Sequence[Path]
    readable: Sequence[Path]
    """For each shard the file that `starts` refers to: itself, or its repacked copy."""
    ends: npt.NDArray[np.int64]
    """The number of images up to the end of each shard."""
    names: Texts
    starts: npt.NDArray[np.int64]
    lengths: npt.NDArray[np.int64]

    def name(self, index: int) -> str:
        return f"{self.shards[self._shard(index)]}#{self.names[index]}"

    def open(self, index: int) -> Image.Image:
        check_record_length(length := int(self.lengths[index]))
        with self.readable[self._shard(index)].open("rb") as file:
            file.seek(int(self.starts[index]))
            return open_image(io.BytesIO(file.read(length)))

    def identity(self) -> bytes:
        return self.names.data + self.lengths.astype("<i8").tobytes()

    def files(self) -> Iterable[Path]:
        return self.shards

    def _shard(self, index: int) -> int:
        return int(self.ends.searchsorted(index, "right"))


@dataclass(frozen=True)
class Arrays:
    """Decoded images: (count, height, width) for grey, (count, height, width, 3) for colour."""

    origin: Path
    pixels: npt.NDArray[np.uint8]

    def name(self, index: int) -> str:
        return f"{self.origin}#{index}"

    def open(self, index: int) -> Image.Image:
        return Decoded(self.pixels[index])

    def identity(self) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(self.pixels).data).digest()

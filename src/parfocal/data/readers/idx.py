"""The IDX layout of MNIST and its relatives."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import numpy.typing as npt

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.files import read_text
from parfocal.data.dataset import Dataset
from parfocal.data.decode.pixel_limit import MOST_PIXELS
from parfocal.data.readers.folders import other_files
from parfocal.data.stores import Arrays

_IMAGES = re.compile(r"(?P<split>.*)images(?P<dash>[-.])idx3-ubyte(\.gz)?")
_UNSIGNED_BYTE = 8
_PIECE = 1 << 20


def holds_images(path: Path) -> bool:
    return _IMAGES.fullmatch(path.name) is not None


def find_splits(folder: Path) -> tuple[Path, Path | None] | None:
    for place in (folder, folder / "raw"):  # torchvision downloads into raw/
        files = [place / name for name in other_files(place) if _IMAGES.fullmatch(name)] if place.is_dir() else []
        if train := next((file for file in files if "train-" in file.name), None):
            prefix = train.name.partition("train-")[0]
            held_out = (f"{prefix}t10k-", f"{prefix}test-", f"{prefix}val-")
            return train, next((file for file in files if file.name.startswith(held_out)), None)
    return None


def read_split(path: Path, encoding: str) -> Dataset:
    """The images at `path` with the labels beside them. A `classes.txt` there names the labels, one per line."""
    stem = _IMAGES.sub(r"\g<split>labels\g<dash>idx1-ubyte", path.name)
    label_path = next((file for name in (stem, f"{stem}.gz") if (file := path.with_name(name)).is_file()), None)
    if label_path is None:
        raise BadInputError(f"{path} has no labels: {stem} should lie beside it.")
    pixels, labels = _read_array(path, 3), _read_array(label_path, 1)
    if len(pixels) != len(labels) or not pixels.size:
        raise BadInputError(f"{path} holds {len(pixels):,} images, and {label_path.name} {len(labels):,} labels.")
    return numbered_dataset(path, pixels, labels.astype(np.int64), read_names(path.with_name("classes.txt"), encoding))


def read_names(path: Path, encoding: str | None = None) -> list[str] | None:
    return [line.strip() for line in read_text(path, encoding).split("\n") if line.strip()] if path.is_file() else None


def numbered_dataset(
    path: Path, pixels: npt.NDArray[np.uint8], labels: npt.NDArray[np.int64], names: list[str] | None
) -> Dataset:
    if names is None:
        return Dataset.from_names(str(path), Arrays(path, pixels), [str(label) for label in labels])
    if labels.min() < 0 or labels.max() >= len(names) or len(set(names)) < len(names):
        raise BadInputError(
            f"{path} has labels from {labels.min()} to {labels.max()}, "
            f"but the list of classes beside it has {len(set(names))} different names."
        )
    return Dataset(str(path), Arrays(path, pixels), np.arange(len(labels)), labels, tuple(names))


def _read_array(path: Path, dimensions: int) -> npt.NDArray[np.uint8]:
    try:
        with path.open("rb") as file, gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file as content:
            shape = _read_shape(path, content.read(4 + 4 * dimensions), dimensions)
            # In pieces, so that memory goes neither to what is only promised nor to what only follows.
            data, promised = bytearray(), math.prod(shape)
            while len(data) <= promised and (piece := content.read(_PIECE)):
                data += piece
    except (OSError, EOFError, zlib.error) as error:
        raise BadInputError(f"Cannot read {path}: {first_line(error)}. Download it again.") from error
    if len(data) != promised:
        found = "more" if len(data) > promised else f"{len(data):,}"
        raise BadInputError(f"{path} is damaged: its header promises {promised:,} bytes, and {found} follow.")
    return np.frombuffer(data, np.uint8).reshape(shape)


def _read_shape(path: Path, header: bytes, dimensions: int) -> tuple[int, ...]:
    if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, _UNSIGNED_BYTE, dimensions]):
        raise BadInputError(f"{path} is not an IDX file of bytes with {dimensions} dimensions.")
    shape = struct.unpack(f">{dimensions}I", header[4:])
    if math.prod(shape[1:]) > MOST_PIXELS:
        raise BadInputError(
            f"{path} states images of {shape[2]}×{shape[1]}, above the limit of {MOST_PIXELS:,} pixels."
        )
    return shape

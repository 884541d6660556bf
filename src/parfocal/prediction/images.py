"""Whatever a user hands over as images, as one indexed set."""

import io
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from parfocal.config.sections.data import Data
from parfocal.core.errors import BadInputError, similar_path
from parfocal.core.io.files import user_path
from parfocal.data.dataset import Dataset
from parfocal.data.decode.decoder import has_image_suffix, open_image
from parfocal.data.decode.in_memory import image_and_label, picture_of
from parfocal.data.stores import Files, Packed
from parfocal.prediction.arrays import as_batch, is_pixels

Pictures = Any
"""Paths of images or folders, encoded bytes, Pillow images, arrays or tensors: one, or many. Or a torch `Dataset`."""


class Images(Protocol):
    def __len__(self) -> int: ...
    def name(self, index: int) -> str: ...
    def open(self, index: int) -> Image.Image: ...


@dataclass(frozen=True)
class InMemory:
    items: Any

    def __len__(self) -> int:
        return len(self.items)

    def name(self, index: int) -> str:
        is_path = isinstance(self.items, list | tuple | np.ndarray) and _is_path(self.items[index])
        return os.fspath(self.items[index]) if is_path else f"{type(self.items).__name__}[{index}]"

    def open(self, index: int) -> Image.Image:
        image = image_and_label(self.items[index])[0]
        if isinstance(image, bytes | bytearray):
            return open_image(io.BytesIO(image))
        return open_image(str(user_path(image))) if _is_path(image) else picture_of(image)


def bears_threads(images: Images) -> bool:
    """Not so a user's own `Dataset`, or a Pillow image that may still be reading its file."""
    if isinstance(images, Dataset):
        return isinstance(images.store, Files | Packed)
    items = images.items if isinstance(images, InMemory) else None
    return is_pixels(items) or (isinstance(items, list) and not any(isinstance(one, Image.Image) for one in items))


def items_of(images: Pictures, channels: int) -> Any:
    """As something with a length and an index."""
    if is_pixels(images):
        return as_batch(images, channels)
    images = images.read() if isinstance(images, io.IOBase) else images
    items = [images] if isinstance(images, str | os.PathLike | bytes | bytearray | Image.Image) else images
    if hasattr(items, "__getitem__") and hasattr(items, "__len__"):
        return items
    if not isinstance(items, Iterable):
        raise BadInputError(f"A {type(items).__name__} is no image. Give a path, bytes, a Pillow image or an array.")
    return list(items)


def places_in(items: Any) -> list[Path]:
    """Empty unless all are paths."""
    return list(map(user_path, items)) if all(map(_is_path, items)) else []


def images_of(items: Any, data: Data) -> Images:
    if not len(items):
        raise BadInputError("Name at least one image, or a folder of them.")
    return unlabelled_images(places, data) if (places := places_in(items)) else InMemory(items)


def unlabelled_images(places: list[Path], data: Data) -> Dataset:
    """The files named, and every image in the folders named, under the paths that the user gave; or one set."""
    if all(has_image_suffix(path.name) and path.is_file() for path in places):  # importing the readers takes time
        return _files(list(map(str, places)))
    from parfocal.data.readers import open_dataset
    from parfocal.data.readers.archives import on_disk
    from parfocal.data.readers.folders import image_files
    from parfocal.data.readers.shards import shards_at
    from parfocal.data.readers.tables.grids import GRID_SUFFIXES

    paths = list[str]()
    for path in map(on_disk, places):
        if (path.suffix.lower() in (*GRID_SUFFIXES, ".rec") and path.is_file()) or shards_at(path):
            if len(places) > 1:
                raise BadInputError(f"{path} is a table or holds shards. Name it alone, without other images.")
            return open_dataset(path, data, needs_labels=False)
        if path.is_dir():
            if not (found := [str(path / name) for name in image_files(path)]):
                raise BadInputError(f"{path} holds no images.")
            paths += found
        elif path.exists():
            paths.append(str(path))
        else:
            raise BadInputError(f"{path} does not exist.{similar_path(path)}")
    return _files(paths)


def _files(paths: list[str]) -> Dataset:
    return Dataset("the images", Files(Path(), paths), np.arange(len(paths)), np.zeros(len(paths), np.int64), ("",))


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)

"""The layouts in which people keep images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from parfocal.config.sections.data import Data
from parfocal.core.errors import BadInputError, similar_path
from parfocal.core.in_memory import is_in_memory
from parfocal.data.dataset import Dataset
from parfocal.data.decode.decoder import IMAGE_SUFFIXES
from parfocal.data.readers import cifar, folders, idx, recordio, shards
from parfocal.data.readers.archives import on_disk
from parfocal.data.readers.discovery import find_splits
from parfocal.data.readers.tables.grids import GRID_SUFFIXES
from parfocal.data.readers.tables.labels import classified
from parfocal.data.readers.tables.reader import read_table
from parfocal.data.readers.wanted import Wanted

__all__ = ["find_splits", "has_labels", "is_table", "open_dataset"]


def is_table(where: str) -> bool:
    """Or a list."""
    path = on_disk(Path(where))
    is_packed = path.is_file() and (idx.holds_images(path) or cifar.holds_split(path))
    return path.is_file() and path.suffix.lower() in GRID_SUFFIXES and not is_packed


def has_labels(path: Path, data: Data | None = None) -> bool:
    """Whether a split that `find_splits` found has labels. Only folders, shards and objects may lack them."""
    if is_in_memory(path) or shards.shards_at(path := on_disk(path)):
        return any(open_dataset(path, data, needs_labels=False).classes)
    return not path.is_dir() or "/" in next(folders.image_files(path), "")


def open_dataset(path: Path, data: Data | None = None, **how: Any) -> Dataset:
    """One split, in whichever layout it has. `how` has the fields of `Wanted`."""
    data, wanted = data or Data(), Wanted(**how)
    if is_in_memory(path):
        from parfocal.data.readers.objects import open_kept  # the other layouts need no PyTorch

        return open_kept(str(path), needs_labels=wanted.needs_labels)
    named, path = path, on_disk(path)
    if not path.exists() and not shards.is_shard_pattern(path):
        raise BadInputError(f"{named} does not exist.{similar_path(path)}")
    if cifar.holds_split(path):
        return cifar.read_split(path)
    if found := shards.shards_at(path):
        return shards.read_shards(path, found, data, wanted)
    if path.is_dir():
        images = folders.read_class_folders(path, wanted.class_depth, needs_labels=wanted.needs_labels)
        return replace(images, reading="its folders are the classes" if any(images.classes) else "")
    if path.suffix.lower() == ".rec":
        return recordio.read_records(path, wanted.class_count)
    if idx.holds_images(path):
        return idx.read_split(path, data.encoding)
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise BadInputError(f"{path} is a single image. Name a folder that holds one folder of images per class.")
    if path.suffix.lower() == ".gz":
        raise BadInputError(f"{path} is compressed. Unpack it, and name what comes out.")
    return classified(read_table(path, data, wanted.known), data, wanted)

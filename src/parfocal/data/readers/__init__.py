"""The layouts in which people keep images."""

from pathlib import Path

from parfocal.config.sections.data import Data
from parfocal.core.errors import BadInputError, similar_path
from parfocal.core.in_memory import is_in_memory
from parfocal.data.dataset import Dataset
from parfocal.data.decode.decoder import IMAGE_SUFFIXES
from parfocal.data.readers import cifar, folders, idx, objects, recordio, shards
from parfocal.data.readers.shards import is_shard_pattern
from parfocal.data.readers.tables import lists
from parfocal.data.readers.tables.grids import GRID_SUFFIXES

__all__ = ["find_splits", "find_test", "has_labels", "is_shard_pattern", "is_table", "open_dataset"]


def find_splits(path: Path) -> tuple[Path, Path | None]:
    """The training split at `path`, and the validation split that comes with it, if any."""
    if path.is_dir():
        for layout in (idx, cifar, recordio, lists, shards, folders):
            found: tuple[Path, Path | None] | None = layout.find_splits(path)
            if found is not None:
                return found
    return path, None


def find_test(path: Path) -> Path | None:
    """The test split that comes with the training split in this folder, with or without labels."""
    if not path.is_dir():
        return None
    records = path / "test.rec"
    return (
        lists.find_test(path) or shards.find_test(path) or (records if records.is_file() else folders.find_test(path))
    )


def is_table(where: str) -> bool:
    """Or a list."""
    path = Path(where)
    is_packed = path.is_file() and (idx.holds_images(path) or cifar.holds_split(path))
    return path.is_file() and path.suffix.lower() in GRID_SUFFIXES and not is_packed


def has_labels(path: Path, data: Data | None = None) -> bool:
    """Whether a split that `find_splits` found has labels. Only folders, shards and objects may lack them."""
    if is_in_memory(path) or shards.shards_at(path):
        return any(open_dataset(path, needs_labels=False, data=data).classes)
    return not path.is_dir() or "/" in next(folders.image_files(path), "")


def open_dataset(
    path: Path,
    list_root: Path | None = None,
    *,
    needs_labels: bool = True,
    class_depth: int | None = 1,
    class_count: int | None = None,
    data: Data | None = None,
) -> Dataset:
    """One split, in whichever layout it has.

    `class_depth` levels of folders name a class, or all of them. With `class_count`, labels are numbers below it.
    Of `data`, only `table` and `multi_label` are read.
    """
    if is_in_memory(path):
        return objects.open_kept(str(path), needs_labels=needs_labels)
    if not path.exists() and not is_shard_pattern(path):
        raise BadInputError(f"{path} does not exist.{similar_path(path)}")
    if cifar.holds_split(path):
        return cifar.read_split(path)
    if found := shards.shards_at(path):
        return shards.read_shards(
            path,
            found,
            shards.Fields.of(data or Data()),
            needs_labels=needs_labels,
            class_depth=class_depth,
            class_count=class_count,
        )
    if path.is_dir():
        return folders.read_class_folders(path, class_depth, needs_labels=needs_labels)
    if path.suffix.lower() == ".rec":
        return recordio.read_records(path, class_count)
    if idx.holds_images(path):
        return idx.read_split(path)
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise BadInputError(f"{path} is a single image. Name a folder that holds one folder of images per class.")
    if path.suffix.lower() in (".zip", ".gz", ".zst", ".7z", ".rar"):
        raise BadInputError(f"{path} is an archive. Unpack it, and name the folder.")
    return lists.read_list(path, list_root or lists.usual_root(path), class_count, data, needs_labels=needs_labels)

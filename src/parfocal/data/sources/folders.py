"""Folders of images: one per class, or just a tree of files."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
from parfocal.data.decoding import IMAGE_SUFFIXES
from parfocal.data.stores import Files

_TRAINING_NAMES = ("train", "training", "images_background")
_VALIDATION_NAMES = ("val", "valid", "validation", "images_evaluation")
_SPLIT_NAMES = (*_TRAINING_NAMES, *_VALIDATION_NAMES, "test", "testing")


def find_splits(folder: Path) -> tuple[Path, Path | None] | None:
    """`train/` and its sibling, unless `train` is just a class of vehicle."""
    children = {entry.name.lower(): Path(entry.path) for entry in _entries(folder) if entry.is_dir()}
    train, val = (
        next((children[name] for name in names if name in children), None)
        for names in (_TRAINING_NAMES, _VALIDATION_NAMES)
    )
    if train is None:
        return None
    others = [path for name, path in children.items() if name not in _SPLIT_NAMES and next(image_files(path), None)]
    if others and not any(entry.is_dir() for entry in _entries(train)):
        return None
    if others:
        log.warning(
            f"{train} is taken for the training split, so the images in {some_of([path.name for path in others])} "
            "are left out. If it is a class, rename it."
        )
    return train, val


def image_files(folder: Path) -> Iterator[str]:
    """Paths relative to the folder, sorted. Links are followed, but not round a loop."""
    return _walk(folder, "", frozenset())


def read_class_folders(folder: Path, depth: int | None = 1, *, needs_labels: bool = True) -> Dataset:
    """Where labels are not needed and some image is in no class folder, all are of one nameless class."""
    found = list(image_files(folder))
    paths = [path for path in found if "/" in path]
    if not needs_labels and len(paths) < len(found):
        return Dataset.from_names(str(folder), Files(folder, found), [""] * len(found))
    if not paths:
        what = f"{len(found):,} images, but none in a class folder, so it has no labels" if found else "no images"
        raise BadInputError(f"{folder} holds {what}. Put each class in a folder of its own: {folder}/CLASS/photo.jpg.")
    if loose := [path for path in found if "/" not in path]:
        log.warning(f"Images in {folder} that are in no class folder are left out: {some_of(loose, 3)}.")
    used = {path.partition("/")[0] for path in paths}
    if empty := [entry.name for entry in _entries(folder) if entry.is_dir() and entry.name not in used]:
        log.warning(f"These folders in {folder} hold no images, so they are no classes: {some_of(empty)}.")
    return Dataset.from_names(str(folder), Files(folder, paths), [folder_class(path, depth) for path in paths])


def folder_class(path: str, depth: int | None) -> str:
    """The class that the first `depth` folders of a relative path name, or all of them."""
    return class_name("/".join(path.split("/")[:-1][:depth]))


def class_name(text: str) -> str:
    """One spelling for accents, which macOS stores decomposed; and valid text whatever the file system holds."""
    return unicodedata.normalize("NFC", text.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    except OSError as error:
        raise BadInputError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    return sorted(visible, key=lambda entry: entry.name)


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in above:
        return
    for entry in _entries(folder):
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112 (it never raises)
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", above | {real})
        elif entry.name[entry.name.rfind(".") :].lower() in IMAGE_SUFFIXES:
            yield prefix + entry.name

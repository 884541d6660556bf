"""Folders of images: one per class, or just a tree of files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log
from parfocal.data.class_names import folder_class
from parfocal.data.dataset import Dataset, Indices
from parfocal.data.decode.decoder import has_image_suffix
from parfocal.data.readers import index_cache
from parfocal.data.readers.index_cache import Watch, cached_index
from parfocal.data.stores import Files, Store
from parfocal.data.texts import NamedArrays, Texts

DEEPEST_FOLDER = 100
_FIRST_FEW = 8
_LITTER = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"})


def subfolders(folder: Path) -> list[str]:
    return list(Texts.from_arrays(_overview(folder), "folders"))


def other_files(folder: Path) -> list[str]:
    """The names of the files in it that are no images, sorted."""
    return list(Texts.from_arrays(_overview(folder), "others"))


def image_files(folder: Path) -> Iterator[str]:
    """Paths relative to the folder, sorted. Links are followed, but not round a loop."""
    return (prefix + name for prefix, names in _walk(folder, lambda _: None) for name in names)


def has_images(folder: Path) -> bool:
    """At any depth. It is asked of every class folder, so its first few entries answer where they can."""
    return any(map(_is_image, _entries(folder, lambda _: None, _FIRST_FEW))) or any(image_files(folder))


def read_class_folders(folder: Path, depth: int | None = 1, *, needs_labels: bool = True) -> Dataset:
    """Where labels are not needed and some image is in no class folder, all are of one nameless class."""
    index = _tree(folder)
    paths, counts = Texts.from_arrays(index, "paths"), index["counts"]
    prefixes = list(Texts.from_arrays(index, "prefixes"))
    is_loose = np.repeat(np.array([not prefix for prefix in prefixes], bool), counts)
    if not needs_labels and is_loose.any():
        return named_in_groups(str(folder), Files(folder, paths), [""], np.zeros(len(paths), np.int64))
    if is_loose.all():
        what = f"{len(paths):,} images, but none in a class folder, so it has no labels" if paths else "no images"
        otherwise = " Only task=dino trains without labels." if paths else ""
        raise BadInputError(
            f"{folder} holds {what}. Put each class in a folder of its own, as in {folder}/CLASS/photo.jpg, or list "
            f"the images and their labels in a table.{otherwise}"
        )
    if loose := [paths[place] for place in np.flatnonzero(is_loose).tolist()]:
        log.warning(f"Images in {folder} that are in no class folder are left out: {some_of(loose, 3)}.")
        paths, counts = paths.where(~is_loose), counts[[bool(prefix) for prefix in prefixes]]
    used = {prefix.partition("/")[0] for prefix in prefixes}
    if empty := [name for name in subfolders(folder) if name not in used]:
        log.warning(f"These folders in {folder} hold no images, so they are no classes: {some_of(empty)}.")
    names = [folder_class(prefix, depth) for prefix in prefixes if prefix]
    return named_in_groups(str(folder), Files(folder, paths), names, np.repeat(np.arange(len(names)), counts))


def all_images(folder: Path) -> Texts:
    """As `image_files`, from the cache if there are many."""
    return Texts.from_arrays(_tree(folder), "paths")


def named_in_groups(origin: str, store: Store, names: Sequence[str], groups: Indices) -> Dataset:
    """From the class name of each group and the group of each image, which takes no object for each image."""
    named = Dataset.from_names(origin, store, names)
    return replace(named, rows=np.arange(len(groups)), labels=named.labels[groups])


def is_litter(name: str) -> bool:
    """What operating systems and tools leave among people's files."""
    return name.startswith(".") or name in _LITTER


def _overview(folder: Path) -> NamedArrays:
    """Each layout looks for its own files, and none should list a million images for that."""

    def build(watch: Watch) -> tuple[int, NamedArrays]:
        watch(folder)
        entries = _entries(folder, watch)
        folders = Texts.of(entry.name for entry in entries if _is_folder(entry))
        others = Texts.of(entry.name for entry in entries if not has_image_suffix(entry.name) and not _is_folder(entry))
        return len(entries), folders.as_arrays("folders") | others.as_arrays("others")

    if len(_entries(folder, lambda _: None, index_cache.FEWEST_CACHED)) < index_cache.FEWEST_CACHED:
        return build(lambda _: None)[1]
    return cached_index(("overview", folder.resolve()), build)


def _tree(folder: Path) -> NamedArrays:
    return cached_index(("tree", folder.resolve()), lambda watch: _index_tree(folder, watch))


def _index_tree(folder: Path, watch: Watch) -> tuple[int, NamedArrays]:
    prefixes, counts = [], []

    def paths() -> Iterator[str]:
        for prefix, names in _walk(folder, watch):
            prefixes.append(prefix)
            counts.append(len(names))
            yield from (prefix + name for name in names)

    arrays = Texts.of(paths()).as_arrays("paths")
    return sum(counts), arrays | Texts.of(prefixes).as_arrays("prefixes") | {"counts": np.array(counts, np.int64)}


def _entries(folder: Path, watch: Watch, most: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = list(islice((entry for entry in entries if not is_litter(entry.name)), most))
    except OSError as error:
        raise BadInputError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    for entry in visible:
        if entry.is_symlink() and not has_image_suffix(entry.name) and not _is_folder(entry):
            watch(entry.path)  # it may lead to a disk that is mounted later
    return sorted(visible, key=lambda entry: entry.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112 (it never raises)


def _is_image(entry: os.DirEntry[str]) -> bool:
    """A broken link is, to be reported as unreadable. A pipe is not: opening it would never return."""
    return has_image_suffix(entry.name) and (not _is_folder(entry) if entry.is_symlink() else entry.is_file())


def _walk(
    folder: Path, watch: Watch, prefix: str = "", above: tuple[Path, ...] = ()
) -> Iterator[tuple[str, list[str]]]:
    """Runs of images that share a folder, as that folder's prefix and their names."""
    above = above or (folder.resolve(),)
    if len(above) > DEEPEST_FOLDER:
        raise BadInputError(f"{above[0]} has folders more than {DEEPEST_FOLDER} levels deep, in {above[1].name}.")
    watch(folder)
    for are_folders, entries in groupby(_entries(folder, watch), _is_folder):
        if not are_folders:
            if names := [entry.name for entry in entries if _is_image(entry)]:
                yield prefix, names
            continue
        for entry in entries:
            real = Path(entry.path).resolve() if entry.is_symlink() else above[-1] / entry.name
            # A link to any folder above is a loop, and on the way round it would take in the other splits.
            if not entry.is_symlink() or not any(passed.is_relative_to(real) for passed in above):
                yield from _walk(Path(entry.path), watch, f"{prefix}{entry.name}/", (*above, real))

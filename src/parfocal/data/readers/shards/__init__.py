"""Shards: many images to a file. They are read at random, by their offsets, like any other layout."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from parfocal.config.sections.data import Data
from parfocal.core.errors import BadInputError
from parfocal.core.progress import Progress
from parfocal.core.system.parallel import on_all_cores
from parfocal.data.class_names import folder_class, label_outside
from parfocal.data.dataset import Dataset, Indices, Numbers
from parfocal.data.readers.folders import named_in_groups
from parfocal.data.readers.idx import read_names
from parfocal.data.readers.index_cache import Watch, cached_index
from parfocal.data.readers.shards import parquet, tars
from parfocal.data.readers.shards.discovery import find_splits, find_test, holds_shards, is_shard_pattern, shards_at
from parfocal.data.readers.shards.index import LABEL_NAMES, Fields, Listing
from parfocal.data.readers.split_names import SPLIT_NAMES
from parfocal.data.readers.tables.label_cells import missing_words
from parfocal.data.readers.wanted import Wanted
from parfocal.data.stores import Packed
from parfocal.data.texts import NamedArrays

__all__ = ["Fields", "find_splits", "find_test", "holds_shards", "is_shard_pattern", "read_shards", "shards_at"]

_BYTES_WORTH_WORKERS = 64 << 20


def read_shards(origin: Path, shards: Sequence[Path], data: Data, wanted: Wanted) -> Dataset:
    """Where labels are not needed and some image has none, all are of one nameless class."""
    columns, class_count = Fields.of(data), wanted.class_count
    key = ("shards", [shard.resolve() for shard in shards], *columns)
    listing = Listing.from_arrays(cached_index(key, lambda watch: _index(shards, columns, watch)))
    if not listing.names:
        raise BadInputError(f"{origin} holds no images.")
    readable = [parquet.readable(shard, columns) if _is_parquet(shard) else tars.readable(shard) for shard in shards]
    store = Packed(shards, readable, np.cumsum(listing.counts), listing.names, listing.starts, listing.lengths)
    labels, places = list(listing.labels), listing.label_places
    if labels == [""] and not _is_parquet(shards[0]) and columns.label is None:
        labels, places = _folder_classes(origin, listing, wanted.class_depth)
        missing = set[str]()
    else:
        missing = missing_words(labels, data.table.missing) - {*wanted.known}

    def image_with(label: str) -> str:
        return store.name(int(np.argmax(places == labels.index(label))))

    if absent := [label for label in labels if not label or label in missing]:
        if not wanted.needs_labels:
            return named_in_groups(str(origin), store, [""], np.zeros_like(places))
        if word := absent[0]:
            raise BadInputError(
                f"{image_with(word)} has no label, but {word!r}. If that is a class, set 'data.table.missing=[]'."
            )
        where = "a column" if _is_parquet(shards[0]) else "an extension beside the image's, or a key in its .json,"
        names = columns.label or " or ".join(LABEL_NAMES[:3])
        raise BadInputError(
            f"{image_with('')} has no label. It should be under {where} called {names}. "
            "data.table.label_column can name another."
        )
    are_numbers = [label.isascii() and label.isdecimal() and len(label) < 19 for label in labels]
    classes = (
        Numbers(class_count)
        if class_count
        else _stated_classes(shards, listing, data.encoding)
        if all(are_numbers)
        else None
    )
    if classes is None:
        return named_in_groups(str(origin), store, labels, places)
    for label, is_number in zip(labels, are_numbers, strict=True):
        if not is_number or int(label) >= len(classes):
            if class_count:
                raise label_outside(image_with(label), label, class_count)
            raise BadInputError(f"{image_with(label)} has the label {label}, and only {len(classes):,} are named.")
    return Dataset(str(origin), store, np.arange(len(places)), np.array(list(map(int, labels)))[places], classes)


def _is_parquet(shard: Path) -> bool:
    return shard.suffix.lower() in parquet.SUFFIXES


def _list_images(columns: Fields, shard: Path) -> Listing:
    return parquet.list_images(shard, columns) if _is_parquet(shard) else tars.list_images(shard, columns)


def _index(shards: Sequence[Path], columns: Fields, watch: Watch) -> tuple[int, NamedArrays]:
    for shard in shards:
        watch(shard)
    is_large = sum(shard.stat().st_size for shard in shards if shard.exists()) > _BYTES_WORTH_WORKERS
    list_images, parts = partial(_list_images, columns), list[Listing]()
    with (
        on_all_cores(list_images, shards) if is_large else nullcontext(map(list_images, shards)) as listings,
        Progress("indexing shards", len(shards)) as progress,
    ):
        for shard, listing in zip(shards, listings, strict=True):
            parts.append(listing)
            if listing.classes.data != parts[0].classes.data:
                raise BadInputError(f"{shard} and {shards[0]} name their classes differently, so they are not one set.")
            progress.advance()
    whole = Listing.joined(parts)
    return len(whole.names), whole.as_arrays()


def _stated_classes(shards: Sequence[Path], listing: Listing, encoding: str) -> tuple[str, ...] | None:
    """The names of numbered labels: the shards' own, or a `classes.txt` beside them or their split's folder."""
    folder = shards[0].absolute().parent
    above = folder.parent if folder.name.lower() in SPLIT_NAMES else folder
    names = (
        list(listing.classes)
        or read_names(folder / "classes.txt", encoding)
        or read_names(above / "classes.txt", encoding)
    )
    if not names:
        return None
    # ImageNet has two classes called crane, and classes are told apart by name.
    repeated = {name for name, count in Counter(names).items() if count > 1}
    return tuple(f"{name} ({number})" if name in repeated else name for number, name in enumerate(names))


def _folder_classes(origin: Path, listing: Listing, depth: int | None) -> tuple[list[str], Indices]:
    """An archive without label files may be one of class folders, inside a folder that holds them all."""
    folders: dict[str, int] = {}
    own = (folders.setdefault(posixpath.dirname(name).lstrip("/"), len(folders)) for name in listing.names)
    places = np.fromiter(own, np.int64)
    outer = posixpath.commonpath(list(folders))
    prefixes = [f"{folder}/".removeprefix(outer).lstrip("/") for folder in folders]
    if len(splits := {prefix.partition("/")[0].lower() for prefix in prefixes} & set(SPLIT_NAMES)) > 1:
        raise BadInputError(
            f"{origin} holds several splits: {', '.join(sorted(splits))}. Unpack it, and name the folder."
        )
    return [folder_class(prefix, depth) for prefix in prefixes], places

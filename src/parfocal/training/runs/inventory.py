"""`images.jsonl.gz`: the images that a run began with. It tells how the data has changed since, and what it saw.

After a line with the version, each source has a line with its class sizes, and then lines of names and labels.
"""

import gzip
import json
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from parfocal.core.errors import BadInputError, some_of
from parfocal.core.io.files import read_versioned_json, replacing
from parfocal.data.dataset import Dataset
from parfocal.data.splits.assignment import as_typed
from parfocal.data.splits.sets import Splits
from parfocal.training.runs.record import named_sets

INVENTORY_VERSION = 1
_MOST_LISTED = 1_500_000
"""Naming an image takes microseconds, so of a larger source only the class sizes are kept."""
_IMAGES_PER_LINE = 10_000
_EXAMPLES = 3
_DAMAGE = (OSError, EOFError, ValueError, zlib.error, BadInputError)

LabelsByName = dict[str, str]


@dataclass
class _Source:
    class_sizes: dict[str, int]
    images: LabelsByName = field(default_factory=dict)


def write_inventory(path: Path, splits: Splits) -> None:
    with (
        replacing(path) as temporary,
        temporary.open("wb") as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed,
    ):
        packed.write(json.dumps({"version": INVENTORY_VERSION}).encode() + b"\n")
        for line in _lines(splits):
            packed.write(json.dumps(line).encode() + b"\n")


def changes_since(path: Path, splits: Splits) -> list[str]:
    """What differs from the inventory, in words. Nothing if that is lost, as it is only there to explain."""
    try:
        before = _sources(_stored_lines(path))
    except _DAMAGE:
        return []
    return [
        f"in {name}, {change}"
        for name, now in _sources(_lines(splits)).items()
        if name in before
        for change in _changes(before[name], now)
    ]


def listed_images(path: Path, count: int) -> LabelsByName:
    """The first `count`, which are the training images. Empty if the inventory is lost, or has only class sizes."""
    try:
        lines = takewhile(lambda line: "source" not in line, islice(_stored_lines(path), 1, None))
        return dict(islice((pair for line in lines for pair in zip(line["names"], line["labels"], strict=True)), count))
    except _DAMAGE:
        return {}


def listed_classes(path: Path) -> tuple[str, ...]:
    """Those of the training images. Empty if the inventory is lost."""
    try:
        return next((tuple(line["class_sizes"]) for line in _stored_lines(path)), ())
    except _DAMAGE:
        return ()


def _stored_lines(path: Path) -> Iterator[dict[str, Any]]:
    with gzip.open(path, "rt") as file:
        read_versioned_json(file.readline(), path, INVENTORY_VERSION)
        yield from map(json.loads, file)


def _lines(splits: Splits) -> Iterator[dict[str, Any]]:
    # A held-out part counts with its source, since one more image can move many from one part to the other.
    sources: dict[str, tuple[str, list[Dataset]]] = {}
    for name, images in named_sets(splits).items():
        sources.setdefault(images.origin, (as_typed(name), []))[1].append(images)
    for name, parts in sources.values():
        yield {"source": name, "class_sizes": _class_sizes(parts)}
        for images in parts if sum(map(len, parts)) <= _MOST_LISTED else ():
            for start in range(0, len(images), _IMAGES_PER_LINE):
                places = range(start, min(start + _IMAGES_PER_LINE, len(images)))
                yield {"names": [images.name(i) for i in places], "labels": [images.label_text(i) for i in places]}


def _class_sizes(parts: list[Dataset]) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for images in parts if all(len(images.classes) <= _MOST_LISTED for images in parts) else ():
        counts = images.class_counts()
        sizes.update({images.classes[label]: int(counts[label]) for label in np.flatnonzero(counts).tolist()})
    return sizes


def _sources(lines: Iterable[dict[str, Any]]) -> dict[str, _Source]:
    sources: dict[str, _Source] = {}
    for line in lines:
        if "source" in line:
            source = sources[line["source"]] = _Source(line["class_sizes"])
        for name, label in zip(line.get("names", ()), line.get("labels", ()), strict=True):
            source.images[name] = min(label, source.images.get(name, label))  # an image may be listed twice
    return sources


def _changes(before: _Source, now: _Source) -> Iterator[str]:
    was, sizes = before.class_sizes, now.class_sizes
    yield from _said("class", "added", [repr(name) for name in sizes if name not in was])
    yield from _said("class", "removed", [repr(name) for name in was if name not in sizes])
    if before.images and now.images:
        has_moved = before.images.keys().isdisjoint(now.images)
        yield from _image_changes(*(_from_root(s.images) if has_moved else s.images for s in (before, now)))
    else:
        resized = [name for name in was if sizes.get(name, was[name]) != was[name]]
        yield from _said("class", "resized", [f"{name!r} from {was[name]:,} to {sizes[name]:,}" for name in resized])


def _image_changes(before: LabelsByName, now: LabelsByName) -> Iterator[str]:
    added, removed = sorted(now.keys() - before.keys()), before.keys() - now.keys()
    former = {name: name for name, label in now.items() if before.get(name, label) != label}
    # In class folders, an image is relabelled by moving it.
    by_file_name = {Path(name).name: name for name in sorted(removed)}
    for name in added:
        if (old := by_file_name.get(Path(name).name)) in removed and before[old] != now[name]:
            former[name] = old
            removed.remove(old)
    yield from _said("image", "added", [name for name in added if name not in former])
    yield from _said("image", "removed", sorted(removed))
    relabelled = [f"{name} from {before[old]!r} to {now[name]!r}" for name, old in sorted(former.items())]
    yield from _said("image", "relabelled", relabelled)


def _from_root(images: LabelsByName) -> LabelsByName:
    """The names without the folder that they all share."""
    first, last = min(images), max(images)
    folders = (f"{parent}{os.sep}" for parent in Path(first).parents)
    root = next((folder for folder in folders if last.startswith(folder)), "")
    return {name.removeprefix(root): label for name, label in images.items()}


def _said(kind: str, change: str, names: list[str]) -> Iterator[str]:
    if names:
        subject = f"{kind} was" if len(names) == 1 else f"{'classes' if kind == 'class' else 'images'} were"
        yield f"{len(names):,} {subject} {change} ({some_of(names, _EXAMPLES)})"

"""The training set and the validation sets of a recipe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.core.seeding import numpy_random
from parfocal.data.class_names import warn_of_lookalikes
from parfocal.data.dataset import Dataset, Indices, Numbers
from parfocal.data.sources import find_splits, has_labels, open_dataset
from parfocal.data.sources.synthetic import synthetic_dataset
from parfocal.recipe.data import SYNTHETIC, Data

DEFAULT_HOLD_OUT = {"classify": 0.1, "recognize": 0.1, "dino": 0.0}


@dataclass(frozen=True)
class Splits:
    train: Dataset
    val: dict[str, Dataset]
    """The first picks the best model."""
    galleries: dict[str, Dataset] = field(default_factory=dict)
    """What the validation sets of these names are searched in."""
    fill_caches: Sequence[Callable[[], None]] = ()
    """To call before training reads the images. A dry run or a plan does not."""


def locate_splits(data: Data, task: str = "classify") -> dict[str, Any]:
    """`data.train` and `data.val`, with the splits found inside the folder that the user named."""
    if data.train is None:
        raise BadInputError("The recipe names no data. Add data.train=FOLDER, with one folder of images per class.")
    train, val = (SYNTHETIC, None) if data.train == SYNTHETIC else find_splits(Path(data.train))
    if data.val != "auto":
        return {"train": str(train), "val": data.val}
    if task == "dino" and val is not None and not has_labels(val, data):
        log.info(f"{val} has no class folders or labels, so there is no k-NN accuracy.")
        val = None
    if task == "recognize" and Path(train).suffix == ".rec" and (pickles := sorted(Path(train).parent.glob("*.bin"))):
        return {"train": str(train), "val": {path.stem: str(path) for path in pickles}}
    return {"train": str(train), "val": DEFAULT_HOLD_OUT[task] if val is None else str(val)}


def open_splits(data: Data, seed: int, size: tuple[int, int]) -> Splits:
    """Open data whose splits have been located."""
    train = open_split(str(data.train), data, size)
    if isinstance(data.val, float):
        return hold_out(train, data.val, seed)
    if data.multi_label == "auto":
        data = data.model_copy(update={"multi_label": train.label_sets is not None})
    opened = {name: named_as(train.classes, images) for name, images in open_validation(data, size).items()}
    return Splits(train, {name: val.relabelled(train.classes, "the training data") for name, val in opened.items()})


def hold_out(images: Dataset, fraction: float, seed: int) -> Splits:
    """At least one image of each class is held out, and at least one is kept."""
    rank, counts = rank_within_class(images.labels, seed, "hold-out"), np.bincount(images.labels)
    held = rank < np.clip(np.rint(counts * fraction), fraction > 0, counts - 1)[images.labels]
    if fraction and not held.any():
        log.warning("Each class has one image, so none can be held out, and there is no validation.")
    return Splits(
        images.subset(np.flatnonzero(~held)), {"val": images.subset(np.flatnonzero(held))} if held.any() else {}
    )


def open_validation(data: Data, size: tuple[int, int]) -> dict[str, Dataset]:
    return {name: open_split(str(path), data, size) for name, path in validation_paths(data).items()}


def validation_paths(data: Data) -> dict[str, Path]:
    """The sets that `data.val` names by path. A folder with splits inside stands for its validation split."""
    named = data.val if isinstance(data.val, dict) else {"val": str(data.val)}
    found = {name: find_splits(Path(where)) for name, where in named.items()}
    return {name: val or train for name, (train, val) in found.items()}


def sampled(sets: dict[str, Dataset], most: float | None, seed: int) -> dict[str, Dataset]:
    """Of each set about `most` images, or up to 1 that fraction."""
    if most is None:
        return sets
    return {
        name: stratified_sample(one, round(most * len(one) if most <= 1 else most), seed) for name, one in sets.items()
    }


def stratified_sample(dataset: Dataset, limit: int, seed: int) -> Dataset:
    """About `limit` samples, with each class in its proportion and none left out."""
    quota = np.maximum(1, np.bincount(dataset.labels) * limit // len(dataset))
    return dataset.subset(np.flatnonzero(rank_within_class(dataset.labels, seed, "sample") < quota[dataset.labels]))


def rank_within_class(labels: Indices, seed: int, purpose: str) -> Indices:
    """Number the samples of each class from 0, in a seeded random order."""
    order = np.lexsort((numpy_random(seed, purpose).permutation(len(labels)), labels))
    counts = np.bincount(labels)
    rank = np.empty(len(labels), np.int64)
    rank[order] = np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]
    return rank


def open_split(
    where: str,
    data: Data,
    size: tuple[int, int],
    *,
    needs_labels: bool = True,
    class_depth: int | None = 1,
    class_count: int | None = None,
) -> Dataset:
    if where == SYNTHETIC:
        return synthetic_dataset(data.synthetic, size)
    root = Path(data.root) if data.root else None
    images = open_dataset(
        Path(where), root, needs_labels=needs_labels, class_depth=class_depth, class_count=class_count, data=data
    )
    if not isinstance(images.classes, Numbers):
        warn_of_lookalikes(images.origin, images.classes)
    return images


def named_as(classes: Sequence[str], val: Dataset) -> Dataset:
    """ImageNet's usual layout has folders of WordNet ids to train on, and a list of their numbers to validate on."""
    numbers = {str(label) for label in range(len(classes))}
    if Path(val.origin).parent.name == "meta" and numbers.issuperset(val.classes) and numbers.isdisjoint(classes):
        return replace(val, classes=tuple(classes[int(name)] for name in val.classes))
    return val

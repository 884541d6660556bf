"""The training, validation and test sets of a recipe."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from parfocal.config.recipe import Recipe
from parfocal.config.sections.data import SYNTHETIC, Data
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log, quiet
from parfocal.core.seeding import numpy_random
from parfocal.data.class_names import warn_of_lookalikes
from parfocal.data.dataset import Dataset, Indices, Numbers
from parfocal.data.decode.unreadable import check_readable
from parfocal.data.readers import find_splits, find_test, has_labels, open_dataset
from parfocal.data.readers.synthetic import synthetic_dataset
from parfocal.data.readers.tables.lists import may_be_divided
from parfocal.data.readers.tables.split_column import roles_in, rows_for
from parfocal.data.splits.assignment import TEST, TRAIN, VAL, Assignment, Lineage
from parfocal.data.splits.splitter import divide
from parfocal.tasks.recognize.data.pairs import draw_pairs

Divider = Callable[[Dataset, Mapping[str, Dataset], Recipe, Lineage, str], Assignment]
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
    test: Dataset | None = None
    assignment: Assignment | None = None
    """None for a run of version 1."""

    @classmethod
    def of(cls, train: Dataset, given: Mapping[str, Dataset], assignment: Assignment) -> Self:
        sets = {name: part.of(given.get(name, train)) for name, part in assignment.parts.items()}
        val = {name.removeprefix(VAL): images for name, images in sets.items() if name.startswith(VAL)}
        return cls(sets[TRAIN], val, test=sets.get(TEST), assignment=assignment)

    def unscored_classes(self) -> list[str]:
        """Those that are trained on, and that the first validation set lacks."""
        is_lacking = (self.train.class_counts() > 0) & (next(iter(self.val.values())).class_counts() == 0)
        return [repr(self.train.classes[label]) for label in np.flatnonzero(is_lacking).tolist()]

    def leak(self, name: str) -> str:
        """Why the scores of the set with this recipe key say nothing of new images. Empty if they do."""
        return "" if self.assignment is None else self.assignment.leaks.get(name, "")


@dataclass
class Reader:
    """Opens each source once. A table with a split column gives only its rows for the role."""

    data: Data
    size: tuple[int, int]
    lineage: Lineage
    how: Mapping[str, Any] = field(default_factory=dict)
    """More arguments of `open_split`."""
    _opened: dict[str, Dataset] = field(default_factory=dict)

    def training(self, **how: Any) -> Dataset:
        return self.rows(str(self.data.train), "train", **how)

    def validation(self) -> dict[str, Dataset]:
        return {name: self.rows(str(path), "val", "test") for name, path in validation_paths(self.data).items()}

    def test(self) -> Dataset | None:
        where = self.data.test
        return (
            self.rows(str(scored_path(where, "test")), "test", "val")
            if isinstance(where, str) and where != "auto"
            else None
        )

    def rows(self, where: str, *roles: str, **how: Any) -> Dataset:
        if (images := self._opened.get(where)) is None or images.classes == ("",):
            images = self._opened[where] = open_split(where, self.data, self.size, **self.how, **how)
        return images if self.lineage.is_seeded else rows_for(images, *roles)


def locate_splits(recipe: Recipe, *, is_seeded: bool = False) -> dict[str, Any]:
    """`data.train`, `data.val` and `data.test`, with the splits found inside the folder or table that is named.

    A run that `is_seeded` knows of no split column and no test split.
    """
    data, task = recipe.data, recipe.task
    if data.train is None:
        raise BadInputError("The recipe names no data. Add data.train=FOLDER, with one folder of images per class.")
    train, val = (Path(SYNTHETIC), None) if data.train == SYNTHETIC else find_splits(Path(data.train))
    test = find_test(Path(data.train)) if data.test == "auto" and train != Path(data.train) else None
    if "auto" in (data.val, data.test) and not is_seeded and (roles := _roles_in_table(train, data)):
        val, test = (found or (train if role in roles else None) for role, found in (("val", val), ("test", test)))
    located = {"train": data.train if data.train == SYNTHETIC else str(train), "val": data.val, "test": data.test}
    if data.val == "auto":
        located["val"] = _own_validation(recipe, train, val)
    if data.test == "auto":
        # Someone who validates on the test split has no other.
        is_taken = test != train and str(test) in data.model_copy(update=located).places
        is_usable = test and not (is_taken or is_seeded) and (test == train or _can_be_scored(test, data, task))
        located["test"] = str(test) if is_usable else False
    return located


def _own_validation(recipe: Recipe, train: Path, val: Path | None) -> str | float | dict[str, str]:
    if recipe.task == "dino" and val is not None and not has_labels(val, recipe.data):
        log.info(f"{val} has no class folders or labels, so there is no k-NN accuracy.")
        val = None
    if recipe.task == "recognize" and train.suffix == ".rec" and (pickles := sorted(train.parent.glob("*.bin"))):
        return {path.stem: str(path) for path in pickles}
    return str(val) if val is not None else 0.0 if recipe.evaluate.folds else DEFAULT_HOLD_OUT[recipe.task]


def _roles_in_table(path: Path, data: Data) -> set[str]:
    if not (path.is_file() and may_be_divided(path, data)):
        return set()
    with quiet():  # it is read again
        return roles_in(open_split(str(path), data, (0, 0), needs_labels=False))


def _can_be_scored(test: Path, data: Data, task: str) -> bool:
    """A test split that nobody asked for must not stop a run."""
    try:
        with quiet():
            images = open_split(str(test), data, (0, 0))
            check_readable(images)
            if task == "recognize":
                draw_pairs(images, 2, 0)
    except BadInputError as error:
        log.info(f"The test split is not scored. {error}")
        return False
    return task != "dino" or len(images.classes) > 1


def open_splits(recipe: Recipe, size: tuple[int, int], lineage: Lineage) -> Splits:
    """Open data whose splits have been located."""
    reader = Reader(recipe.data, size, lineage)
    train = reader.training()
    if recipe.data.multi_label == "auto":
        reader.data = recipe.data.model_copy(update={"multi_label": train.label_sets is not None})
    given = {
        VAL + name: named_as(train.classes, images).relabelled(train.classes, "the training data")
        for name, images in reader.validation().items()
    }
    test = reader.test()
    return divided(train, given | ({} if test is None else of_known_classes(train.classes, test)), recipe, lineage)


def divided(
    train: Dataset, given: Mapping[str, Dataset], recipe: Recipe, lineage: Lineage, by: Divider = divide
) -> Splits:
    """As the lineage has it, or else anew."""
    fraction = recipe.data.val if isinstance(recipe.data.val, float) else 0.0
    if lineage.is_seeded:
        val = {name.removeprefix(VAL): images for name, images in given.items() if name != TEST}
        return _seeded_hold_out(train, fraction, recipe.seed) if fraction else Splits(train, val)
    sources = {name: images.fingerprint() for name, images in {TRAIN: train, **given}.items()}
    request, assignment = json.dumps([fraction, recipe.data.group, sources]), lineage.assignment
    if assignment is None or assignment.request != request:
        assignment = by(train, given, recipe, lineage, request)
    return Splits.of(train, given, assignment)


def _seeded_hold_out(images: Dataset, fraction: float, seed: int) -> Splits:
    rank, counts = rank_within_class(images.labels, seed, "hold-out"), np.bincount(images.labels)
    held = rank < np.clip(np.rint(counts * fraction), 1, counts - 1)[images.labels]
    return Splits(
        images.subset(np.flatnonzero(~held)), {"val": images.subset(np.flatnonzero(held))} if held.any() else {}
    )


def of_known_classes(classes: Sequence[str], test: Dataset) -> dict[str, Dataset]:
    test, known = named_as(classes, test), set(classes)
    is_unknown, sets = np.array([name not in known for name in test.classes]), test.all_labels()
    kept = np.flatnonzero(np.bincount(sets.owners, is_unknown[sets.members], len(test)) == 0)
    if len(kept) < len(test):
        names = some_of([repr(test.classes[label]) for label in np.flatnonzero(is_unknown).tolist()])
        log.warning(f"{len(test) - len(kept):,} images of {test.origin} are not scored: training has no class {names}.")
    return {TEST: test.subset(kept).relabelled(classes, "the training data")} if len(kept) and sets.members.size else {}


def validation_paths(data: Data) -> dict[str, Path]:
    """The sets that `data.val` names by path."""
    named = {} if isinstance(data.val, float) else data.val if isinstance(data.val, dict) else {"val": data.val}
    return {name: scored_path(where, "val") for name, where in named.items()}


def scored_path(where: str, role: str) -> Path:
    """A folder with splits inside stands for its validation split, or for its test split."""
    train, val = find_splits(Path(where))
    test = find_test(Path(where)) if train != Path(where) else None
    return (test or val if role == "test" else val or test) or train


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

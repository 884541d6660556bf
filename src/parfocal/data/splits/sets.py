"""The training, validation and test sets of a recipe."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from parfocal.config.recipe import Recipe
from parfocal.data.dataset import Dataset
from parfocal.data.splits.assignment import TEST, TRAIN, VAL, Assignment, Lineage
from parfocal.data.splits.sampling import rank_within_class
from parfocal.data.splits.splitter import divide

Divider = Callable[[Dataset, Mapping[str, Dataset], Recipe, Lineage, str], Assignment]


@dataclass(frozen=True)
class Splits:
    train: Dataset
    val: dict[str, Dataset]
    """The first picks the best model."""
    galleries: dict[str, Dataset] = field(default_factory=dict)
    """More images that the validation sets of these names are scored with."""
    fill_caches: Sequence[Callable[[], None]] = ()
    """To call before training reads the images. A dry run or a plan does not."""
    test: Dataset | None = None
    assignment: Assignment | None = None
    """None for a run of version 1."""
    unlabelled: Dataset | None = None
    """Opened only for training."""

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


def divided(
    train: Dataset, given: Mapping[str, Dataset], recipe: Recipe, lineage: Lineage, by: Divider = divide
) -> Splits:
    """As the lineage has it, or else anew."""
    fraction = recipe.data.val if isinstance(recipe.data.val, float) else 0.0
    if lineage.is_of_first_release:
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

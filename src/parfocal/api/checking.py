"""`check`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from parfocal.api.providing import AnySource, recipe_from
from parfocal.core.errors import BadInputError
from parfocal.core.messages import quiet
from parfocal.data.auditing import Place, audit
from parfocal.data.dataset import Dataset
from parfocal.data.identities import open_identity_splits
from parfocal.data.splits import Splits, locate_splits, open_split, open_splits, validation_paths
from parfocal.recipe.draft import Overrides
from parfocal.recipe.schema import Recipe
from parfocal.recipe.task_keys import refuse_unread_keys

_SYNTHETIC_SIZE = (32, 32)


@dataclass(frozen=True)
class Sizes:
    """Each is the (width, height) of a real image, upright, ranked by its pixels."""

    smallest: tuple[int, int]
    median: tuple[int, int]
    largest: tuple[int, int]


@dataclass(frozen=True)
class SplitSummary:
    path: str
    samples: int
    class_counts: dict[str, int]
    """Unreadable images count too. Empty where there are no labels."""
    sizes: Sizes | None
    """None where no image can be read."""


@dataclass(frozen=True)
class Unreadable:
    path: str
    cause: str


@dataclass(frozen=True)
class LabelledImage:
    path: str
    label: str


@dataclass(frozen=True)
class CheckResult:
    """Images are the same if their decoded pixels are, whatever their names, formats and metadata."""

    splits: dict[str, SplitSummary]
    """`train`, and each validation set."""
    unreadable: list[Unreadable]
    duplicates: list[list[str]]
    """Groups of the same image within one split."""
    shared: list[list[str]]
    """Groups of the same image in both training and validation."""
    conflicts: list[list[LabelledImage]]
    """Groups of the same image under different labels."""
    similar: list[list[LabelledImage]]
    """Groups that look the same as thumbnails, as an image does that was resized or compressed again."""
    refusal: str | None
    """Why training would not start on this data, such as a class that only validation has."""

    @property
    def has_failed(self) -> bool:
        """Duplicates alone do little harm, likeness is only a hint, and data may have no labels at all."""
        is_refused = self.refusal is not None and bool(self.splits["train"].class_counts)
        return bool(self.unreadable or self.shared or self.conflicts) or is_refused


def check(data: AnySource, overrides: Overrides = ()) -> CheckResult:
    """Decode every image of a data set, or of the data that a recipe names, and report what is wrong with it."""
    named, refusal = _open(recipe_from(data, overrides, trust_code=True))  # none of its code is imported here
    sets = list(named.values())
    found = audit(sets)

    def paths(group: Sequence[Place]) -> list[str]:
        return [sets[number].name(index) for number, index in group]

    def labelled(group: Sequence[Place]) -> list[LabelledImage]:
        return [LabelledImage(sets[number].name(index), sets[number].label_text(index)) for number, index in group]

    duplicates, shared, conflicts = [], [], []
    for group in found.copies():
        by_set = [[place for place in group if place[0] == number] for number in range(len(sets))]
        duplicates += [paths(own) for own in by_set if len(own) > 1]
        if 0 < len(by_set[0]) < len(group):
            shared.append(paths(group))
        if len({one.label for one in labelled(group) if one.label}) > 1:
            conflicts.append(labelled(group))
    splits = {
        name: SplitSummary(images.origin, len(images), _class_counts(images), _sizes(*found.sizes(number)))
        for number, (name, images) in enumerate(named.items())
    }
    unreadable = list(map(Unreadable, paths(list(found.unreadable)), found.unreadable.values()))
    return CheckResult(
        splits, unreadable, duplicates, shared, conflicts, list(map(labelled, found.near_copies())), refusal
    )


def _open(recipe: Recipe) -> tuple[dict[str, Dataset], str | None]:
    """As training would, with nothing held out. Where it would refuse, each set is still worth a look by itself."""
    refuse_unread_keys(recipe)
    located = locate_splits(recipe.data, recipe.task)
    has_validation = not isinstance(located["val"], float)
    recipe = recipe.changed(data=located if has_validation else located | {"val": 0.0})
    data, refusal = recipe.data, None

    def apart(path: object) -> Dataset:
        return open_split(str(path), data, _SYNTHETIC_SIZE, needs_labels=False)

    def each_apart() -> Splits:
        val = validation_paths(data) if has_validation else {}
        return Splits(apart(data.train), {name: apart(path) for name, path in val.items()})

    try:
        if recipe.task == "recognize":
            splits = open_identity_splits(recipe, _SYNTHETIC_SIZE)
        else:
            splits = each_apart() if recipe.task == "dino" else open_splits(data, recipe.seed, _SYNTHETIC_SIZE)
    except BadInputError as error:
        with quiet():
            splits, refusal = each_apart(), str(error)
    val = {"val.train" if name == "train" else name: images for name, images in splits.val.items()}
    return {"train": splits.train} | val, refusal


def _class_counts(images: Dataset) -> dict[str, int]:
    return {name: count for name, count in zip(images.classes, images.class_counts().tolist(), strict=True) if name}


def _sizes(widths: npt.NDArray[np.int32], heights: npt.NDArray[np.int32]) -> Sizes | None:
    if not len(widths):
        return None
    order = np.argsort(widths.astype(np.int64) * heights, kind="stable")
    return Sizes(*((int(widths[place]), int(heights[place])) for place in order[[0, len(order) // 2, -1]]))

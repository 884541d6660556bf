"""`check`."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import numpy.typing as npt

from parfocal.api.label_review import ReviewFiles, check_reviewable, review_labels
from parfocal.api.recipes import AnySource, recipe_from
from parfocal.config.draft import Overrides
from parfocal.config.recipe import Recipe
from parfocal.config.task_keys import refuse_unread_keys
from parfocal.core.errors import BadInputError
from parfocal.core.messages import quiet
from parfocal.data.audit.scan import Audit, Place
from parfocal.data.audit.wrong_labels import SuspectLabel
from parfocal.data.dataset import Dataset
from parfocal.data.splits.locator import locate_splits
from parfocal.data.splits.splitter import SampleGroups
from parfocal.data.splits.task_data import task_data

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
    """`train`, each validation set, and `test`."""
    unreadable: list[Unreadable]
    duplicates: list[list[str]]
    """Groups of the same image within one split."""
    shared: list[list[str]]
    """Groups of the same image in training and in another split."""
    conflicts: list[list[LabelledImage]]
    """Groups of the same image under different labels."""
    similar: list[list[LabelledImage]]
    """Groups of near-duplicates: bursts, video frames, and resized, mirrored or recoloured copies."""
    refusal: str | None
    """Why training would not start on this data, such as a class that only validation has."""
    groups: int = 0
    """How many the training images form, which no split parts."""
    grouped_by: list[str] = field(default_factory=list)
    """What groups them, beside near-duplicates."""
    left_out: list[str] = field(default_factory=list)
    """Validation and test images that training would not score, as they belong with images of an earlier split."""
    suspect_labels: list[SuspectLabel] | None = None
    """The most suspect first. None unless they were asked for."""
    written: list[Path] = field(default_factory=list)

    @property
    def has_failed(self) -> bool:
        """Duplicates alone do little harm, near-duplicates are only a hint, and data may have no labels at all."""
        is_refused = self.refusal is not None and bool(self.splits["train"].class_counts)
        return bool(self.unreadable or self.shared or self.conflicts) or is_refused


def check(
    data: AnySource,
    overrides: Overrides = (),
    *,
    labels: bool = False,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> CheckResult:
    """Decode every image of a data set, or of the data that a recipe names, and report what is wrong with it.

    With `labels`, pretrained networks also rank the labels that look wrong. `output` gets those as `.csv`, and with
    thumbnails as `.html` beside it. A file that Parfocal did not write is replaced only with `overwrite`.
    """
    if output is not None and not labels:
        raise BadInputError("-o writes the suspect labels, so it goes with --labels.")
    files = None if output is None else ReviewFiles(output, overwrite)
    recipe = recipe_from(data, overrides, trust_code=True)  # none of its code is imported here
    named, refusal = _open(recipe)
    sets = list(named.values())
    if labels:
        check_reviewable(recipe, sets, refusal)
    found = Audit(sets)
    ties = SampleGroups.among(sets, recipe.data.group, most_decoded=math.inf, audit=found)
    repeats = ties.repeats(sets, has_test="test" in named)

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
    suspects = review_labels(recipe, sets, ties.groups, files) if labels else None
    return CheckResult(
        splits,
        unreadable,
        duplicates,
        shared,
        conflicts,
        list(map(labelled, found.near_copies(ties.copies.links))),
        refusal,
        groups=len(np.unique(ties.groups[: len(sets[0])])),
        grouped_by=[grouping.title for grouping in ties.groupings],
        left_out=[
            images.name(at)
            for images, own in zip(sets[1:], repeats, strict=True)
            for at in np.flatnonzero(own).tolist()
        ],
        suspect_labels=suspects,
        written=files.paths if files else [],
    )


def _open(recipe: Recipe) -> tuple[dict[str, Dataset], str | None]:
    """As training would, with nothing held out. Where it would refuse, each set is still worth a look by itself."""
    refuse_unread_keys(recipe)
    located = locate_splits(recipe)
    located |= {"val": 0.0} if isinstance(located["val"], float) else {}
    recipe = recipe.changed(data=located | {"group": False}, evaluate={"folds": None, "fold": None})
    refusal, own = None, task_data(recipe, _SYNTHETIC_SIZE)
    try:
        splits = own.open_for_check()
    except BadInputError as error:
        with quiet():
            splits, refusal = own.each_apart(), str(error)
    test = {} if splits.test is None else {"test": splits.test}
    val = {f"val.{name}" if name in ("train", "test") else name: images for name, images in splits.val.items()}
    return {"train": splits.train} | val | test, refusal


def _class_counts(images: Dataset) -> dict[str, int]:
    return {name: count for name, count in zip(images.classes, images.class_counts().tolist(), strict=True) if name}


def _sizes(widths: npt.NDArray[np.int32], heights: npt.NDArray[np.int32]) -> Sizes | None:
    if not len(widths):
        return None
    order = np.argsort(widths.astype(np.int64) * heights, kind="stable")
    return Sizes(*((int(widths[place]), int(heights[place])) for place in order[[0, len(order) // 2, -1]]))

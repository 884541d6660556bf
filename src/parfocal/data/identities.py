"""The data of a recognition run: identities to train on, and pairs of others to verify."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log
from parfocal.core.seeding import numpy_random
from parfocal.data.dataset import Dataset, Numbers
from parfocal.data.pairs import PairedImages, draw_pairs
from parfocal.data.sources.grids import GRID_SUFFIXES
from parfocal.data.sources.pair_lists import read_pair_list
from parfocal.data.sources.pair_pickles import read_pair_pickle
from parfocal.data.splits import Splits, open_split, validation_paths
from parfocal.recipe.schema import Recipe

_FEWEST_IDENTITIES = 2


def open_identity_splits(recipe: Recipe, size: tuple[int, int]) -> Splits:
    count = recipe.recognize.classes
    train = open_identities(str(recipe.data.train), recipe, size, count)
    if count is not None and len(train.classes) > count:
        raise BadInputError(
            f"{train.origin} has {len(train.classes):,} identities, and recognize.classes is {count:,}."
        )
    if isinstance(recipe.data.val, float):
        splits = _hold_out(train, recipe.data.val, recipe) if recipe.data.val else Splits(train, {})
    else:
        splits = Splits(train, dict(open_pairs(recipe, size)))
        for images in splits.val.values():
            _warn_of_overlap(train, images)
    if count is not None:
        return replace(splits, train=replace(splits.train, classes=Numbers(count)))
    if len(splits.train.classes) < _FEWEST_IDENTITIES:
        raise BadInputError(f"{train.origin} has only one identity. Name the folder that holds one folder for each.")
    return splits


def open_identities(where: str, recipe: Recipe, size: tuple[int, int], count: int | None = None) -> Dataset:
    data, depth = recipe.data, recipe.recognize.identity_depth
    if data.multi_label is True:
        raise BadInputError("Recognition needs one identity for each image. Leave data.multi_label out.")
    data = data.model_copy(update={"multi_label": False})
    return open_split(where, data, size, class_depth=None if depth == "auto" else depth, class_count=count)


def open_pairs(recipe: Recipe, size: tuple[int, int]) -> dict[str, PairedImages]:
    """The sets that `data.val` names by path."""
    return {name: _pairs_at(path, recipe, size) for name, path in validation_paths(recipe.data).items()}


def _pairs_at(path: Path, recipe: Recipe, size: tuple[int, int]) -> PairedImages:
    settings = recipe.recognize.verification
    if path.is_file() and path.suffix.lower() == ".bin":
        return read_pair_pickle(path)
    if path.is_file() and path.suffix.lower() in GRID_SUFFIXES:
        roots = [settings.root] if settings.root else [str(path.parent), *filter(None, [recipe.data.root])]
        if (pairs := read_pair_list(path, list(map(Path, roots)), recipe.data.table)) is not None:
            return pairs
    return draw_pairs(open_identities(str(path), recipe, size), settings.pairs, recipe.seed)


def _hold_out(images: Dataset, fraction: float, recipe: Recipe) -> Splits:
    """Whole identities, and first those with enough images for a pair."""
    settings = recipe.recognize.verification
    present, counts = np.unique(images.labels, return_counts=True)
    if len(present) < 2 * _FEWEST_IDENTITIES:
        raise BadInputError(
            f"{images.origin} has {len(present)} identities, too few to hold out two and train on two. "
            "Name others in data.val, or set data.val=0."
        )
    order = np.lexsort((numpy_random(recipe.seed, "hold-out").permutation(len(present)), counts < 2))
    most = min(settings.most_held_out, len(present) - _FEWEST_IDENTITIES)
    held = np.sort(present[order[: min(most, max(_FEWEST_IDENTITIES, round(len(present) * fraction)))]])
    is_held = np.isin(images.labels, held)
    train, val = images.subset(np.flatnonzero(~is_held)), images.subset(np.flatnonzero(is_held))
    if not isinstance(images.classes, Numbers):  # numbered identities keep their numbers
        names = tuple(images.classes[label] for label in np.setdiff1d(present, held))
        train = replace(train, labels=train.labels - np.searchsorted(held, train.labels), classes=names)
    return Splits(train, {"val": draw_pairs(val, settings.pairs, recipe.seed)})


def _warn_of_overlap(train: Dataset, val: Dataset) -> None:
    names = {val.classes[label] for label in np.unique(val.labels)}
    if shared := [name for label in np.unique(train.labels) if (name := train.classes[label]) in names]:
        log.warning(
            f"{len(shared):,} identities of {val.origin} are also in the training data, by their names: "
            f"{some_of(shared)}. Scores on them say little of new identities."
        )

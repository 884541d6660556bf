"""DINO's images. Labels, if there are any, serve only for k-NN accuracy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from parfocal.config.recipe import Recipe
from parfocal.config.sections.data import SYNTHETIC, Data
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log, quiet
from parfocal.data.dataset import Dataset
from parfocal.data.readers import find_splits, has_labels, is_table, open_dataset
from parfocal.data.readers.objects import image_key
from parfocal.data.splits.assignment import HELD_OUT, TEST, Assignment, Lineage
from parfocal.data.splits.sampling import stratified_sample
from parfocal.data.splits.sets import Splits, divided
from parfocal.data.splits.splitter import divide, undivided
from parfocal.data.splits.task_data import TaskData
from parfocal.data.stores import Files
from parfocal.models.weights.pretrained import is_hub_name
from parfocal.tasks.dino.config import DinoRecipe, Knn

_MOST_HELD_OUT = 0.1


@dataclass(frozen=True)
class Queries(Dataset):
    gallery: Dataset | None
    """The labelled images to search. None: each query searches the others."""


class DinoData(TaskData[DinoRecipe]):
    HOLD_OUT, LEARNS_LABELS = 0.0, False

    def open(self) -> Splits:
        recipe, data, reader = self.recipe, self.recipe.data, self.reader()
        # A finished model may be scored without any.
        train = reader.training(needs_labels=False) if data.train else Dataset.from_names("", Files(Path(), ()), ())
        if isinstance(data.val, float) and data.val and len(train.classes) < 2:
            raise BadInputError(
                f"data.val asks for k-NN accuracy, which needs labels, and {train.origin} has no class folders. "
                "Name labelled images in data.val, or set data.val=0."
            )
        given = self.scored_sets(reader, train)
        # Without labels, training on an image tells nothing of its class.
        is_gallery = len(train.classes) > 1 and recipe.dino.knn.gallery is None and bool(given or data.val)
        can_leak = is_gallery or (isinstance(data.val, float) and data.val > 0)
        splits = divided(train, given, recipe, self.lineage, _divide if can_leak else undivided)
        if recipe.dino.knn.gallery and not splits.val and splits.test is None:
            raise BadInputError("dino.knn.gallery needs labelled images to search it for. Name them in data.val.")
        if splits.val and data.multi_label is True:
            raise BadInputError(
                "k-NN accuracy needs one label for each image. Set data.multi_label=false, or data.val=0."
            )
        sets = splits.val | ({} if splits.test is None else {TEST: splits.test})
        scored = {name: self._queries(name, images, splits.train) for name, images in sets.items()}
        galleries = {name: one.gallery for name, one in scored.items() if one.gallery is not None}
        test = scored.pop(TEST, None)
        return replace(splits, val=dict(scored), test=test, galleries=galleries)

    def own_validation(self, train: Path, val: Path | None) -> str | None:
        if val is not None and not has_labels(val, self.recipe.data):
            log.info(f"{val} has no class folders or labels, so it gives no k-NN accuracy.")
            val = None
        return self._from_training_labels(train) if val is None else str(val)

    def check_test(self, images: Dataset) -> None:
        _check_classes(images)

    def open_for_check(self) -> Splits:
        splits = self.each_apart()
        own = _same_as(splits.train, splits.val)
        return replace(splits, val={name: images for name, images in splits.val.items() if name not in own})

    def _from_training_labels(self, train: Path) -> str | None:
        """Pretrained weights can be made worse, so any labels that there are watch over them."""
        model, data, stored = self.recipe.model, self.recipe.data, self.lineage.assignment
        is_pretrained = is_hub_name(model.name) if model.pretrained == "auto" else model.pretrained is not False
        began_without = self.lineage.is_of_first_release or (stored is not None and HELD_OUT not in stored.parts)
        if not is_pretrained or began_without or data.multi_label is True or data.train == SYNTHETIC:
            return None
        with quiet():  # they are read again
            images = self.reader().read(str(train), needs_labels=False)
        if len(images.classes) < 2 or images.label_sets is not None:
            return None
        # Each image can be matched with all others where they are few. A table would give only its rows for `val`.
        share = self.recipe.dino.knn.gallery_samples / len(images)
        return str(train) if share >= 1 and not is_table(str(train)) else f"{min(share, _MOST_HELD_OUT):.9f}"

    def _queries(self, name: str, images: Dataset, train: Dataset) -> Queries:
        gallery = choose_gallery(self.recipe.dino.knn, train, images, self.recipe.seed, self.recipe.data)
        _check_classes(images := images if gallery is None else images.relabelled(gallery.classes, "the gallery"))
        log.info(f"k-NN matches each image of {name} with {'the others' if gallery is None else gallery.origin}.")
        return Queries(**vars(images), gallery=gallery)


def choose_gallery(settings: Knn, train: Dataset, queries: Dataset, seed: int, data: Data) -> Dataset | None:
    """The labelled images to search, which are never the queries. None: each query searches the others."""
    if settings.gallery is not None:
        train = open_dataset(find_splits(Path(settings.gallery), data).train, data)
    elif not set(queries.classes) <= set(train.classes):
        return None
    sample = stratified_sample(train, settings.gallery_samples, seed)
    asked = {image_key(queries, index) for index in range(len(queries))}
    others = np.flatnonzero([image_key(sample, index) not in asked for index in range(len(sample))])
    return sample.subset(others) if len(others) else None


def _check_classes(images: Dataset) -> None:
    if len(images.classes) < 2:
        raise BadInputError(f"k-NN accuracy needs two classes or more, and {images.origin} has one.")


def _divide(train: Dataset, given: Mapping[str, Dataset], recipe: Recipe, lineage: Lineage, request: str) -> Assignment:
    """Validating on the training images is sound here, as the gallery never holds the queries."""
    own = _same_as(train, given)
    assignment = divide(train, {name: given[name] for name in given if name not in own}, recipe, lineage, request)
    whole = undivided(train, given, recipe, lineage, request)
    leaks = dict.fromkeys(own, "the training images are matched with each other, and near-duplicates flatter that")
    return replace(assignment, parts={**whole.parts, **assignment.parts}, leaks={**assignment.leaks, **leaks})


def _same_as(train: Dataset, sets: Mapping[str, Dataset]) -> list[str]:
    return [name for name, images in sets.items() if images.fingerprint() == train.fingerprint()]

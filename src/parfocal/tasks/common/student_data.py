"""The images that a student trains on: the labelled ones, and then those that its teacher has labelled."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from parfocal.core.seeding import numpy_random
from parfocal.data.caches.disk import with_caches
from parfocal.data.dataset import Dataset, Indices, Values
from parfocal.data.joined import joined_store
from parfocal.data.splits.sampling import sampled
from parfocal.data.splits.sets import Splits
from parfocal.data.splits.unlabelled import open_unlabelled
from parfocal.training.setup.known_features import KnownFeatures
from parfocal.training.setup.request import BuildRequest


@dataclass(frozen=True)
class StudentData:
    unlabelled: Dataset
    """All that `data.unlabelled` names."""
    images: Dataset
    """Of both sets, in order. The task gives them their labels."""
    targets: Values
    """A row for each: its own label, or the teacher's."""
    rows: Indices
    features: Values
    """Of those `rows`, where the teacher has the student's network."""

    def known_features(self, request: BuildRequest[Any]) -> KnownFeatures | None:
        features = torch.from_numpy(self.features)
        return KnownFeatures(request.preprocessing, self.rows, features) if len(features) else None

    @classmethod
    def of(cls, request: BuildRequest[Any], splits: Splits, labels_of: Callable[[Dataset], Any]) -> Self | None:
        """In a dry run, `plan` and `align`, the labels of the training images stand in for a teacher's."""
        recipe, train, pseudo = request.recipe, splits.train, request.pseudo_labels
        if recipe.data.unlabelled is None:
            return None
        unlabelled = open_unlabelled(recipe.data, splits.train, request.preprocessing.size)
        labels = labels_of(train).astype(np.float32)
        # A resume goes on to refuse other images, and says how they differ.
        if pseudo is not None and pseudo.about.source == unlabelled.fingerprint():
            indices, targets = pseudo.indices[pseudo.held_out :], pseudo.targets[pseudo.held_out :]
            features = pseudo.features[pseudo.held_out :]
        else:
            indices, features = np.arange(len(unlabelled))[: recipe.unlabelled.samples], labels[:0]
            targets = labels[numpy_random(recipe.seed, "stand-ins").randint(len(labels), size=len(indices))]
        rows, own = np.arange(len(train) + len(indices)), train.group_numbers()
        groups = np.append(own, own.max() + 1 + np.arange(len(indices)))
        store = joined_store([train, unlabelled.subset(indices)])
        images = Dataset(train.origin, store, rows, 0 * rows, train.classes, groups=groups)
        return cls(unlabelled, images, np.concatenate([labels, targets]), rows[len(train) :][: len(features)], features)


def ready_to_train(
    request: BuildRequest[Any], splits: Splits, images: Dataset, both: StudentData | None
) -> tuple[Splits, Dataset]:
    """The run's splits and the `images` that it trains on, as they are to be sampled and cached."""
    recipe = request.recipe
    val = sampled(splits.val, recipe.evaluate.samples, recipe.seed)
    cached = with_caches(replace(splits, train=images, val=val), recipe, request.preprocessing)
    return cached if both is None else replace(cached, train=splits.train, unlabelled=both.unlabelled), cached.train

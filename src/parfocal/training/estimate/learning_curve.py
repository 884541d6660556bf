"""Whether more labelled images would help: what a head on frozen features gains from half of them to all."""

import math
from typing import Self

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from parfocal.core.metrics import Metric
from parfocal.core.seeding import numpy_random
from parfocal.data.dataset import Dataset
from parfocal.training.setup.linear_probe import MOST_CLASSES, Probe, Sample

_MOST_IMAGES = 1000
_FEWEST_GROUPS, _FEWEST_PER_CLASS = 40, 4
_WORTH_LABELLING = 0.1
"""Of the errors: what a doubling must remove."""


class LearningCurve(BaseModel):
    metric: Metric
    images: int
    with_half: float
    with_all: float
    is_rising: bool

    @classmethod
    def of(cls, probe: Probe, images: Dataset, features: Tensor, seed: int) -> Self | None:
        """Each half is cross-validated by itself, so each image is scored with half of the others and with all."""
        some = np.sort(numpy_random(seed, "learning curve").permutation(len(images))[:_MOST_IMAGES])
        sample, features = Sample(images.subset(some), np.flatnonzero(images.class_counts())), features[some].double()
        groups, classes = len(np.unique(sample.images.group_numbers())), len(sample.classes)
        if groups < max(_FEWEST_GROUPS, _FEWEST_PER_CLASS * classes) or classes > MOST_CLASSES:
            return None
        errors, with_all = probe(sample, features, seed)
        gains, with_half, is_odd = -errors, 0.0, sample.folds(seed) % 2 > 0
        for half in map(np.flatnonzero, (is_odd, ~is_odd)):
            if len(half) < _FEWEST_GROUPS / 4:
                return None
            own, score = probe(sample.subset(half), features[half], seed)
            gains[half] += own
            with_half += score * len(half) / len(some)
        least = max(gains.std(ddof=1) / math.sqrt(len(gains)), _WORTH_LABELLING * errors.mean())
        is_rising = bool(gains.mean() > least and with_all > with_half)
        return cls(metric=probe.metric, images=len(some), with_half=with_half, with_all=with_all, is_rising=is_rising)

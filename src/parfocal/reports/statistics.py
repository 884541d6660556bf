"""95 % confidence intervals, and calibration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt

from parfocal.core.intervals import Interval, wilson
from parfocal.tasks.recognize.verification import FOLDS

Floats = npt.NDArray[np.float64]

CALIBRATION_BINS = 15
_STUDENT = 2.2621571628
"""The 97.5 % quantile of Student's t, for the nine degrees of freedom of the folds."""


def over_classes(mean: float, sizes: Sequence[float]) -> Interval:
    """For a mean of one share per class: Wilson's, at the number of images that would give it the same variance."""
    return wilson(mean, len(sizes) ** 2 / sum(1 / size for size in sizes))


def over_folds(mean: float, deviation: float, pairs: int) -> Interval:
    """Student's, from the folds' standard deviation. Folds can agree by chance, so never narrower than Wilson's."""
    reach = _STUDENT * deviation / math.sqrt(FOLDS - 1) if pairs >= FOLDS else 0.0
    low, high = wilson(mean, pairs)
    return max(0.0, min(low, mean - reach)), min(1.0, max(high, mean + reach))


def of_difference(value: float, interval: Interval, base: float, base_interval: Interval) -> Interval:
    """Newcombe's, for `value − base`. It takes the two as independent, so on the same images it is too wide."""
    below = math.hypot(value - interval[0], base_interval[1] - base)
    above = math.hypot(interval[1] - value, base - base_interval[0])
    return value - base - below, value - base + above


@dataclass(frozen=True)
class Reliability:
    """Of each bin of scores that is not empty. The bins are equally wide, and include their upper edge."""

    counts: npt.NDArray[np.int64]
    scores: Floats
    accuracies: Floats

    @classmethod
    def of(cls, scores: Floats, is_right: npt.NDArray[np.bool_]) -> Self:
        bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], scores)
        counts = np.bincount(bins)
        used = counts > 0
        mean_scores, accuracies = (np.bincount(bins, values)[used] / counts[used] for values in (scores, is_right))
        return cls(counts[used], mean_scores, accuracies)

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(np.average(np.abs(self.scores - self.accuracies), weights=self.counts))

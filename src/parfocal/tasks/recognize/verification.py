"""Telling pairs of one identity from pairs of two, by the distance of their embeddings."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from parfocal.data.dataset import Mask

Distances = npt.NDArray[np.float64]
"""Squared, between unit vectors: 2 − 2·cosine."""

FOLDS = 10
_THRESHOLDS = np.arange(0, 4, 0.01)
_ROC_POINTS = 60


def is_sorted(same: Mask) -> bool:
    """Whether most consecutive folds would hold one kind of pair."""
    folds = np.array_split(same, min(FOLDS, len(same)))
    return len(same) >= 2 * FOLDS and 2 * sum(len(set(fold)) == 1 for fold in folds) > len(folds)


def fold_accuracies(distances: Distances, same: Mask) -> Distances:
    """Each fold's accuracy at the lowest threshold that is best on the others."""
    count = min(FOLDS, len(same))
    folds = np.array_split(np.arange(len(same)), count)
    if is_sorted(same):
        folds = [np.argsort(same, kind="stable")[fold::count] for fold in range(count)]
    right = np.stack([_right(distances[fold], same[fold]) for fold in folds])
    chosen = (right.sum(0) - right).argmax(1)
    return np.array([right[place, chosen[place]] / len(fold) for place, fold in enumerate(folds)])


def best_cosine(distances: Distances, same: Mask) -> float:
    """The threshold to deploy: of those that are best on all pairs, the middle one."""
    right = _right(distances, same)
    best = _THRESHOLDS[right == right.max()]
    return round(1 - float(best[len(best) // 2]) / 2, 3)


@dataclass(frozen=True)
class Roc:
    genuine: Distances
    impostors: Distances
    """Both sorted."""

    @classmethod
    def of(cls, distances: Distances, same: Mask) -> "Roc":
        return cls(np.sort(distances[same]), np.sort(distances[~same]))

    def true_accept_rate(self, false_accept_rate: float) -> float:
        """At the loosest threshold that accepts no more than this share of the impostors."""
        limit = self.impostors[int(false_accept_rate * len(self.impostors) + 1e-9)]
        return float(np.searchsorted(self.genuine, limit) / len(self.genuine))

    def points(self) -> dict[str, list[float]]:
        """Evenly spaced on a logarithmic axis of false accepts."""
        count = len(self.impostors)
        accepted = np.unique(np.geomspace(1, count, _ROC_POINTS).astype(int)) - 1
        return {
            "far": (accepted / count).round(7).tolist(),
            "tar": [round(self.true_accept_rate(number / count), 5) for number in accepted],
            "cosine": (1 - self.impostors[accepted] / 2).round(4).tolist(),
        }


def _right(distances: Distances, same: Mask) -> npt.NDArray[np.int64]:
    """How many pairs each threshold gets right."""
    genuine, impostors = (np.searchsorted(np.sort(distances[kind]), _THRESHOLDS) for kind in (same, ~same))
    return np.asarray(genuine + np.count_nonzero(~same) - impostors, np.int64)

"""Which of two candidates is to be preferred, from the errors of each on the same images."""

import math
from collections.abc import Sequence

import numpy as np

from parfocal.data.dataset import Floats, Indices

_WORTH_THE_COST = 0.1
"""The least share of the errors that a dearer candidate must remove."""
_NEGLIGIBLE = 0.005
"""Half a point of accuracy, or of R²."""


def left_by_fine_tuning(images: int) -> float:
    """The share of a frozen backbone's errors that fine-tuning is expected to leave.

    It takes about a quarter on 300 images. It keeps gaining from more images after a linear head has ceased to.
    """
    return float(min(0.9, 0.75 * (images / 300) ** -0.15))


def beats(dearer: Floats, cheaper: Floats) -> bool:
    gains = cheaper - dearer
    return bool(gains.mean() > max(_standard_error(gains), _WORTH_THE_COST * cheaper.mean(), _NEGLIGIBLE))


def clearly_loses(dearer: Floats, cheaper: Floats) -> bool:
    losses = dearer - cheaper
    return bool(losses.mean() > _standard_error(losses))


def winner(errors: Sequence[Floats]) -> int:
    """Of candidates in the order of their cost."""
    leader = 0
    for place, own in enumerate(errors):
        leader = place if beats(own, errors[leader]) else leader
    return leader


def luck(expected: Sequence[Floats], measured: Sequence[Floats], folds: Indices) -> float:
    """How many times the winner's errors are made if each fold is scored by the winner on the other folds."""
    if len(np.unique(folds)) < 2:
        return 1.0
    nested = sum(
        measured[winner([own[folds != fold] for own in expected])][folds == fold].sum() for fold in np.unique(folds)
    )
    return float(max(1.0, nested / max(measured[winner(expected)].sum(), 1e-9)))


def _standard_error(values: Floats) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.inf

"""Labels that the other images speak against."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields

import numpy as np

from parfocal.core.io.csv_table import Rows
from parfocal.data.audit.ridge import cross_val_predict
from parfocal.data.dataset import Dataset, Floats, Indices, Values

MOST_IMAGES, MOST_CELLS = 50_000, 50_000_000
"""Cells are images times classes. All of them are held in memory."""
_SHARPNESS = np.geomspace(1, 64, 13)
_WRONG_AT_FIRST_SIGHT = 0.05
_LEAST_WEIGHT = 1e-3


@dataclass(frozen=True)
class Suspect:
    index: int
    suggested: str
    score: float
    """How strongly the other images speak against its label, up to 1."""


@dataclass(frozen=True)
class SuspectLabel:
    path: str
    label: str
    suggested: str
    score: float


def can_be_judged(sets: Sequence[Dataset]) -> bool:
    images, classes = sum(map(len, sets)), len(sets[0].classes)
    return classes > 1 and images <= MOST_IMAGES and images * classes <= MOST_CELLS


def suspect_classes(sets: Sequence[Dataset], features: Values, groups: Indices) -> list[Suspect]:
    classes = sets[0].classes
    truth = np.concatenate([images.all_labels().flags(len(classes)) for images in sets]).astype(float)
    scores = cross_val_predict(features, truth, groups, np.ones(len(truth)))
    if any(images.label_sets is not None for images in sets):
        against = np.abs(scores.clip(0, 1) - truth).max(1)
        suggested = ("; ".join(classes[label] for label in np.flatnonzero(own).tolist()) for own in scores > 0.5)
        return ranked(against, against > 0.5, list(suggested))
    # A wrong label also misleads the head about its neighbours, so a second head trusts the doubtful ones less.
    chance = _chance_of_label(scores, truth)
    trust = (1 - _WRONG_AT_FIRST_SIGHT) * chance / _likelihood(chance, len(classes))
    scores = cross_val_predict(features, truth, groups, trust.clip(_LEAST_WEIGHT))
    labels, likeliest = truth.argmax(1), scores.argmax(1)
    # Nothing can speak for a class whose images all belong together.
    has_others = np.bincount(np.unique(np.stack([labels, groups]), axis=1)[0], minlength=len(classes))[labels] > 1
    suggested = (classes[label] for label in likeliest.tolist())
    return ranked(1 - _chance_of_label(scores, truth), (likeliest != labels) & has_others, list(suggested))


def ranked(scores: Floats, are_suspect: np.ndarray, suggested: Sequence[str]) -> list[Suspect]:
    order = np.argsort(-scores, kind="stable")
    return [Suspect(at, suggested[at], round(float(scores[at]), 4)) for at in order[are_suspect[order]].tolist()]


def located(sets: Sequence[Dataset], index: int) -> tuple[Dataset, int]:
    return (sets[0], index) if index < len(sets[0]) else located(sets[1:], index - len(sets[0]))


def labelled(sets: Sequence[Dataset], suspects: Sequence[Suspect]) -> list[SuspectLabel]:
    places = ((*located(sets, one.index), one) for one in suspects)
    return [
        SuspectLabel(images.name(at), images.label_text(at), one.suggested, one.score) for images, at, one in places
    ]


def suspect_table(suspects: Sequence[SuspectLabel]) -> Rows:
    return iter([[field.name for field in fields(SuspectLabel)], *map(astuple, suspects)])


def _chance_of_label(scores: Floats, truth: Floats) -> Floats:
    """By a softmax whose sharpness makes the labels likeliest, given that a few are wrong."""
    powers = (np.exp(sharpness * (scores - scores.max(1, keepdims=True))) for sharpness in _SHARPNESS)
    chances: list[Floats] = [(own * truth).sum(1) / own.sum(1) for own in powers]
    return max(chances, key=lambda chance: np.log(_likelihood(chance, truth.shape[1])).sum())


def _likelihood(chance: Floats, classes: int) -> Floats:
    return (1 - _WRONG_AT_FIRST_SIGHT) * chance + _WRONG_AT_FIRST_SIGHT * (1 - chance) / (classes - 1)

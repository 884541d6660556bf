"""Whether a change of the images, such as a crop or a flip, leaves every class as distinct as it was."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from parfocal.data.dataset import Dataset, Floats, Mask
from parfocal.training.setup.crop_and_flip import Verdict
from parfocal.training.setup.linear_probe import BEYOND_CHANCE, MOST_CLASSES, Sample

_NOTICEABLE_LOSS, _LARGE_LOSS = 0.02, 0.1
"""Of the area under the ROC curve. The first counts if it is beyond its sampling error, the second always."""
_BEYOND_ERROR = 2.0


_LEAST_AREA = {"flip": 0.6, "crop": 0.8, "own frame": 0.8, "turn": 0.8, "light": 0.8}
"""Two classes that mirror each other and that the probe cannot tell apart give 0.5. But much of a class can lie at
the border, too small for the probe to see, while the rest is told apart quite well."""
TOO_FEW = "classes of so few images"


@dataclass(frozen=True)
class Separability:
    head_width: int
    multi_label: bool = False

    def sample(self, train: Dataset, seed: int, size: int) -> Sample | str:
        if len(train.classes) > MOST_CLASSES:
            return f"each of {len(train.classes):,} classes"
        return sample if len((sample := Sample.of(train, seed, size)).classes) > 1 else TOO_FEW

    def verdicts(self, sample: Sample, features: Tensor, questions: Sequence[str], seed: int) -> list[Verdict]:
        before, *changed = sample.scores_under_changes(features, sample.truth, questions, seed)
        names = [sample.images.classes[label] for label in sample.classes]
        return [
            judge(before, after, sample.truth, names, _LEAST_AREA[question], multi_label=self.multi_label)
            for question, after in zip(questions, changed, strict=True)
        ]


def judge(
    before: Floats, after: Floats, truth: Mask, names: Sequence[str], least_area: float, *, multi_label: bool
) -> Verdict:
    """From held-out scores of (images, classes), of the images as they are and once changed.

    Classes are compared two by two, as two that mirror each other would vanish in a mean over many. A probe that
    cannot tell two apart cannot show a loss either, so each pair must also reach `least_area` under the ROC curve.
    """
    verdict, scores = Verdict(is_harmless=True), np.stack([before, after])
    for title, margins, has, lacks in _comparisons(scores, truth, names, multi_label):
        if min(has.sum(), lacks.sum()) < 2:
            verdict = Verdict(subject=title)
            continue
        wins = (np.sign(margins[:, has, None] - margins[:, None, lacks]) + 1) / 2
        (ones, others), losses, area = wins.shape[1:], wins[0] - wins[1], wins[1].mean()
        error = math.sqrt(losses.mean(1).var(ddof=1) / ones + losses.mean(0).var(ddof=1) / others)  # DeLong's
        if losses.mean() > max(_NOTICEABLE_LOSS, _BEYOND_ERROR * error):
            return Verdict(is_harmful=True, subject=title)
        by_chance = 0.5 + BEYOND_CHANCE * math.sqrt((ones + others + 1) / (12 * ones * others))  # Mann and Whitney's
        if losses.mean() > _LARGE_LOSS or area < max(least_area, by_chance):
            verdict = Verdict(subject=title)
    return verdict


def _comparisons(
    scores: Floats, truth: Mask, names: Sequence[str], multi_label: bool
) -> Iterator[tuple[str, Floats, Mask, Mask]]:
    """Each with its title, the scores that decide it, and the images on either side."""
    for one, name in enumerate(names if multi_label else ()):
        if not truth[:, one].all():
            yield f"{name!r} and its absence", scores[..., one], truth[:, one], ~truth[:, one]
    for one, other in itertools.combinations(range(len(names)), 2):
        has, lacks = truth[:, one] & ~truth[:, other], truth[:, other] & ~truth[:, one]
        if not multi_label or (has.any() and lacks.any()):  # one label may imply another
            yield f"{names[one]!r} and {names[other]!r}", scores[..., one] - scores[..., other], has, lacks

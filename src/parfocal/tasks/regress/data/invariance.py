"""Whether a flip or a shift leaves the targets as they were. A flip turns an angle round; a shift moves a position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from parfocal.data.dataset import Dataset, Floats
from parfocal.tasks.regress.data.reader import valued
from parfocal.tasks.regress.model import Target
from parfocal.tasks.regress.units import medians_and_spreads
from parfocal.training.setup.crop_and_flip import Verdict
from parfocal.training.setup.linear_probe import BEYOND_CHANCE, Sample

_LEAST_EXPLAINED = 0.2
"""Of a target's variance. A probe that explains less cannot show a loss either."""
_NOTICEABLE_LOSS, _LARGE_LOSS = 0.05, 0.2
"""Of what it explains. The first counts if it is beyond its sampling error, the second always."""
_BEYOND_ERROR = 2.0
_FEWEST = 10


@dataclass(frozen=True)
class Invariance:
    targets: Sequence[Target]

    @property
    def head_width(self) -> int:
        return len(self.targets)

    def sample(self, train: Dataset, seed: int, size: int) -> Sample | str:
        return Sample.of(train, seed, size) if len(train) >= _FEWEST else "so few images"

    def verdicts(self, sample: Sample, features: Tensor, questions: Sequence[str], seed: int) -> list[Verdict]:
        truth = scaled_values(self.targets, sample)
        before, *changed = sample.scores_under_changes(features, np.nan_to_num(truth), questions, seed)
        return [judge_values(before, after, truth, [target.name for target in self.targets]) for after in changed]


def scaled_values(targets: Sequence[Target], sample: Sample) -> Floats:
    """With outliers drawn in, so that a probe by least squares can bear them."""
    medians, spreads = (part.numpy() for part in medians_and_spreads(targets))
    return np.asarray(((valued(sample.images).values - medians) / spreads).clip(-3, 3))


def judge_values(before: Floats, after: Floats, truth: Floats, names: Sequence[str]) -> Verdict:
    """From held-out predictions of (images, targets), of the images as they are and once changed."""
    verdict = Verdict(is_harmless=True)
    for name, one, other, true in zip(map(repr, names), before.T, after.T, truth.T, strict=True):
        one, other, true = (part[~np.isnan(true)] for part in (one, other, true))
        if len(true) < _FEWEST or not np.ptp(true):
            verdict = Verdict(subject=name)
            continue
        # Training would learn a constant offset away.
        errors, changed = (np.square(part - true - np.mean(part - true)) for part in (one, other))
        explained, losses = true.var() - errors.mean(), changed - errors
        error = losses.std(ddof=1) / math.sqrt(len(true))
        if explained > 0 and losses.mean() > max(_NOTICEABLE_LOSS * explained, _BEYOND_ERROR * error):
            return Verdict(is_harmful=True, subject=name)
        least = max(_LEAST_EXPLAINED, BEYOND_CHANCE**2 / len(true))
        if explained < least * true.var() or losses.mean() > _LARGE_LOSS * explained:
            verdict = Verdict(subject=name)
    return verdict

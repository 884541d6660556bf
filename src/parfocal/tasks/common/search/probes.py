"""How wrong a cross-validated linear head is about each image. Smooth errors tell two backbones apart on few images."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from parfocal.core.metrics import Metric
from parfocal.data.dataset import Floats
from parfocal.training.setup.linear_probe import Sample

_PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0)
_SHARPNESS = np.geomspace(1, 64, 13)


class ClassProbe:
    """Half the Brier score, which is near the error rate."""

    metric = Metric("Accuracy")

    def __call__(self, sample: Sample, features: Tensor, seed: int) -> tuple[Floats, float]:
        truth, tried = sample.truth, []
        for scores in _held_out_scores(sample, features, truth.astype(float), seed):
            chances = torch.from_numpy(scores * _SHARPNESS[:, None, None]).softmax(-1).numpy()
            accuracy = float(truth[np.arange(len(truth)), scores.argmax(1)].mean())
            tried += [(errors, accuracy) for errors in np.square(chances - truth).sum(-1) / 2]
        return min(tried, key=lambda one: one[0].mean())


@dataclass(frozen=True)
class ValueProbe:
    """The squared error, as a share of the variance. It serves for several labels too."""

    targets: Callable[[Sample], Floats]
    """(images, targets), and NaN where one is missing."""
    metric = Metric("R²", "none")

    def __call__(self, sample: Sample, features: Tensor, seed: int) -> tuple[Floats, float]:
        truth = np.ma.masked_invalid(self.targets(sample))
        centred = (truth - truth.mean(0)).filled(0)
        tried = (
            np.square(scores.clip(centred.min(0), centred.max(0)) - centred) * ~np.ma.getmaskarray(truth)
            for scores in _held_out_scores(sample, features, centred, seed)
        )
        errors = min(tried, key=np.sum).sum(1) / max(np.square(centred).sum(1).mean(), 1e-12)
        return errors, float(1 - errors.mean())


def _held_out_scores(sample: Sample, features: Tensor, targets: Floats, seed: int) -> list[Floats]:
    return [sample.held_out_scores(features[None], targets, seed, penalty)[0] for penalty in _PENALTIES]

"""Fitting a linear head on frozen features: to start a fine-tune from, or as a probe of the features."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from parfocal.core.contracts import Runner
from parfocal.core.seeding import numpy_random
from parfocal.data.dataset import Dataset, Indices
from parfocal.data.splits.hold_out import folds
from parfocal.inference.features import completed_features
from parfocal.training.setup.known_features import KnownFeatures

PerSampleLoss = Callable[[Tensor, Tensor], Tensor]
Head = tuple[Tensor, Tensor]

MOST_FOR_FOLDS = 3000
"""With more training images, a hold-out is large enough to speak for itself."""
_PRIOR_LOGIT_SPREADS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
"""Strengths of the penalty, strongest first, as the standard deviation of the logits that each one expects."""
_SPREAD_WITHOUT_CHECK = 4.0
_CHECK_ONE_IN = 5
_FOLDS = 10
_ITERATIONS = 60


@dataclass(frozen=True)
class Embedded:
    """Labelled images as features."""

    features: Tensor
    truth: Tensor
    """(images, classes), with a flag for each label."""
    labels: Indices
    """To stratify by."""
    groups: Indices
    indices: Indices | None = None
    """Of the images that could be read."""

    @classmethod
    def of(cls, runner: Runner, images: Dataset, title: str, known: KnownFeatures | None = None) -> Self:
        indices, features = completed_features(runner, images, title, known)
        images = images.subset(indices.numpy())
        truth = torch.from_numpy(images.all_labels().flags(len(images.classes)))
        return cls(features, truth, images.labels, images.group_numbers(), indices.numpy())

    def joined(self, other: Self) -> Self:
        """With images of other groups."""
        features, truth = torch.cat([self.features, other.features]), torch.cat([self.truth, other.truth])
        groups = np.append(self.groups, other.groups + self.groups.max() + 1)
        return type(self)(features, truth, np.append(self.labels, other.labels), groups)

    def folds(self, count: int, seed: int) -> Tensor:
        hashes = numpy_random(seed, "head").random_sample(len(self.labels))
        return torch.from_numpy(folds(self.labels, self.groups, hashes, count, np.zeros(len(hashes), bool)))


def fit_linear_head(images: Embedded, loss: PerSampleLoss, seed: int, *, with_bias: bool) -> Head:
    """The (classes, width) weight and the bias that minimise the loss under an L2 penalty.

    The penalty is chosen on a fifth of the groups of these same training images, so no validation image has a say.
    """
    scaled, centre, length = _standardised(images.features, with_bias)
    head, spread = _choose_penalty(images, scaled, loss, seed, with_bias)
    weight, bias = _minimise(head, scaled, images.truth.to(scaled.dtype), loss, spread, with_bias)
    return weight / length, bias - weight @ centre / length


def out_of_fold_logits(images: Embedded, loss: PerSampleLoss, seed: int, *, with_bias: bool) -> tuple[Tensor, Tensor]:
    """The indices of the images that can be left out, and the logits of each from a head fitted without its group."""
    logits, is_scored = torch.zeros_like(images.truth, dtype=images.features.dtype), torch.zeros(len(images.truth)) > 0
    for held, head in heads_without_folds(images, loss, seed, with_bias=with_bias):
        logits[held], is_scored = functional.linear(images.features[held], *head), is_scored | held
    return is_scored.nonzero().flatten(), logits[is_scored]


def heads_without_folds(
    images: Embedded, loss: PerSampleLoss, seed: int, *, with_bias: bool
) -> Iterator[tuple[Tensor, Head]]:
    """For each fold a flag for its images, and the head that is fitted on the others."""
    (scaled, centre, length), targets = (
        _standardised(images.features, with_bias),
        images.truth.to(images.features.dtype),
    )
    head, spread = _choose_penalty(images, scaled, loss, seed, with_bias)
    # Each fit starts from nothing: another's weights would bring the images along that it has seen.
    start, fold_of = (torch.zeros_like(head[0]), torch.zeros_like(head[1])), images.folds(_FOLDS, seed + 1)
    for fold in fold_of[fold_of >= 0].unique():
        held = fold_of == fold
        weight, bias = _minimise(start, scaled[~held], targets[~held], loss, spread, with_bias)
        yield held, (weight / length, bias - weight @ centre / length)


def _standardised(features: Tensor, with_bias: bool) -> tuple[Tensor, Tensor, Tensor]:
    centre = features.mean(0) if with_bias else features.new_zeros(features.shape[1])
    length = (features - centre).square().sum(1).mean().sqrt().clamp_min(1e-12)
    return (features - centre) / length, centre, length


def _choose_penalty(
    images: Embedded, scaled: Tensor, loss: PerSampleLoss, seed: int, with_bias: bool
) -> tuple[Head, float]:
    """Also the head that it was chosen with, to go on from."""
    targets, held = images.truth.to(scaled.dtype), images.folds(_CHECK_ONE_IN, seed) == _CHECK_ONE_IN - 1
    head = (scaled.new_zeros(targets.shape[1], scaled.shape[1]), scaled.new_zeros(targets.shape[1]))
    spread, lowest = _SPREAD_WITHOUT_CHECK, torch.inf
    for candidate in _PRIOR_LOGIT_SPREADS if held.any() else ():
        fitted = _minimise(head, scaled[~held], targets[~held], loss, candidate, with_bias)
        held_loss = float(loss(functional.linear(scaled[held], *fitted), targets[held]).mean())
        if held_loss >= lowest:
            break
        head, spread, lowest = fitted, candidate, held_loss
    return head, spread


def _minimise(
    start: Head, features: Tensor, targets: Tensor, loss: PerSampleLoss, spread: float, with_bias: bool
) -> Head:
    weight, bias = start[0].clone().requires_grad_(), start[1].clone().requires_grad_(with_bias)
    optimizer = torch.optim.LBFGS(
        [weight, bias] if with_bias else [weight], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        penalty = weight.square().sum() / (2 * spread**2)
        value = (loss(functional.linear(features, weight, bias), targets).sum() + penalty) / len(features)
        value.backward()
        return value.detach()

    optimizer.step(objective)
    return weight.detach(), bias.detach()

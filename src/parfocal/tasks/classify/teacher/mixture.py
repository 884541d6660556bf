"""A linear head that also learns from unlabelled features: semi-supervised linear discriminant analysis.

A few labels place the classes' means well enough, and say little of the directions in which the images of one class
differ. The unlabelled images show those. So a Gaussian for each class, with one covariance for all, is fitted to both
sets by expectation-maximisation. Its logits are added to those of the head from the labels alone, which holds it to
the labels where the classes are no clusters.
"""

import torch
from torch import Tensor
from torch.nn import functional

from parfocal.config.recipe import Evaluate
from parfocal.data.dataset import Dataset
from parfocal.semi_supervised.teacher import RefinedHead
from parfocal.tasks.classify.calibration import matching_temperature
from parfocal.tasks.classify.metrics import ClassifierScoring
from parfocal.tasks.common.linear_head import Embedded, Head, fit_linear_head, heads_without_folds

_DIRECTIONS, _IMAGES_PER_DIRECTION = 96, 3
_ROUNDS = 10
_SHRINKAGE = 0.1
_LABELLED_WEIGHT = 3.0
"""In the means."""


def mixture_head(
    train: Dataset, features: Tensor, unlabelled: Tensor, settings: Evaluate, seed: int
) -> RefinedHead | None:
    """None if it gets fewer of the labelled images right than the plain head does, by cross-validation."""
    truth = torch.from_numpy(train.all_labels().flags(len(train.classes)))
    if len(unlabelled) < len(train) or not truth.any(0).all():
        return None
    embedded = Embedded(features, truth, train.labels, train.group_numbers())
    if not (folds := list(heads_without_folds(embedded, _cross_entropy, seed, with_bias=True))):
        return None
    indices, mixture = torch.cat([held.nonzero()[:, 0] for held, _ in folds]), Mixture(features, unlabelled, truth)
    plain = torch.cat([functional.linear(features[held], *head) for held, head in folds])
    temperature = matching_temperature(plain, truth[indices], "softmax")
    logits = torch.cat(
        [functional.linear(features[held], *mixture.refined(_over(head, temperature), ~held)) for held, head in folds]
    )
    plain_right, right = (truth[indices].gather(1, one.argmax(1, True)).sum() for one in (plain, logits))
    if right < plain_right:
        return None
    head = _over(fit_linear_head(embedded, _cross_entropy, seed, with_bias=True), temperature)
    head = mixture.refined(head, torch.ones(len(train), dtype=torch.bool))
    scores = ClassifierScoring(train.classes, settings.top_k, "softmax").of_logits(logits, truth[indices], indices)
    return RefinedHead(*_over(head, matching_temperature(logits, truth[indices], "softmax")), scores)


class Mixture:
    """In the leading principal directions of both sets."""

    def __init__(self, labelled: Tensor, unlabelled: Tensor, truth: Tensor) -> None:
        self._features, self._truth = torch.cat([labelled, unlabelled]), truth.double()
        self._centre = self._features.double().mean(0)
        centred = self._features - self._centre
        count = max(1, min(max(_DIRECTIONS, 2 * truth.shape[1]), len(centred) // _IMAGES_PER_DIRECTION))
        self._directions = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -count:]
        self._points = centred @ self._directions
        self._moments = self._points.T @ self._points / len(centred)

    def refined(self, head: Head, is_labelled: Tensor) -> Head:
        """The other labelled images count as unlabelled. All classes are taken as equally likely."""
        points, known = self._points, is_labelled.nonzero()[:, 0]
        plain = logits = functional.linear(self._features, *head).double()
        weights = torch.ones(len(points), 1, dtype=points.dtype).index_fill_(0, known, _LABELLED_WEIGHT)
        for _ in range(_ROUNDS):
            shares = logits.softmax(1).index_copy_(0, known, self._truth[known])
            means, own = (one.T @ points / one.sum(0).clamp_min(1e-12)[:, None] for one in (shares * weights, shares))
            covariance = self._moments - (own.T * shares.mean(0)) @ own
            floor = _SHRINKAGE * covariance.diagonal().mean().clamp_min(1e-12) * torch.eye(len(covariance))
            slopes = torch.linalg.solve((1 - _SHRINKAGE) * covariance + floor, means.T).T
            offsets = -(slopes * means).sum(1) / 2
            logits = plain + functional.linear(points, slopes, offsets)
        weight = slopes @ self._directions.T
        return head[0] + weight.float(), head[1] + (offsets - weight @ self._centre).float()


def _over(head: Head, temperature: float) -> Head:
    return head[0] / temperature, head[1] / temperature


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits, targets, reduction="none")

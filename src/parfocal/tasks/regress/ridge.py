"""A linear head on frozen features, by ridge regression. One decomposition serves every penalty."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from parfocal.tasks.regress.config import Regress
from parfocal.tasks.regress.losses import errors_loss

_PENALTIES = torch.logspace(2, -2, 9, dtype=torch.float64, device="cpu")
"""On features whose mean squared length is 1. The strongest is first, so that it wins a tie."""
_PENALTY_WITHOUT_FOLDS = 4
_ROUNDS = 30


def fit_ridge(features: Tensor, targets: Tensor, penalties: Tensor, limit: float, *, with_bias: bool) -> Tensor:
    """(penalties, width + 1), with the bias last, for one target.

    An error beyond `limit` pulls no harder than one of that size. Fitting again to the fit plus the clipped errors
    converges on the minimum of Huber's loss.
    """
    centre = features.mean(0) * with_bias
    features = features - centre
    if len(features) < features.shape[1]:
        variances, left = torch.linalg.eigh(features @ features.T)
        right = features.T @ left
    else:
        variances, right = torch.linalg.eigh(features.T @ features)
        left = features @ right
    # Whichever side is not orthonormal carries the singular values, so this is (XᵀX + λ)⁻¹Xᵀ either way.
    shrink, fitted = 1 / (variances.clamp_min(0)[:, None] + penalties), targets.new_zeros(len(targets), len(penalties))
    for _ in range(_ROUNDS if math.isfinite(limit) else 1):
        drawn_in = fitted + (targets[:, None] - fitted).clamp(-limit, limit)
        mean = drawn_in.mean(0) * with_bias
        weights = right @ (shrink * (left.T @ (drawn_in - mean)))
        fitted = features @ weights + mean
    return torch.cat([weights, (mean - centre @ weights)[None]]).T


@dataclass(frozen=True)
class RidgeHead:
    features: Tensor
    targets: Tensor
    """(images, targets), scaled, and NaN where one is missing."""
    folds: Tensor
    """Of each image; -1 for one that is always fitted on."""
    settings: Regress
    with_bias: bool

    def fit(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias."""
        everything = torch.ones(len(self.features), dtype=torch.bool)
        heads = torch.stack(
            [
                self._fitted(target, everything)[self._choice(target, self._out_of_fold(target))]
                for target in self.targets.T
            ]
        )
        return heads[:, :-1].float(), heads[:, -1].float()

    def cross_validate(self) -> Tensor:
        """(images, targets): each from a head that was fitted without its fold."""
        tried = ((target, self._out_of_fold(target)) for target in self.targets.T)
        return torch.stack([outputs[:, self._choice(target, outputs)] for target, outputs in tried], 1)

    def _fitted(self, target: Tensor, among: Tensor) -> Tensor:
        if not (rows := among & ~target.isnan()).any():
            return target.new_zeros(len(_PENALTIES), self.features.shape[1] + 1)
        features = self.features.double()
        squared_length = (features - features.mean(0) * self.with_bias).square().sum(1).mean().clamp_min(1e-24)
        limit = math.inf if self.settings.loss == "l2" else self.settings.huber_delta
        return fit_ridge(features[rows], target[rows], _PENALTIES * squared_length, limit, with_bias=self.with_bias)

    def _out_of_fold(self, target: Tensor) -> Tensor:
        """(images, penalties)."""
        outputs = target.new_zeros(len(target), len(_PENALTIES))
        for fold in self.folds[self.folds >= 0].unique():
            heads = self._fitted(target, ~(held := self.folds == fold))
            outputs[held] = functional.linear(self.features[held].double(), heads[:, :-1], heads[:, -1])
        return outputs

    def _choice(self, target: Tensor, outputs: Tensor) -> int:
        if not (scored := (self.folds >= 0) & ~target.isnan()).any():
            return _PENALTY_WITHOUT_FOLDS
        return int(errors_loss(outputs[scored] - target[scored, None], self.settings).sum(0).argmin())

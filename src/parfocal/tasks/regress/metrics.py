"""Errors in the targets' own units, beside those of always guessing the training median."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from parfocal.core.contracts import Outcomes, Scores
from parfocal.core.errors import BadInputError
from parfocal.core.metrics import Metric
from parfocal.tasks.regress.config import Regress
from parfocal.tasks.regress.losses import masked_loss
from parfocal.tasks.regress.model import Target
from parfocal.tasks.regress.units import medians_and_spreads

_OWN = {
    "mae": Metric("Mean absolute error", "target", higher_is_better=False, best=0.0),
    "rmse": Metric("Root mean squared error", "target", higher_is_better=False, best=0.0),
    "r2": Metric("R²", "none"),
}
METRICS = _OWN | {f"baseline_{name}": replace(one, title=f"{one.title} of the median") for name, one in _OWN.items()}
SELECTION_METRICS = tuple(_OWN)
_FAR_OFF = 1e6
"""Spreads from the median, for an output that is not finite."""


@dataclass(frozen=True)
class RegressionScoring:
    targets: Sequence[Target]
    settings: Regress

    def __call__(self, values: Tensor, truth: Tensor, indices: Tensor) -> Scores:
        """Both are (images, targets), in the targets' units. With several, each metric is the mean over them."""
        medians, spreads = medians_and_spreads(self.targets)
        values, per_target = values.double().where(values.isfinite(), medians + _FAR_OFF * spreads), {}
        for target, own, true in zip(self.targets, values.T, truth.T, strict=True):
            if (is_known := ~true.isnan()).any():
                own, true = own[is_known], true[is_known]
                baseline = _errors(torch.full_like(true, target.median), true)
                per_target[target.name] = (
                    {"samples": len(true)} | _errors(own, true) | {f"baseline_{n}": v for n, v in baseline.items()}
                )
        if not per_target:
            raise BadInputError("There is no value to score.")
        metrics = {name: statistics.fmean(own[name] for own in per_target.values()) for name in METRICS}
        total, count = masked_loss(values / spreads, truth / spreads, self.settings)
        outcomes = Outcomes(indices, lambda flags: self(values[flags], truth[flags], indices[flags]))
        return Scores(metrics, len(indices), float(total / count), {"per_target": per_target}, outcomes)


def _errors(values: Tensor, truth: Tensor) -> dict[str, float]:
    """Where the truth does not vary, R² is 1 for a perfect model and else 0, as in scikit-learn."""
    squares, variance = float((values - truth).square().mean()), float(truth.var(correction=0))
    r2 = 1 - squares / variance if truth.max() > truth.min() else float(not squares)
    return {"mae": float((values - truth).abs().mean()), "rmse": math.sqrt(squares), "r2": r2}


def target_table(per_target: Mapping[str, Mapping[str, float]]) -> list[tuple[str, ...]]:
    """With its heading."""
    rows = [("target", "images", *(title for name in _OWN for title in (name, "of the median")))]
    for target, own in per_target.items():
        errors = (_OWN[name].text(own[key]) for name in _OWN for key in (name, f"baseline_{name}"))
        rows.append((target, f"{own['samples']:,.0f}", *errors))
    return rows

"""What a run's evaluations say of new data, once the luck of picking the best of them is taken out."""

import math
from contextlib import suppress

import numpy as np
from pydantic import BaseModel, Field

from parfocal.core.contracts import Scores
from parfocal.core.errors import BadInputError
from parfocal.core.intervals import NORMAL
from parfocal.core.metrics import Metric
from parfocal.data.dataset import Dataset, Floats
from parfocal.training.estimate.measurement import Estimate, Measurement, blocks_of

_PARTS = 5
_USUAL_RATIO, _USUAL_CHANGE = 0.85, 0.25
"""Fine-tuning mostly leaves about this share of a fitted head's errors, give or take a quarter."""
_RATIOS = np.exp(np.linspace(-3, 1.5, 451))
"""What it may multiply them by. Far from the backbone's own domain it can take nearly all away, so the prior has the
heavy tails of Student's t."""
_PRIOR = (1 + np.log(_RATIOS / _USUAL_RATIO) ** 2 / (2 * _USUAL_CHANGE**2)) ** -1.5
_DISAGREEMENT = 0.7
"""The images that only one of two such models gets right, as a share of the errors of one."""
_SPEAKS_FOR_ITSELF = 100
"""Validation images."""


class _Part(BaseModel):
    """One evaluation, as seen from one part of the validation set."""

    merit: tuple[float, float]
    """On the other parts."""
    value: float
    samples: int


class Evidence(BaseModel):
    """Saved in each checkpoint."""

    looks: int = 0
    first: Measurement | None = None
    last: Measurement | None = None
    best: Measurement | None = None
    best_by_part: list[_Part] = Field(default_factory=list)
    picks: list[_Part] = Field(default_factory=list)
    """For each part, the evaluation that the other parts would have picked."""
    head: Measurement | None = None
    """The fitted head's, cross-validated."""

    def observe(self, scores: Scores, name: str, metric: Metric, images: Dataset, *, step: int, is_best: bool) -> None:
        parts = _by_part(scores, name, metric, images)
        self.looks, self.last = self.looks + 1, Measurement.of(scores, name, metric, images.groups)
        self.first = self.last if step == 0 else self.first
        if is_best:
            self.best, self.best_by_part = self.last, parts
        pairs = zip(parts, self.picks if len(self.picks) == len(parts) else parts, strict=True)
        self.picks = [new if new.merit >= old.merit else old for new, old in pairs]

    def estimate(self, name: str, metric: Metric, step: int, source: str) -> Estimate | None:
        """For the weights of this step. `source` is what to call the validation images."""
        validated = self._validated(metric.sign)
        if (head := self.head) is not None:
            method = f"cross-validation of the fitted last layer on {head.samples:,} images"
            if step == 0:
                return head.estimate(name, method)
            if (tuned := self._fine_tuned(head, validated, metric.sign)) is not None:
                basis = f"with its gain from fine-tuning on {validated.samples:,} of them" if validated else ""
                return Estimate(name, *tuned, head.samples, f"{method}, {basis or 'widened for fine-tuning'}")
        if validated is None:
            return None
        luck = f", less the luck of picking the best of {self.looks} evaluations" if self.looks > 1 else ""
        return validated.estimate(name, f"{validated.samples:,} {source}{luck}")

    def _validated(self, sign: int) -> Measurement | None:
        if self.best is None or self.last is None:
            return self.last
        if self.picks and len(self.picks) == len(self.best_by_part):
            luck = sum(
                (own.value - pick.value) * own.samples for own, pick in zip(self.best_by_part, self.picks, strict=True)
            )
            luck /= sign * sum(part.samples for part in self.picks)
        else:
            # The last weights were not picked. Where they are far worse, luck gave no more than it can to a maximum.
            error = (self.best.value - self.best.interval[0]) / NORMAL if self.best.error is None else self.best.error
            luck = min(sign * (self.best.value - self.last.value), error * math.sqrt(2 * math.log(self.looks)))
        value = self.best.value - sign * max(0.0, luck)
        return self.best.model_copy(update={"value": max(0.0, value) if self.best.error is None else value})

    def _fine_tuned(
        self, head: Measurement, validated: Measurement | None, sign: int
    ) -> tuple[float, float, float] | None:
        """The head's figure, plus as much of the measured gain as its noise lets one believe.

        None if enough images show a gain beyond chance: the head then says little about this model.
        """
        if head.best is None:
            return None
        is_share, weights = head.error is None, _PRIOR
        errors = max(sign * (head.best - head.value), 1 / head.effective if is_share else 1e-300)
        gains = errors * (1 - _RATIOS)
        if validated is not None:
            if (first := self.first) is None or (best := self.best) is None:
                return None
            # Shrinking the gain discounts its luck already. Taking that out first would count it twice.
            gain, count = sign * (best.value - first.value), validated.effective
            noise = max(gain, _DISAGREEMENT * errors, 1 / count) / count if first.error is None else first.error**2
            counts_errors = is_share and count < _SPEAKS_FOR_ITSELF
            if not counts_errors and sign * (validated.value - first.value) >= NORMAL * math.sqrt(noise):
                return None
            evidence = _poisson(errors, first, best) if counts_errors else -((gains - gain) ** 2) / (2 * noise)
            weights = weights * np.exp(evidence - evidence.max())
        most, middle, least = np.interp((0.025, 0.5, 0.975), weights.cumsum() / weights.sum(), gains).tolist()
        value, (low, high) = head.value + sign * middle, head.interval
        down, up = (middle - least, most - middle)[::sign]
        low, high = value - math.hypot(head.value - low, down), value + math.hypot(high - head.value, up)
        bounds = (0.0, 1.0) if is_share else (-math.inf, head.best) if sign > 0 else (head.best, math.inf)
        value, low, high = np.clip((value, low, high), *bounds).tolist()
        return value, low, high


def _poisson(errors: float, before: Measurement, after: Measurement) -> Floats:
    """The log-likelihood of each ratio. Images on which the head did badly are hard for the fine-tuned model too."""
    hardness = (1 - _DISAGREEMENT / 2) * (1 - before.value) + _DISAGREEMENT / 2 * errors
    expected = _RATIOS * hardness * after.effective
    return np.asarray((1 - after.value) * after.effective * np.log(expected) - expected)


def _by_part(scores: Scores, name: str, metric: Metric, images: Dataset) -> list[_Part]:
    """Empty where the task cannot score some of the images, or some part has nothing to score."""
    if (outcomes := scores.outcomes) is None:
        return []
    with suppress(BadInputError, KeyError):
        masks = blocks_of(outcomes, images.groups, _PARTS)
        pairs = [(outcomes.rescore(mask), outcomes.rescore(~mask)) for mask in masks]
        parts = [
            _Part(merit=merit(rest.metrics[name], rest.loss, metric), value=own.metrics[name], samples=own.samples)
            for own, rest in pairs
        ]
        return parts if all(math.isfinite(part.value) for part in parts) else []
    return []


def merit(value: float, loss: float | None, metric: Metric) -> tuple[float, float]:
    """Higher is better. Small validation sets often tie on the metric, and then the loss decides."""
    worst = float(np.finfo(np.float32).min)
    first, second = metric.sign * value, -math.inf if loss is None else -loss
    return first if math.isfinite(first) else worst, second if math.isfinite(second) else worst

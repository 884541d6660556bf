"""A classifier's predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parfocal.core.errors import BadInputError
from parfocal.core.io.csv_table import Rows
from parfocal.data.dataset import Values
from parfocal.prediction.predictions import Prediction, Predictor, label_table


@dataclass(frozen=True)
class ClassifyPredictor(Predictor):
    def __post_init__(self) -> None:
        if not self.metadata.multi_label:
            super().__post_init__()
        elif not 0 <= (self.threshold or 0) <= 1:
            raise BadInputError(f"--threshold is a score from 0 to 1 for a multi-label model, not {self.threshold}.")

    def predictions(self, outputs: Values, paths: Sequence[str]) -> list[Prediction]:
        classes, threshold = self.metadata.classes, self.threshold
        threshold = 0.5 if threshold is None and self.metadata.multi_label else threshold
        scores = scores_of(outputs, self.metadata.activation)
        counts = (scores > np.float64(math.inf if threshold is None else threshold)).sum(1).clip(self.top).tolist()
        # Ranked by the logits, since scores can saturate; and stably, so that ties go as in evaluation.
        labels = np.argsort(-outputs, axis=1, kind="stable")[:, : max(counts)]
        best, predictions = np.take_along_axis(scores, labels, 1).tolist(), []
        for path, count, own, values in zip(paths, counts, labels.tolist(), best, strict=True):
            top = {classes[label]: score for label, score in zip(own[:count], values, strict=False)}
            predictions.append(Prediction.of(path, top, threshold, most=1 if threshold is None else None))
        return predictions

    def table(self, predictions: Sequence[Prediction]) -> Rows:
        return label_table(predictions, self.top, multi_label=self.metadata.multi_label)

    def loss_of_evidence(self, changed: Values, outputs: Values) -> Values:
        """How far the log-odds of the likeliest class fall. Its score would saturate."""
        both, label = np.vstack([outputs, changed]), outputs.argmax()
        odds = both[:, label]
        if self.metadata.activation == "softmax":
            odds = odds - np.logaddexp.reduce(np.delete(both, label, 1), 1)
        return np.asarray(odds[0] - odds[1:])


@np.errstate(invalid="ignore")
def scores_of(logits: Values, activation: str) -> Values:
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))

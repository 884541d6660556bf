"""A classifier's predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from parfocal.core.errors import BadInputError
from parfocal.inference.prediction_table import Rows
from parfocal.inference.predictions import Prediction, Predictor, label_table


@dataclass(frozen=True)
class ClassifyPredictor(Predictor):
    def __post_init__(self) -> None:
        if not self.metadata.multi_label:
            super().__post_init__()
        elif not 0 <= (self.threshold or 0) <= 1:
            raise BadInputError(f"--threshold is a score from 0 to 1 for a multi-label model, not {self.threshold}.")

    def predictions(self, outputs: Tensor, paths: Sequence[str]) -> list[Prediction]:
        classes, threshold = self.metadata.classes, self.threshold
        threshold = 0.5 if threshold is None and self.metadata.multi_label else threshold
        scores = outputs.softmax(1) if self.metadata.activation == "softmax" else outputs.sigmoid()
        counts = (scores.double() > (math.inf if threshold is None else threshold)).sum(1).clamp_min(self.top).tolist()
        # Ranked by the logits, since scores can saturate; and stably, so that ties go as in evaluation.
        labels = outputs.argsort(dim=1, descending=True, stable=True)[:, : max(counts)]
        predictions = []
        for path, count, own, values in zip(
            paths, counts, labels.tolist(), scores.gather(1, labels).tolist(), strict=True
        ):
            top = {classes[label]: score for label, score in zip(own[:count], values, strict=False)}
            predictions.append(Prediction.of(path, top, threshold, most=1 if threshold is None else None))
        return predictions

    def table(self, predictions: Sequence[Prediction]) -> Rows:
        return label_table(predictions, self.top, multi_label=self.metadata.multi_label)

"""A regression model's predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parfocal.core.errors import BadInputError
from parfocal.core.io.csv_table import Rows
from parfocal.data.dataset import Values
from parfocal.prediction.predictions import Answer, Predictor


@dataclass(frozen=True, slots=True)
class ValuePrediction(Answer):
    value: float | dict[str, float]
    """In the target's own unit. Several targets are given by name."""

    def cells(self) -> list[str]:
        if not isinstance(self.value, dict):
            return [f"{self.value:.6g}"]
        return [cell for name, value in self.value.items() for cell in (name, f"{value:.6g}")]


@dataclass(frozen=True)
class RegressPredictor(Predictor):
    spreads: tuple[float, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top > 1:
            raise BadInputError("--top ranks classes, and this model predicts values.")

    def predictions(self, outputs: Values, paths: Sequence[str]) -> list[ValuePrediction]:
        names = self.metadata.head_names
        # By way of text, so that a float32 does not sprout digits that mean nothing.
        rows = outputs.astype(str).astype(float).tolist()
        values = (row[0] if len(names) == 1 else dict(zip(names, row, strict=True)) for row in rows)
        return list(map(ValuePrediction, paths, values))

    def table(self, predictions: Sequence[ValuePrediction]) -> Rows:
        names = self.metadata.head_names
        yield ["path", *(names if len(names) > 1 else ["value"])]
        for one in predictions:
            yield [one.path, *(one.value.values() if isinstance(one.value, dict) else [one.value])]

    def loss_of_evidence(self, changed: Values, outputs: Values) -> Values:
        spreads = np.array(self.spreads, np.float32)
        return super().loss_of_evidence(changed / spreads, outputs / spreads)

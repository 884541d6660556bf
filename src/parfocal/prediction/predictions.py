"""What `predict` says of one image."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from parfocal.core.errors import BadInputError
from parfocal.core.io.csv_table import Rows, as_text_cell
from parfocal.data.dataset import Values
from parfocal.models.metadata import ModelMetadata


@dataclass(frozen=True, slots=True)
class HeatMap:
    path: Path
    peak: tuple[int, int]
    """(x, y) in the pixels of the upright image."""


@dataclass(frozen=True, slots=True)
class Answer:
    """What the predictions of every task have."""

    path: str
    unknown: bool = field(default=False, kw_only=True)
    """Whether the image is unlike those that the model was trained on, or is of nobody in the gallery."""
    heat_map: HeatMap | None = field(default=None, kw_only=True)

    def cells(self) -> list[str]:
        """For a terminal."""
        return []


@dataclass(frozen=True, slots=True)
class Neighbour:
    path: str
    label: str
    score: float
    """The cosine."""


@dataclass(frozen=True, slots=True)
class Prediction(Answer):
    label: str | None
    """The likeliest class. None where it is not above the threshold of a gallery, or of a multi-label model."""
    score: float
    """Its probability, or for a gallery the cosine with its nearest image."""
    top: dict[str, float]
    """The likeliest classes with their scores, best first. All of `labels` are among them."""
    labels: list[str] = field(default_factory=list)
    """Every label that the image gets. Only a multi-label model gives more than one."""
    neighbours: Sequence[Neighbour] = ()
    """The nearest images of a gallery, the nearest first."""

    def cells(self) -> list[str]:
        ranking = [*([("(none)", self.score)] if self.label is None else []), *self.top.items()][: len(self.top)]
        return [cell for label, score in ranking for cell in (label, f"{score:.4f}")]

    @classmethod
    def of(cls, path: str, top: dict[str, float], threshold: float | None, most: int | None = 1) -> Self:
        labels = [name for name, score in top.items() if threshold is None or score > threshold][:most]
        return cls(path, labels[0] if labels else None, next(iter(top.values())), top, labels)


@dataclass(frozen=True)
class Predictor(ABC):
    """From one of the model's outputs to what `predict` gives."""

    metadata: ModelMetadata
    top: int
    threshold: float | None

    def __post_init__(self) -> None:
        if self.threshold is not None:
            raise BadInputError("--threshold goes with --gallery, or with a multi-label model.")

    @abstractmethod
    def predictions(self, outputs: Values, paths: Sequence[str]) -> Sequence[Answer]: ...

    @abstractmethod
    def table(self, predictions: Sequence[Any]) -> Rows:
        """For a CSV file, with its header."""

    def loss_of_evidence(self, changed: Values, outputs: Values) -> Values:
        """For a heat map: how far each of the `changed` outputs is from the answer that `outputs` give."""
        return np.asarray(np.linalg.norm(changed - outputs, axis=1))


def label_table(predictions: Sequence[Prediction], top: int, *, multi_label: bool = False) -> Rows:
    """Each image's answer, then its `top` likeliest classes where that says more."""
    ranks = min(top, len(predictions[0].top)) if top > 1 or multi_label else 0
    header = ["path", *(["labels"] if multi_label else ["label", "score"])]
    yield header + [f"{title}_{rank}" for rank in range(1, ranks + 1) for title in ("top", "score")]
    for one in predictions:
        row: list[str | float] = [one.path, ";".join(map(as_text_cell, one.labels))]
        row += [] if multi_label else [round(one.score, 6)]
        yield row + [cell for name, score in islice(one.top.items(), ranks) for cell in (name, round(score, 6))]

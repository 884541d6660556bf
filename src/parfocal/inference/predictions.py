"""What `predict` and `embed` keep of a model's outputs. Nothing else of a batch outlives it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import numpy.typing as npt
from torch import Tensor

from parfocal.core.errors import BadInputError
from parfocal.data.dataset import Dataset, Indices
from parfocal.distributed.process_group import ProcessGroup
from parfocal.inference.prediction_table import Rows, as_text_cell
from parfocal.inference.runner import model_runner
from parfocal.inference.source import ModelSource
from parfocal.models.metadata import ModelMetadata


@dataclass(frozen=True, slots=True)
class Prediction:
    path: str
    label: str | None
    """The likeliest class. None where it is not above the threshold of a gallery, or of a multi-label model."""
    score: float
    """Its probability, or for a gallery the cosine with its nearest image."""
    top: dict[str, float]
    """The likeliest classes with their scores, best first. All of `labels` are among them."""
    labels: list[str] = field(default_factory=list)
    """Every label that the image gets. Only a multi-label model gives more than one."""

    def cells(self) -> list[str]:
        """For a terminal."""
        ranking = [*([("(none)", self.score)] if self.label is None else []), *self.top.items()][: len(self.top)]
        return [cell for label, score in ranking for cell in (label, f"{score:.4f}")]

    @classmethod
    def of(cls, path: str, top: dict[str, float], threshold: float | None, most: int | None = 1) -> "Prediction":
        labels = [name for name, score in top.items() if threshold is None or score > threshold][:most]
        return cls(path, labels[0] if labels else None, next(iter(top.values())), top, labels)


@dataclass(frozen=True)
class Predictor(ABC):
    """From the model's first output to what `predict` gives: dataclasses with `path`, and `cells()` for a terminal."""

    metadata: ModelMetadata
    top: int
    threshold: float | None

    def __post_init__(self) -> None:
        if self.threshold is not None:
            raise BadInputError("--threshold goes with --gallery, or with a multi-label model.")

    @abstractmethod
    def predictions(self, outputs: Tensor, paths: Sequence[str]) -> list[Any]: ...

    @abstractmethod
    def table(self, predictions: Sequence[Any]) -> Rows:
        """For a CSV file, with its header."""


@dataclass(frozen=True)
class PredictionJob:
    source: ModelSource
    images: Dataset
    predictor: Predictor

    def __call__(self, process_group: ProcessGroup) -> tuple[list[Any], list[str], None]:
        runner = model_runner(self.source, self.source.metadata.outputs[0], process_group, max_unreadable=1)
        own: list[tuple[int, Any]] = []
        for outputs, batch in runner.outputs(self.images, "reading"):
            indices = batch.indices.tolist()
            own += zip(indices, self.predictor.predictions(outputs, list(map(self.images.name, indices))), strict=True)
        everyones = sorted((entry for theirs in process_group.gather(own) for entry in theirs), key=itemgetter(0))
        return [prediction for _, prediction in everyones], runner.skipped(), None

    def table(self, predictions: Sequence[Any]) -> Rows:
        return self.predictor.table(predictions)


def label_table(predictions: Sequence[Prediction], top: int, *, multi_label: bool = False) -> Rows:
    """Each image's answer, then its `top` likeliest classes where that says more."""
    ranks = min(top, len(predictions[0].top)) if top > 1 or multi_label else 0
    header = ["path", *(["labels"] if multi_label else ["label", "score"])]
    yield header + [f"{title}_{rank}" for rank in range(1, ranks + 1) for title in ("top", "score")]
    for one in predictions:
        row: list[str | float] = [one.path, ";".join(map(as_text_cell, one.labels))]
        row += [] if multi_label else [round(one.score, 6)]
        yield row + [cell for name, score in islice(one.top.items(), ranks) for cell in (name, round(score, 6))]


@dataclass(frozen=True)
class EmbeddingJob:
    source: ModelSource
    images: Dataset

    def __call__(self, process_group: ProcessGroup) -> tuple[Indices, npt.NDArray[np.float32], list[str]]:
        """The readable images' indices and embeddings, and the other images."""
        runner, room = (
            model_runner(self.source, "embeddings", process_group, max_unreadable=1),
            -(-len(self.images) // process_group.size),
        )
        indices, embeddings, filled = np.empty(room, np.int64), np.empty((0, 0), np.float32), 0
        for output, batch in runner.outputs(self.images, "reading"):
            if not filled:
                embeddings = np.empty((room, output.shape[1]), np.float32)
            place, filled = slice(filled, filled + len(batch)), filled + len(batch)
            indices[place], embeddings[place] = batch.indices.numpy(), output.numpy()
        parts = [part for part in process_group.gather((indices[:filled], embeddings[:filled])) if len(part[0])]
        if len(parts) <= 1:
            return *(parts[0] if parts else (indices[:0], embeddings)), runner.skipped()
        indices = np.sort(np.concatenate([theirs for theirs, _ in parts]))
        embeddings = np.empty((len(indices), parts[0][1].shape[1]), np.float32)
        for theirs, values in parts:
            embeddings[np.searchsorted(indices, theirs)] = values
        return indices, embeddings, runner.skipped()

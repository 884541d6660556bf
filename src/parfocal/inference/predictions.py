"""What `predict` and `embed` keep of a model's outputs. Nothing else of a batch outlives it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np
import numpy.typing as npt
from torch import Tensor

from parfocal.data.dataset import Dataset, Indices
from parfocal.distributed.process_group import ProcessGroup
from parfocal.inference.runner import model_runner
from parfocal.inference.source import ModelSource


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

    @classmethod
    def of(cls, path: str, top: dict[str, float], threshold: float | None, most: int | None = 1) -> "Prediction":
        labels = [name for name, score in top.items() if threshold is None or score > threshold][:most]
        return cls(path, labels[0] if labels else None, next(iter(top.values())), top, labels)


@dataclass(frozen=True)
class PredictionJob:
    source: ModelSource
    images: Dataset
    top: int
    threshold: float | None
    """Given, every class above it is a label."""

    def __call__(self, process_group: ProcessGroup) -> tuple[list[Prediction], list[str], None]:
        runner = model_runner(self.source, "logits", process_group, max_unreadable=1)
        own = [
            (index, self._prediction(index, labels, scores))
            for logits, batch in runner.outputs(self.images, "reading")
            for index, (labels, scores) in zip(batch.indices.tolist(), self._ranked(logits), strict=True)
        ]
        everyones = sorted((entry for theirs in process_group.gather(own) for entry in theirs), key=itemgetter(0))
        return [prediction for _, prediction in everyones], runner.skipped(), None

    def _ranked(self, logits: Tensor) -> Iterator[tuple[list[int], list[float]]]:
        scores = logits.softmax(1) if self.source.metadata.activation == "softmax" else logits.sigmoid()
        passing = 0 if self.threshold is None else int((scores.double() > self.threshold).sum(1).max())
        # Ranked by the logits, since scores can saturate; and stably, so that ties go as in evaluation.
        labels = logits.argsort(dim=1, descending=True, stable=True)[:, : max(self.top, passing)]
        return zip(labels.tolist(), scores.gather(1, labels).tolist(), strict=True)

    def _prediction(self, index: int, labels: list[int], scores: list[float]) -> Prediction:
        classes, threshold = self.source.metadata.classes, self.threshold
        passing = 0 if threshold is None else sum(score > threshold for score in scores)
        top = {classes[label]: score for label, score in zip(labels[: max(self.top, passing)], scores, strict=False)}
        return Prediction.of(self.images.name(index), top, threshold, most=1 if threshold is None else None)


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

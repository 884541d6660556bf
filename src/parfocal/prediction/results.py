"""What `predict` and `embed` return. With `--json`, the command line prints the same fields."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parfocal.data.dataset import Values
from parfocal.prediction.gallery import GallerySearch


@dataclass(frozen=True)
class PredictResult:
    """It can be indexed and iterated as its `predictions`."""

    predictions: list[Any]
    """Each has `path` and `unknown`, and `label`, `score`, `top` and `labels`, or what the model's task predicts."""
    skipped: list[str]
    path: Path | None = None
    """The CSV file, if one was asked for."""
    gallery: GallerySearch | None = None

    def __len__(self) -> int:
        return len(self.predictions)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.predictions)

    def __getitem__(self, index: int) -> Any:
        return self.predictions[index]


@dataclass(frozen=True)
class EmbedResult:
    path: Path | None
    samples: int
    dimensions: int
    skipped: list[str]
    paths: list[str] = field(repr=False)
    embeddings: Values = field(repr=False)
    stored: int = 0
    """How many the file holds, with those that it had before."""

"""The time and the room that a file takes."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from parfocal.core.io.export_files import weights_of
from parfocal.core.io.provenance import seal_size
from parfocal.exports.verification import Model

_SECONDS_OF_TIMING = 1.0
_FEWEST_TURNS, _MOST_TURNS = 5, 50


def latencies(models: Sequence[Model], shape: tuple[int, int, int]) -> list[float]:
    """The median milliseconds for one image. The models take turns, so that they share any disturbance."""
    image = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    seconds: list[list[float]] = [[] for _ in models]
    while len(seconds[0]) <= _FEWEST_TURNS or (len(seconds[0]) < _MOST_TURNS and sum(seconds[0]) < _SECONDS_OF_TIMING):
        for model, own in zip(models, seconds, strict=True):
            start = time.perf_counter()
            model(image)
            own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own[1:]) for own in seconds]


def size_on_disk(path: Path) -> int:
    """Once it is sealed."""
    return seal_size(path) + sum(file.stat().st_size for file in (path, weights_of(path)) if file.exists())

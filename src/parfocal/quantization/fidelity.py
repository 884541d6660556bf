"""How close one model's outputs are to another's."""

import math
from dataclasses import dataclass

from torch import Tensor

from parfocal.models.metadata import ModelMetadata

_HIGHEST_SQNR = 200.0


@dataclass
class Fidelity:
    metadata: ModelMetadata
    samples: int = 0
    signal: float = 0.0
    noise: float = 0.0
    agreeing: float = 0.0

    def add(self, actual: Tensor, expected: Tensor) -> None:
        actual, expected = (self.metadata.comparable(outputs.cpu().double()) for outputs in (actual, expected))
        self.samples += len(expected)
        self.signal += float(expected.square().sum())
        self.noise += float((actual - expected).square().sum().nan_to_num(math.inf, math.inf))
        self.agreeing += float(self.metadata.agreement(actual, expected).sum())

    @property
    def agreement(self) -> float:
        return self.agreeing / self.samples

    @property
    def sqnr(self) -> float:
        return decibels(self.signal, self.noise)


def decibels(signal: float, noise: float) -> float:
    """Within ±200, so that it is always a number."""
    ratio = signal / noise if noise else math.inf
    return max(-_HIGHEST_SQNR, min(_HIGHEST_SQNR, 10 * math.log10(ratio) if ratio > 0 else -math.inf))

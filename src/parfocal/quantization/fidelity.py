"""How close one model's outputs are to another's."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from parfocal.models.layers.embedding import unit_length
from parfocal.models.metadata import ModelMetadata

_HIGHEST_SQNR = 200.0


def essence(outputs: Tensor, metadata: ModelMetadata) -> Tensor:
    """The outputs without what has no effect: the mean of a softmax's logits, and a recognition embedding's length."""
    if metadata.recognition:
        return unit_length(outputs)
    return outputs - outputs.mean(1, keepdim=True) if metadata.classes and metadata.activation == "softmax" else outputs


@dataclass
class Fidelity:
    metadata: ModelMetadata
    samples: int = 0
    signal: float = 0.0
    noise: float = 0.0
    agreeing: float = 0.0

    def add(self, actual: Tensor, expected: Tensor) -> None:
        actual, expected = (essence(outputs.cpu().double(), self.metadata) for outputs in (actual, expected))
        self.samples += len(expected)
        self.signal += float(expected.square().sum())
        self.noise += float((actual - expected).square().sum().nan_to_num(math.inf, math.inf))
        if self.metadata.multi_label:
            self.agreeing += float(((actual > 0) == (expected > 0)).all(1).sum())
        elif self.metadata.classes:
            self.agreeing += float((actual.argmax(1) == expected.argmax(1)).sum())
        else:
            self.agreeing += float(functional.cosine_similarity(actual, expected).sum())

    @property
    def agreement(self) -> float:
        """The share of equal top classes or sets of labels, or the mean cosine of embeddings."""
        return self.agreeing / self.samples

    @property
    def sqnr(self) -> float:
        return decibels(self.signal, self.noise)


def decibels(signal: float, noise: float) -> float:
    """Within ±200, so that it is always a number."""
    ratio = signal / noise if noise else math.inf
    return max(-_HIGHEST_SQNR, min(_HIGHEST_SQNR, 10 * math.log10(ratio) if ratio > 0 else -math.inf))

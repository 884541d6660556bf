"""A trained classifier."""

from __future__ import annotations

from typing import TYPE_CHECKING

from parfocal.models.metadata import ModelMetadata
from parfocal.tasks.classify.predict import ClassifyPredictor

if TYPE_CHECKING:
    from torch import Tensor, nn


class ClassifierMetadata(ModelMetadata):
    @property
    def outputs(self) -> tuple[str, ...]:
        return "logits", "embeddings"

    def deployed(self, network: nn.Module) -> nn.Module:
        from parfocal.models.heads import WithEmbeddings

        return WithEmbeddings(network, len(self.classes))

    def predictor(self, top: int, threshold: float | None) -> ClassifyPredictor:
        return ClassifyPredictor(self, top, threshold)

    def comparable(self, outputs: Tensor) -> Tensor:
        return outputs - outputs.mean(1, keepdim=True) if self.activation == "softmax" else outputs

    def agreement(self, actual: Tensor, expected: Tensor) -> Tensor:
        """Whether the top class is the same, or the set of labels."""
        return ((actual > 0) == (expected > 0)).all(1) if self.multi_label else actual.argmax(1) == expected.argmax(1)


METADATA = ClassifierMetadata

"""A trained classifier."""

from torch import Tensor, nn

from parfocal.models.heads import WithEmbeddings
from parfocal.models.metadata import ModelMetadata


class ClassifierMetadata(ModelMetadata):
    @property
    def outputs(self) -> tuple[str, ...]:
        return "logits", "embeddings"

    def deployed(self, network: nn.Module) -> nn.Module:
        return WithEmbeddings(network, len(self.classes))

    def comparable(self, outputs: Tensor) -> Tensor:
        return outputs - outputs.mean(1, keepdim=True) if self.activation == "softmax" else outputs

    def agreement(self, actual: Tensor, expected: Tensor) -> Tensor:
        """Whether the top class is the same, or the set of labels."""
        return ((actual > 0) == (expected > 0)).all(1) if self.multi_label else actual.argmax(1) == expected.argmax(1)

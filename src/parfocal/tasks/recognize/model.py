"""A recognition model: any backbone, ending in an embedding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from parfocal.models.metadata import ModelMetadata, Recognition

if TYPE_CHECKING:
    from torch import Tensor, nn

EMBEDDING_LAYER = "embedding"


class RecognizerMetadata(ModelMetadata):
    task: str = "recognize"
    recognition: Recognition

    def complete(self, network: nn.Module) -> None:
        from parfocal.models.building import output_width
        from parfocal.models.heads import append_module
        from parfocal.models.layers.embedding import embedding_layer

        if self.recognition.embedding_layer:
            width = output_width(network, self.network, self.preprocessing.shape)
            append_module(network, EMBEDDING_LAYER, embedding_layer(width, self.recognition.embedding_size))

    def deployed(self, network: nn.Module) -> nn.Module:
        from parfocal.models.layers.embedding import UnitEmbeddings

        return UnitEmbeddings(network)

    def with_scores(self, details: Mapping[str, Any]) -> Self:
        recognition = self.recognition.model_copy(update={"threshold": details.get("threshold")})
        return self.model_copy(update={"recognition": recognition})

    def comparable(self, outputs: Tensor) -> Tensor:
        from parfocal.models.layers.embedding import unit_length

        return unit_length(outputs)

    def obstacle_for_timm(self) -> str | None:
        return "the network ends in an added embedding layer" if self.recognition.embedding_layer else None


METADATA = RecognizerMetadata

"""A recognition model: any backbone, ending in an embedding."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor, nn

from parfocal.models.building import output_width
from parfocal.models.heads import append_module
from parfocal.models.layers.embedding import embedding_layer, unit_length
from parfocal.models.metadata import ModelMetadata, Recognition

EMBEDDING_LAYER = "embedding"


class UnitEmbeddings(nn.Module):
    """A recognition network as it is deployed: images to (embeddings of length 1,)."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (unit_length(self.network(images).float()),)


class RecognizerMetadata(ModelMetadata):
    task: str = "recognize"
    recognition: Recognition

    def complete(self, network: nn.Module) -> None:
        if self.recognition.embedding_layer:
            width = output_width(network, self.network, self.preprocessing.shape)
            append_module(network, EMBEDDING_LAYER, embedding_layer(width, self.recognition.embedding_size))

    def deployed(self, network: nn.Module) -> nn.Module:
        return UnitEmbeddings(network)

    def with_scores(self, details: Mapping[str, Any]) -> Self:
        recognition = self.recognition.model_copy(update={"threshold": details.get("threshold")})
        return self.model_copy(update={"recognition": recognition})

    def comparable(self, outputs: Tensor) -> Tensor:
        return unit_length(outputs)

    def obstacle_for_timm(self) -> str | None:
        return "the network ends in an added embedding layer" if self.recognition.embedding_layer else None

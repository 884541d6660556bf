"""Embeddings: their length, and networks that end in one."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from parfocal.models.heads import Deployed

_SMALLEST_SQUARE = 1e-12


def unit_length(vectors: Tensor) -> Tensor:
    """Rows of length 1. A row of zeros stays one, with a finite gradient."""
    return vectors * (vectors.square().sum(1, keepdim=True) + _SMALLEST_SQUARE).rsqrt()


def inverse_lengths(vectors: Tensor) -> Tensor:
    """What `unit_length` multiplies each row by, in one pass over them."""
    return torch.linalg.vector_norm(vectors, dim=1, keepdim=True).square_().add_(_SMALLEST_SQUARE).rsqrt_()  # type: ignore[no-any-return]


def embedding_layer(features: int, size: int) -> nn.Module:
    return nn.Sequential(OrderedDict(linear=nn.Linear(features, size, bias=False), norm=nn.BatchNorm1d(size)))


class EmbeddingNetwork(nn.Module):
    """With classes, a linear head follows the embedding, so that the network serves every task."""

    def add_head(self, num_features: int, num_classes: int) -> None:
        self.num_features, self.num_classes = num_features, num_classes
        self.head = nn.Linear(num_features, num_classes) if num_classes else nn.Identity()

    def get_classifier(self) -> nn.Module:
        return self.head


def reduced_sides(img_size: int | Sequence[int], stride: int) -> tuple[int, int]:
    """(height, width) after padded convolutions with this stride in all."""
    height, width = (img_size, img_size) if isinstance(img_size, int) else img_size
    return -(-height // stride), -(-width // stride)


class UnitEmbeddings(Deployed):
    """A recognition network: images to (embeddings of length 1,)."""

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (unit_length(self.network(images).float()),)

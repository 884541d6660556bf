"""Between the network's own scale and the targets' units."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from parfocal.models.heads import WithEmbeddings, head_modules, is_linear
from parfocal.tasks.regress.model import RegressorMetadata, Target


def medians_and_spreads(targets: Sequence[Target]) -> tuple[Tensor, Tensor]:
    both = torch.tensor([(target.median, target.spread) for target in targets], dtype=torch.float64, device="cpu")
    return both[:, 0], both[:, 1]


class InUnits(WithEmbeddings):
    offset: Tensor
    scale: Tensor

    def __init__(self, network: nn.Module, offset: Tensor, scale: Tensor) -> None:
        super().__init__(network, len(offset))
        self.register_buffer("offset", offset.float(), persistent=False)
        self.register_buffer("scale", scale.float(), persistent=False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        values, embeddings = super().forward(images)
        return values.float() * self.scale + self.offset, embeddings


@torch.no_grad()
def rescale_head(network: nn.Module, before: RegressorMetadata, after: RegressorMetadata) -> bool:
    """So that it gives the same values under other metadata. Only a linear head with a bias can."""
    (offset, scale), (new_offset, new_scale) = before.offset_and_scale(), after.offset_and_scale()
    heads: list[Any] = list(head_modules(network, len(offset)).values())
    if not heads or not all(is_linear(head) and head.bias is not None for head in heads):
        return torch.equal(offset, new_offset) and torch.equal(scale, new_scale)
    for head in heads:
        head.weight.copy_((head.weight.flatten(1) * (scale / new_scale)[:, None]).view(head.weight.shape))
        head.bias.copy_(head.bias * (scale / new_scale) + (offset - new_offset) / new_scale)
    return True

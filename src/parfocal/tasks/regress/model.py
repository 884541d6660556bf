"""A trained regression model. Its network works in units of each target's spread, and users never see those."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from parfocal.core.errors import BadInputError
from parfocal.data.dataset import Floats
from parfocal.models.heads import WithEmbeddings, head_modules, is_linear
from parfocal.models.metadata import ModelMetadata

_AGREEMENT = 0.1
"""Two values agree if they are within this share of the target's spread."""


class Target(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    unit: str = ""
    median: float
    spread: float
    """The standard deviation of the training values, once the outer twentieths are drawn in."""

    @classmethod
    def of(cls, name: str, unit: str, values: Floats) -> Self:
        """`values` are not all the same."""
        spread = values.clip(*np.quantile(values, (0.05, 0.95))).std()
        # Where nearly all values are one, the spread is that of the rest.
        spread = spread if np.ptp(np.quantile(values, (0.05, 0.95), method="nearest")) else values.std()
        return cls(name=name, unit=unit, median=float(np.median(values)), spread=float(spread))


def medians_and_spreads(targets: Sequence[Target]) -> tuple[Tensor, Tensor]:
    both = torch.tensor([(target.median, target.spread) for target in targets], dtype=torch.float64, device="cpu")
    return both[:, 0], both[:, 1]


class _InUnits(WithEmbeddings):
    offset: Tensor
    scale: Tensor

    def __init__(self, network: nn.Module, offset: Tensor, scale: Tensor) -> None:
        super().__init__(network, len(offset))
        self.register_buffer("offset", offset.float(), persistent=False)
        self.register_buffer("scale", scale.float(), persistent=False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        values, embeddings = super().forward(images)
        return values.float() * self.scale + self.offset, embeddings


class RegressorMetadata(ModelMetadata):
    version: int = 3
    task: str = "regress"
    targets: tuple[Target, ...]
    is_scaled: bool = True
    """Whether the network gives (value − median) / spread. In a folder for timm, it gives the value."""

    @property
    def head_names(self) -> tuple[str, ...]:
        return tuple(target.name for target in self.targets)

    @property
    def outputs(self) -> tuple[str, ...]:
        return "values", "embeddings"

    def offset_and_scale(self) -> tuple[Tensor, Tensor]:
        """What turns the network's output into values."""
        medians, spreads = medians_and_spreads(self.targets)
        return (medians, spreads) if self.is_scaled else (torch.zeros_like(medians), torch.ones_like(spreads))

    def deployed(self, network: nn.Module) -> nn.Module:
        return _InUnits(network, *self.offset_and_scale())

    def undeployed(self, outputs: Tensor) -> Tensor:
        offset, scale = self.offset_and_scale()
        return (outputs.cpu().double() - offset) / scale

    def comparable(self, outputs: Tensor) -> Tensor:
        medians, spreads = (part.to(outputs) for part in medians_and_spreads(self.targets))
        return outputs if self.is_scaled else (outputs - medians) / spreads

    def agreement(self, actual: Tensor, expected: Tensor) -> Tensor:
        return ((actual - expected).abs() <= _AGREEMENT).all(1)

    def for_timm(self, network: nn.Module) -> Self:
        plain = self.model_copy(update={"is_scaled": False})
        if not rescale_head(network, self, plain):
            raise BadInputError(f"{self.network} has no linear head to take the targets' units. Export an .onnx file.")
        return plain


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

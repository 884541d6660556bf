"""A trained regression model. Its network works in units of each target's spread, and users never see those."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from parfocal.core.errors import BadInputError
from parfocal.data.dataset import Floats
from parfocal.models.metadata import ModelMetadata
from parfocal.tasks.regress.predict import RegressPredictor

if TYPE_CHECKING:
    from torch import Tensor, nn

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
        from parfocal.tasks.regress.units import medians_and_spreads

        medians, spreads = medians_and_spreads(self.targets)
        return (medians, spreads) if self.is_scaled else (medians * 0, spreads * 0 + 1)

    def deployed(self, network: nn.Module) -> nn.Module:
        from parfocal.tasks.regress.units import InUnits

        return InUnits(network, *self.offset_and_scale())

    def predictor(self, top: int, threshold: float | None) -> RegressPredictor:
        return RegressPredictor(self, top, threshold, tuple(target.spread for target in self.targets))

    def undeployed(self, outputs: Tensor) -> Tensor:
        offset, scale = self.offset_and_scale()
        return (outputs.cpu().double() - offset) / scale

    def comparable(self, outputs: Tensor) -> Tensor:
        medians, spreads = outputs.new_tensor([(target.median, target.spread) for target in self.targets]).T
        return outputs if self.is_scaled else (outputs - medians) / spreads

    def agreement(self, actual: Tensor, expected: Tensor) -> Tensor:
        return ((actual - expected).abs() <= _AGREEMENT).all(1)

    def for_timm(self, network: nn.Module) -> Self:
        from parfocal.tasks.regress.units import rescale_head

        plain = self.model_copy(update={"is_scaled": False})
        if not rescale_head(network, self, plain):
            raise BadInputError(f"{self.network} has no linear head to take the targets' units. Export an .onnx file.")
        return plain


METADATA = RegressorMetadata

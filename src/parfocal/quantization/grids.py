"""The integers that a tensor is rounded to, and rounding with a gradient."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

SMALLEST_SCALE = 2.0**-36
"""Of a dead channel. The product of two is still a normal float."""


@dataclass(frozen=True)
class Format:
    bits: int
    symmetric: bool
    """Zero is a fixed level: the middle one, or the lowest if `unsigned`."""
    unsigned: bool = False
    power_of_two: bool = False

    @property
    def sides(self) -> int:
        """A range is one magnitude, or those below and above zero."""
        return 1 if self.symmetric else 2

    @property
    def steps(self) -> int:
        """How many steps of the grid a range spans. With powers of two, its upper end is just beyond the last level."""
        return (1 << self.bits - (self.symmetric and not self.unsigned)) - (not self.power_of_two)

    def grid(self, limits: Tensor, gain: Tensor | None = None) -> "Grid":
        """For `limits` of (sides, channels), widened by e to the power of `gain`."""
        plain = (limits.sum(0) / self.steps).clamp_min(SMALLEST_SCALE)
        scale = plain if gain is None else plain * gain.exp()
        if self.power_of_two:
            scale = scale.detach().log2().round().exp2() * (scale / scale.detach())
        if not self.symmetric:
            low = -(limits[0] / plain).round()
            return Grid(scale, low, low + self.steps)
        low = torch.full_like(plain, 0 if self.unsigned else -self.steps)
        return Grid(scale, low, torch.full_like(plain, self.steps - self.power_of_two))

    def covering(self, limits: Tensor) -> Tensor:
        """The least limits that this format can have and that hold these."""
        return limits.log2().ceil().exp2() if self.power_of_two else limits


@dataclass(frozen=True)
class Grid:
    """The values `scale` × k for whole k from `low` to `high`. Each is (channels,), along a tensor's first axis."""

    scale: Tensor
    low: Tensor
    high: Tensor

    def levels(self, values: Tensor) -> Tensor:
        scale, low, high = self._shaped(values)
        return (values / scale).round_().clamp_(low, high)

    def rounded(self, values: Tensor) -> Tensor:
        """The gradient passes straight through, but for values beyond the range."""
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        scale, low, high = self._shaped(values)
        if torch.is_grad_enabled() and (values.requires_grad or scale.requires_grad):
            return _Rounding.apply(values, scale, low, high)  # type: ignore[no-any-return]
        return self.levels(values).mul_(scale)

    def _shaped(self, values: Tensor) -> tuple[Tensor, Any, Any]:
        if len(self.scale) > 1:
            scale, low, high = (part.view(-1, *[1] * (values.ndim - 1)) for part in (self.scale, self.low, self.high))
            return scale, low, high
        # Bounds that are numbers clamp several times faster. Elsewhere, reading them would stall the device.
        bounds = [float(one) if values.is_cpu and type(one) is Tensor else one for one in (self.low, self.high)]
        return self.scale.squeeze(0), bounds[0], bounds[1]


class _Rounding(torch.autograd.Function):
    """The scale's gradient is that of learned step size quantization (Esser et al., 2020)."""

    @staticmethod
    def forward(context: Any, values: Tensor, scale: Tensor, low: Any, high: Any) -> Tensor:
        nearest = (values / scale).round_()
        levels = nearest.clamp(low, high)
        inside = levels == nearest
        slopes = levels - values / scale * inside if context.needs_input_grad[1] else None
        context.save_for_backward(inside, slopes)
        context.scale_shape = scale.shape
        return levels.mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inside, slopes = context.saved_tensors
        of_scale = None if slopes is None else (gradient * slopes).sum_to_size(context.scale_shape)
        return gradient * inside, of_scale, None, None

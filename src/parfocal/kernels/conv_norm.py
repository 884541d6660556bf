"""On a CPU, a convolution takes over the work of the BatchNorm and the activation that alone read its output.

Where the statistics are known before the convolution, the norm is folded into its weights, and never touches the maps.
They are known when they are frozen. For a 1×1 convolution they follow from the mean and covariance of its input.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn import functional

from parfocal.kernels import cpu_convolution
from parfocal.kernels.activations import ACTIVATIONS, activation_of
from parfocal.kernels.convolution_gradients import Geometry
from parfocal.kernels.cpu_convolution import convolve, is_suited, packed
from parfocal.kernels.cpu_linear import product
from parfocal.kernels.forward import replace_forward
from parfocal.models.analysis.stock import has_hooks, is_exactly, is_unchanged

_LEAST_WIDENING, _PIXELS_PER_CHANNEL = 3, 256
"""The input's covariance pays where the output has so many times its channels, and a batch so many pixels for each."""


@dataclass(frozen=True)
class Fusion:
    fast_gradients: bool = False
    is_constant: bool = False
    """No weight or statistic will change."""
    sees_one_group: Callable[[], bool] = lambda: True
    """Whether the samples that are passing through are one whole group of the norms."""


def fuse_norms(network: nn.Module, sole_readers: Mapping[str, str], fusion: Fusion) -> set[nn.Module]:
    """Gives the modules whose outputs are no longer their own."""
    modules = dict(network.named_modules())
    reader_of = {modules[maker]: modules[reader] for maker, reader in sole_readers.items()}
    fused = set[nn.Module]()
    for conv in reader_of:
        geometry = Geometry.of(conv, fast=fusion.fast_gradients) if is_exactly(conv, nn.Conv2d) else None
        if geometry and _is_known(norm := (followers := _next(conv, reader_of))[-1]):
            after = _next(norm, reader_of)
            if type(norm) is nn.BatchNorm2d and _is_activation(after[-1]):
                followers, after = followers + after, _next(after[-1], reader_of)
            chain = _Chain(conv, norm, followers, after[-1], geometry, fusion)
            replace_forward(conv, chain.forward)
            for follower in followers:
                replace_forward(follower, chain.follow, follower.forward)
            fused.update([conv, *followers[:-1]])
    return fused


def _next(module: nn.Module, reader_of: Mapping[nn.Module, nn.Module]) -> list[Any]:
    """The identities that its output goes through, then its sole reader or None."""
    reader = reader_of.get(module)
    return [reader, *_next(reader, reader_of)] if reader is not None and is_exactly(reader, nn.Identity) else [reader]


def _is_activation(module: Any) -> bool:
    return type(module) in ACTIVATIONS and is_unchanged(module)


def _is_known(norm: Any) -> bool:
    if is_exactly(norm, BatchNormAct2d):
        is_stock = is_exactly(norm.drop, nn.Identity) and _is_activation(norm.act)
    else:
        is_stock = is_exactly(norm, nn.BatchNorm2d)
    return is_stock and all(part is not None for part in (norm.weight, norm.bias, norm.running_mean))


class _Chain:
    def __init__(
        self, conv: Any, norm: Any, followers: list[Any], reader: nn.Module | None, geometry: Geometry, fusion: Fusion
    ) -> None:
        self._conv, self._norm, self._geometry, self._fusion = conv, norm, geometry, fusion
        self._followers, self._modules = followers, [one for module in (conv, *followers) for one in module.modules()]
        activation = activation_of(getattr(followers[-1], "act", followers[-1]))
        # A convolution's backward pass makes a new gradient, where that of a sum hands the same one to two branches.
        self._activation = replace(activation, owns_gradient=type(reader) is nn.Conv2d)
        self._folded: tuple[Tensor, Tensor] | None = None

    def forward(self, images: Tensor) -> Tensor:
        conv, norm = self._conv, self._norm
        if self._stands_back():
            return nn.Conv2d.forward(conv, images)
        if not (is_suited(images, conv.weight) and self._gains(images)):
            maps = nn.Conv2d.forward(conv, images)
            for follower in self._followers:
                maps = type(follower).forward(follower, maps)
            return maps
        if not norm.training:
            return convolve(images, *self._frozen(images), self._geometry, self._activation)
        if self._gains_by_covariance(pixels := images.numel() // conv.in_channels):
            mean, variance = _statistics_of_output(conv, images)
            _move_statistics(norm, mean, variance * (pixels / (pixels - 1)))
            return convolve(images, *self._fold(mean, variance), self._geometry, self._activation)
        return self._activation(nn.BatchNorm2d.forward(norm, convolve(images, conv.weight, conv.bias, self._geometry)))

    def follow(self, forward: Callable[[Tensor], Tensor], maps: Tensor) -> Tensor:
        return forward(maps) if self._stands_back() else maps

    def _stands_back(self) -> bool:
        """A hook must see what its own module takes and gives."""
        return any(map(has_hooks, self._modules)) or (self._norm.training and not self._fusion.sees_one_group())

    def _gains(self, images: Tensor) -> bool:
        values = images.numel() * max(1, self._conv.out_channels // self._conv.in_channels)
        if self._norm.training:
            return bool(values >= cpu_convolution.FEWEST_VALUES)
        # To fold is a pass over the weights.
        return self._fusion.is_constant or bool(
            values >= max(cpu_convolution.FEWEST_VALUES / 4, self._conv.weight.numel())
        )

    def _gains_by_covariance(self, pixels: int) -> bool:
        outputs, inputs, *kernel = self._conv.weight.shape
        is_pointwise = kernel == [1, 1] and self._geometry.is_plain
        is_large = outputs >= _LEAST_WIDENING * inputs and pixels >= _PIXELS_PER_CHANNEL * inputs
        # The gradients through the weights and through the statistics nearly cancel, which half precision cannot hold.
        return is_pointwise and is_large and not torch.is_autocast_enabled("cpu")

    def _frozen(self, images: Tensor) -> tuple[Tensor, Tensor]:
        statistics = self._norm.running_mean, self._norm.running_var
        if not self._fusion.is_constant or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return self._fold(*statistics)
        if self._folded is None:
            weight, bias = self._fold(*statistics)
            self._folded = packed(weight, self._geometry, images), bias
        return self._folded

    def _fold(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        conv, norm = self._conv, self._norm
        slope = norm.weight * (variance + norm.eps).rsqrt()
        shift = norm.bias.addcmul(mean if conv.bias is None else mean - conv.bias, slope, value=-1)
        return conv.weight * slope.view(-1, 1, 1, 1), shift


def _statistics_of_output(conv: nn.Conv2d, images: Tensor) -> tuple[Tensor, Tensor]:
    mean, covariance = _Moments.apply(images.permute(0, 2, 3, 1).flatten(0, 2))
    matrix = conv.weight.flatten(1)
    return functional.linear(mean, matrix, conv.bias), (matrix @ covariance * matrix).sum(1).clamp_min(0)


class _Moments(torch.autograd.Function):
    """The mean and covariance of the rows."""

    @staticmethod
    def forward(context: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(rows, mean := rows.mean(0))
        centred = rows - mean
        return mean, centred.T @ centred / len(rows)

    @staticmethod
    def backward(context: Any, of_mean: Tensor, of_covariance: Tensor) -> Tensor:
        rows, mean = context.saved_tensors
        matrix = (of_covariance + of_covariance.T) / len(rows)
        return product(rows, matrix, of_mean / len(rows) - matrix @ mean)


@torch.no_grad()
def _move_statistics(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked.add_(1)
    share = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean, share)
    norm.running_var.lerp_(variance, share)

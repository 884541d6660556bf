"""A convolution on a CPU, with faster gradients, and with its activation in as few passes over memory as can be."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from parfocal.kernels.activations import IDENTITY, Activation
from parfocal.kernels.convolution_gradients import Geometry
from parfocal.kernels.cpu_half import is_slow
from parfocal.kernels.cpu_linear import has_onednn
from parfocal.kernels.forward import replace_forward
from parfocal.models.analysis.stock import are_plain, is_exactly

FEWEST_VALUES = 1 << 18
"""On smaller maps, a node of autograd that is written in Python costs more than it gains."""


def speed_up_convolutions(network: nn.Module) -> None:
    for module in network.modules():
        geometry = Geometry.of(module, fast=True) if is_exactly(module, nn.Conv2d) else None
        if geometry is not None:
            replace_forward(module, _conv_forward, geometry, method="_conv_forward")


def _conv_forward(geometry: Geometry, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    has_own_gradient = torch.is_grad_enabled() and (geometry.images_gradient or geometry.weight_gradient)
    if has_own_gradient and input.numel() >= FEWEST_VALUES and is_suited(input, weight):
        return convolve(input, weight, bias, geometry)
    # On one pixel, oneDNN takes longer to set up than to compute.
    if input.shape[2:] == weight.shape[2:] == (1, 1) and geometry.is_plain and are_plain(input, weight):
        return functional.linear(input.flatten(1), weight.flatten(1), bias)[..., None, None]
    return functional.conv2d(input, weight, bias, *geometry.arguments)


def is_suited(images: Tensor, weight: Tensor) -> bool:
    """For `convolve`. A map of one pixel is a linear layer's work, and too little to gain on."""
    is_batch = images.ndim == 4 and len(images) > 0 and images.shape[2:].numel() > 1
    return (
        is_batch
        and images.is_cpu
        and are_plain(images, weight)
        and images.is_contiguous(memory_format=torch.channels_last)
    )


def convolve(
    images: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, activation: Activation = IDENTITY
) -> Tensor:
    operands: list[Any] = [images, weight, bias]
    if torch.is_autocast_enabled("cpu") and images.dtype != torch.float64:  # it does not reach into the kernels
        operands = [None if one is None else one.to(torch.get_autocast_dtype("cpu")) for one in operands]
    if not (torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in operands)):
        return _convolved(geometry, activation, *operands)
    if activation.needs_input:
        return activation.function(_Convolution.apply(*operands, geometry, IDENTITY))
    return _Convolution.apply(*operands, geometry, activation)  # type: ignore[no-any-return]


def _convolved(
    geometry: Geometry, activation: Activation, images: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    stride, padding, dilation, groups = geometry.arguments
    if images.dtype == torch.float64 or not has_onednn() or is_slow(images.device, images.dtype):
        return activation.function(functional.conv2d(images, weight, bias, *geometry.arguments), inplace=True)
    fused = torch.ops.mkldnn._convolution_pointwise
    return fused(images, weight, bias, padding, stride, dilation, groups, *activation.in_onednn, "")  # type: ignore[no-any-return]


def packed(weight: Tensor, geometry: Geometry, images: Tensor) -> Tensor:
    """A constant weight in the order that oneDNN would otherwise copy it to in every call."""
    if weight.dtype != torch.float32 or not has_onednn():
        return weight
    stride, padding, dilation, groups = geometry.arguments
    return torch.ops.mkldnn._reorder_convolution_weight(weight, padding, stride, dilation, groups, images.shape)  # type: ignore[no-any-return]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, images: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, activation: Activation
    ) -> Tensor:
        output = _convolved(geometry, activation, images, weight, bias)
        context.save_for_backward(images, weight, output if activation.backward else None)
        context.geometry, context.activation = geometry, activation
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, output = context.saved_tensors
        if output is not None:
            gradient = context.activation.gradient(gradient, output)
        with torch.autocast("cpu", enabled=False):
            return *context.geometry.gradients(gradient, images, weight, context.needs_input_grad), None, None

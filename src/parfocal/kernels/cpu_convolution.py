"""A faster weight gradient for convolutions on small AVX2 CPUs, where oneDNN's reaches half the machine's rate.

It is the same sum, as matrix products over patches or Winograd tiles, a few images at a time to stay in the cache.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from parfocal.kernels.forward import replace_forward
from parfocal.models.stock import are_ordinary, is_exactly

_PATCHES_AT_ONCE = 3200
_FEWEST_CHANNELS = 32
_TILES_AT_ONCE = 600
_WINOGRAD_CHANNELS = 64
"""With fewer, the transforms cost more than they save."""
_MOST_THREADS = 4
"""The gain was measured on few cores, and products this small would not keep many busy."""


def gains_here() -> bool:
    is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
    return is_avx2 and torch.get_num_threads() <= _MOST_THREADS


def use_patch_gradients(network: nn.Module) -> None:
    for module in network.modules():
        if (
            is_exactly(module, nn.Conv2d)
            and (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
            and not isinstance(module.padding, str)
            and module.kernel_size != (1, 1)
            and module.in_channels >= _FEWEST_CHANNELS
        ):
            replace_forward(module, _convolve, module.stride, module.padding, method="_conv_forward")


def _convolve(stride: Any, padding: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if input.ndim == 4 and weight.requires_grad and torch.is_grad_enabled() and are_ordinary(input, weight):
        return _Convolution.apply(input, weight, bias, stride, padding)  # type: ignore[no-any-return]
    return functional.conv2d(input, weight, bias, stride, padding)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
        context.save_for_backward(images, weight)
        context.geometry = stride, padding
        return functional.conv2d(images, weight, bias, stride, padding)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (images, weight), (stride, padding) = context.saved_tensors, context.geometry
        wanted = [context.needs_input_grad[0], False, False]
        of_images, _, _ = torch.ops.aten.convolution_backward(
            gradient, images, weight, None, stride, padding, [1, 1], False, [0, 0], 1, wanted
        )
        of_bias = gradient.sum((0, 2, 3)) if context.needs_input_grad[2] else None
        if (weight.shape[2:], stride, padding) == ((3, 3), (1, 1), (1, 1)) and min(
            weight.shape[:2]
        ) >= _WINOGRAD_CHANNELS:
            return of_images, _winograd_weight_gradient(gradient, images), of_bias, None, None
        return of_images, _weight_gradient(gradient, images, weight.shape, stride, padding), of_bias, None, None


def _weight_gradient(gradient: Tensor, images: Tensor, shape: torch.Size, stride: Any, padding: Any) -> Tensor:
    outputs, inputs, height, width = shape
    total = gradient.new_zeros(outputs, height * width * inputs)
    at_once = max(1, _PATCHES_AT_ONCE // gradient.shape[2:].numel())
    for some_images, their_gradient in zip(images.split(at_once), gradient.split(at_once), strict=True):
        padded = functional.pad(some_images.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
        # (images, rows, columns, kernel height, kernel width, inputs)
        patches = padded.unfold(1, height, stride[0]).unfold(2, width, stride[1]).permute(0, 1, 2, 4, 5, 3)
        total.addmm_(their_gradient.permute(0, 2, 3, 1).reshape(-1, outputs).T, patches.reshape(-1, total.shape[1]))
    return total.view(outputs, height, width, inputs).permute(0, 3, 1, 2)


def _winograd_weight_gradient(gradient: Tensor, images: Tensor) -> Tensor:
    """Of a 3×3 convolution, by Winograd's F(2×2, 3×3): 16 products for each tile of four outputs, and not 36."""
    of_inputs, of_outputs, of_kernel = (
        torch.kron(matrix := gradient.new_tensor(rows), matrix)
        for rows in (
            [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
            [[1, 0], [1, 1], [1, -1], [0, -1]],
            [[1, 0.5, 0.5, 0], [0, 0.5, -0.5, 0], [0, 0.5, 0.5, 1]],
        )
    )
    (_, outputs, height, width), inputs = gradient.shape, images.shape[1]

    def transformed(values: Tensor, border: int, matrix: Tensor) -> Tensor:
        """(16, tiles, channels)."""
        padding = (0, 0, border, border + width % 2, border, border + height % 2)
        side, padded = 2 + 2 * border, functional.pad(values.permute(0, 2, 3, 1), padding)
        tiles = padded.unfold(1, side, 2).unfold(2, side, 2).permute(4, 5, 0, 1, 2, 3)
        return (matrix @ tiles.reshape(side * side, -1)).view(16, -1, values.shape[1])

    total, at_once = gradient.new_zeros(16, outputs, inputs), max(1, 4 * _TILES_AT_ONCE // (height * width))
    for some_images, their_gradient in zip(images.split(at_once), gradient.split(at_once), strict=True):
        total.baddbmm_(transformed(their_gradient, 0, of_outputs).mT, transformed(some_images, 1, of_inputs))
    kernel = (of_kernel @ total.flatten(1)).view(3, 3, outputs, inputs)
    return kernel.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)

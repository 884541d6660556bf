"""The gradients of a convolution on a CPU, each by the fastest way known for its shape. All are the same sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from parfocal.kernels.cpu_linear import has_onednn

_PATCHES_AT_ONCE = 3200
_FEWEST_CHANNELS = 32
_TILES_AT_ONCE = 600
_WINOGRAD_CHANNELS = 64
"""With fewer, the transforms cost more than they save."""
_MOST_THREADS = 4
"""The gain was measured on few cores, and products this small would not keep many busy."""
_WIDEST_STRIP = 3


def products_gain() -> bool:
    """On small AVX2 CPUs, oneDNN's weight gradient reaches half of the machine's rate."""
    is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
    return is_avx2 and torch.get_num_threads() <= _MOST_THREADS


@dataclass(frozen=True)
class Geometry:
    stride: Any = (1, 1)
    padding: Any = (0, 0)
    dilation: Any = (1, 1)
    groups: int = 1
    images_gradient: Callable[..., Tensor] | None = None
    weight_gradient: Callable[..., Tensor] | None = None
    """Each where there is a faster way than PyTorch's."""

    @classmethod
    def of(cls, conv: nn.Conv2d, *, fast: bool) -> Self | None:
        if conv.padding_mode != "zeros" or isinstance(conv.padding, str):
            return None
        plain = cls(conv.stride, conv.padding, conv.dilation, conv.groups)
        return replace(plain, **_faster_ways(conv)) if fast and conv.dilation == (1, 1) and has_onednn() else plain

    @property
    def arguments(self) -> tuple[Any, Any, Any, int]:
        return self.stride, self.padding, self.dilation, self.groups

    @property
    def is_plain(self) -> bool:
        return self.arguments == ((1, 1), (0, 0), (1, 1), 1)

    def gradients(self, gradient: Tensor, images: Tensor, weight: Tensor, wanted: Sequence[bool]) -> list[Any]:
        """Of the images, the weight and the bias."""
        # But for a depthwise kernel, oneDNN takes longer for the bias than a pass of its own does.
        ways = self.images_gradient, self.weight_gradient, _summed if self.weight_gradient or self.groups == 1 else None
        mask = [needs and way is None for needs, way in zip(wanted, ways, strict=False)]
        stock = _stock(gradient, images, weight, self, mask) if any(mask) else [None] * 3
        return [
            (way(gradient, images, weight, self) if way else one) if needs else None
            for needs, way, one in zip(wanted, ways, stock, strict=False)
        ]


def _faster_ways(conv: nn.Conv2d) -> dict[str, Any]:
    inputs, outputs, kernel = conv.in_channels, conv.out_channels, conv.kernel_size
    keeps_size = conv.stride == (1, 1) and kernel == tuple(2 * int(border) + 1 for border in conv.padding)
    if 1 < conv.groups == inputs == outputs:
        return {
            "images_gradient": _by_flipped_kernel if keeps_size else _in_full_precision,
            "weight_gradient": _by_strips if kernel[1] > _WIDEST_STRIP else None,
        }
    if conv.groups > 1:
        return {}
    if kernel == (1, 1):
        gains = keeps_size and 16 < inputs < outputs and torch.backends.cpu.get_cpu_capability() == "AVX512"
        return {"weight_gradient": _with_roles_swapped if gains else None}
    if inputs < _FEWEST_CHANNELS or not products_gain():
        return {}
    takes_winograd = kernel == (3, 3) and keeps_size and min(inputs, outputs) >= _WINOGRAD_CHANNELS
    return {"weight_gradient": _by_winograd if takes_winograd else _by_patches}


def _stock(gradient: Tensor, images: Tensor, weight: Tensor, geometry: Geometry, mask: list[bool]) -> Any:
    return torch.ops.aten.convolution_backward(
        gradient, images, weight, [len(weight)], *geometry.arguments[:3], False, [0, 0], geometry.groups, mask
    )


def _summed(gradient: Tensor, *_: object) -> Tensor:
    return gradient.sum((0, 2, 3))


def _by_flipped_kernel(gradient: Tensor, _: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    return functional.conv2d(gradient, weight.flip(2, 3), None, *geometry.arguments)


def _in_full_precision(gradient: Tensor, images: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """For a strided depthwise kernel, oneDNN takes 20 to 90 times as long in bf16."""
    wide = torch.promote_types(gradient.dtype, torch.float32)
    like = images if images.dtype == wide else torch.empty_like(images, dtype=wide)
    return _stock(gradient.to(wide), like, weight.to(wide), geometry, [True, False, False])[0].to(images.dtype)  # type: ignore[no-any-return]


def _by_strips(gradient: Tensor, images: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Of a depthwise kernel. oneDNN is many times faster for one of up to three columns."""
    strips, unpadded = [], replace(geometry, padding=(geometry.padding[0], 0))
    for number, strip in enumerate(weight.split(_WIDEST_STRIP, 3)):
        left = geometry.padding[1] - number * _WIDEST_STRIP
        seen = (gradient.shape[3] - 1) * geometry.stride[1] + strip.shape[3]
        shifted = functional.pad(images, (left, seen - left - images.shape[3]))
        strips.append(_stock(gradient, shifted, strip.contiguous(), unpadded, [False, True, False])[1])
    return torch.cat(strips, 3)


def _with_roles_swapped(gradient: Tensor, images: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Of a 1×1 kernel. With AVX-512, oneDNN is faster where the output is the narrower side."""
    like = weight.new_empty(weight.transpose(0, 1).shape)
    return _stock(images, gradient, like, geometry, [False, True, False])[1].transpose(0, 1)  # type: ignore[no-any-return]


def _by_patches(gradient: Tensor, images: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """As matrix products, a few images at a time to stay in the cache."""
    (outputs, inputs, height, width), stride, padding = weight.shape, geometry.stride, geometry.padding
    total = gradient.new_zeros(outputs, height * width * inputs)
    at_once = max(1, _PATCHES_AT_ONCE // gradient.shape[2:].numel())
    for some_images, their_gradient in zip(images.split(at_once), gradient.split(at_once), strict=True):
        padded = functional.pad(some_images.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
        # (images, rows, columns, kernel height, kernel width, inputs)
        patches = padded.unfold(1, height, stride[0]).unfold(2, width, stride[1]).permute(0, 1, 2, 4, 5, 3)
        total.addmm_(their_gradient.permute(0, 2, 3, 1).reshape(-1, outputs).T, patches.reshape(-1, total.shape[1]))
    return total.view(outputs, height, width, inputs).permute(0, 3, 1, 2)


def _by_winograd(gradient: Tensor, images: Tensor, *_unused: object) -> Tensor:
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

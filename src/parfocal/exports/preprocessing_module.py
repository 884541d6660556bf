"""`Preprocessing` as tensor arithmetic that a graph can hold, for an image of any size.

Each pass of the resize is a matrix product. ONNX's Resize has no Lanczos filter, and few runtimes antialias with it.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from parfocal.data.transforms.normalizer import Normalizer
from parfocal.data.transforms.preprocessing import Preprocessing

_LUMA = torch.tensor([19595, 38470, 7471]).view(3, 1, 1) / 65536
"""BT.601, in Pillow's fixed point."""


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp_min(0)


def _catmull_rom(distance: Tensor) -> Tensor:
    x = distance.clamp_max(2)
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


def _lanczos(distance: Tensor) -> Tensor:
    x = distance.clamp(1e-4, 3.0) * torch.pi
    return x.sin() * (x / 3).sin() * 3 / (x * x)


_FILTERS: dict[str, Callable[[Tensor], Tensor]] = {"bilinear": _triangle, "bicubic": _catmull_rom, "lanczos": _lanczos}


class PreprocessingModule(nn.Module):
    """From uint8 RGB of (height, width, 3) to a normalised batch of one."""

    def __init__(self, steps: Preprocessing) -> None:
        super().__init__()
        self._steps = steps

    def forward(self, image: Tensor) -> Tensor:
        steps, pixels = self._steps, image.permute(2, 0, 1).float()
        if steps.channels == 1:
            pixels = _to_bytes((pixels * _LUMA).sum(0, keepdim=True))
        height, width = (torch.scalar_tensor(side, dtype=torch.int64) for side in image.shape[:2])
        to_height, to_width = map(torch.tensor, steps.resize_to)
        if steps.resize == "shortest":
            to_height, to_width = (
                to_height.maximum((height * to_width).div(width, rounding_mode="floor")),
                to_width.maximum((width * to_height).div(height, rounding_mode="floor")),
            )
        elif steps.resize == "pad":
            to_height, to_width = (
                own.minimum((2 * side * to + other).div(2 * other, rounding_mode="floor")).maximum(torch.tensor(1))
                for own, side, to, other in ((to_height, height, to_width, width), (to_width, width, to_height, height))
            )
        # Pillow, too, clips after each pass.
        pixels = _to_bytes(pixels @ self._weights(image.shape[1], to_width, steps.size[1]).T)
        pixels = _to_bytes(self._weights(image.shape[0], to_height, steps.size[0]) @ pixels)
        if steps.resize == "pad":
            rows, columns = map(_is_inside, (to_height, to_width), steps.size)
            pixels = pixels.where(rows[:, None] & columns, torch.tensor(steps.fill).float()[:, None, None])
        if steps.channel_order == "bgr":
            pixels = pixels.flip(0)
        return Normalizer(steps)(pixels[None])

    def _weights(self, side: int, resized: Tensor, kept: int) -> Tensor:
        """(kept, side): the share of each pixel in each of the resized ones that the centre crop keeps."""
        length, sources = torch.scalar_tensor(side, dtype=torch.int64), torch.arange(side)
        targets = _kept_places(resized, kept)[:, None]
        if self._steps.resize == "pad":
            targets = targets.minimum(resized - 1).maximum(torch.tensor(0))
        # In whole numbers, of which a pixel is 2 × resized, so that a long side loses no precision.
        distances = (2 * targets + 1) * length - (2 * sources + 1) * resized
        if self._steps.interpolation == "nearest":
            return ((distances + resized).float().ge(0) & (distances - resized).float().lt(0)).float()
        weights = _FILTERS[self._steps.interpolation](distances.abs() / (2 * length.maximum(resized)))
        return weights / weights.sum(1, keepdim=True)


def _kept_places(resized: Tensor, kept: int) -> Tensor:
    """Of the centre crop, along a resized side. Where that is the shorter, some lie outside."""
    margin = (resized - kept) / 2
    return torch.arange(kept) + margin.round().where(margin >= 0, margin.ceil()).long()


def _is_inside(resized: Tensor, kept: int) -> Tensor:
    places = _kept_places(resized, kept).float()
    return (places >= 0) & (places < resized.float())


def _to_bytes(values: Tensor) -> Tensor:
    return (values + 0.5).floor().clamp(0, 255)

"""The usual augmentation of small images, a batch at a time: for one such image, Python costs more than the pixels do.

It makes the same draws as `Augmentation`, and its pixels differ by rounding. Every factor is a multiple of a power of
two and every sum is exact, so an image comes out the same in any batch.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from parfocal.config.sections.augment import Affine
from parfocal.data.decode.pixels import Pixels, decode_pixels
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.data.transforms.crops import Box, random_box
from parfocal.data.transforms.distortions import LUMA, ColorJitter

_LONGEST_SIDE = 64
"""Above it, a dense product with the filter costs more than it saves."""
_UNITS = 2.0**13
_MOST_JITTER = 1
"""So that a sum of 255 × the factors in these units stays below 2^24."""


class AugmentationParams(NamedTuple):
    pixels: Pixels
    box: Box
    flips: tuple[bool, bool]
    """Left to right, and top to bottom."""
    colours: list[tuple[str, float]]


class BatchedAugmentation:
    """Gives a draft for each small image, which `stack` carries out. It draws only from Python's `random`."""

    def __init__(self, one_by_one: Augmentation) -> None:
        self._one_by_one, self._augment, self._steps = one_by_one, one_by_one.settings, one_by_one.preprocessing
        height, width = self._steps.size
        self._ratio = self._augment.crop_ratio[0] * width / height, self._augment.crop_ratio[1] * width / height
        self._longest = min(_LONGEST_SIDE, 2 * min(height, width) - 1)
        self._flips = [
            0 if chance == "auto" else chance for chance in (self._augment.flip, self._augment.vertical_flip)
        ]
        jitter = self._augment.color_jitter
        self._jitter = ColorJitter(jitter) if jitter.brightness or jitter.contrast or jitter.saturation else None

    @classmethod
    def of(cls, transform: object) -> Self | None:
        if type(transform) is not Augmentation:
            return None
        augment, steps, jitter = transform.settings, transform.preprocessing, transform.settings.color_jitter
        has_more = jitter.hue or augment.lighting or augment.policy or augment.custom or augment.erase.probability
        is_usual = augment.crop == "resized" and augment.affine == Affine() and not has_more
        is_mild = max(jitter.brightness, jitter.contrast, jitter.saturation) <= _MOST_JITTER
        is_small = max(steps.size) <= _LONGEST_SIDE and steps.interpolation in ("bilinear", "bicubic")
        return cls(transform) if is_usual and is_mild and is_small else None

    def __call__(self, image: Image.Image) -> tuple[Pixels | AugmentationParams]:
        if max(image.size) > self._longest:
            return self._one_by_one(image)
        pixels = decode_pixels(image, self._steps.channels, tones=self._steps.tones)
        box = random_box(pixels.shape[1], pixels.shape[0], self._augment.crop_area, self._ratio)
        mirrors, turns = (bool(chance) and random.random() < chance for chance in self._flips)
        jitters = self._jitter is not None and random.random() < self._jitter.settings.probability
        return (
            AugmentationParams(pixels, box, (mirrors, turns), self._jitter.draw() if self._jitter and jitters else []),
        )

    def stack(self, samples: Sequence[Pixels | AugmentationParams]) -> Pixels:
        stacked = np.empty((len(samples), *self._steps.size, self._steps.channels), np.uint8)
        alike = defaultdict[tuple[int, ...], dict[int, AugmentationParams]](dict)
        for row, sample in enumerate(samples):
            if isinstance(sample, AugmentationParams):
                alike[sample.pixels.shape][row] = sample
            else:
                stacked[row] = sample
        for by_row in alike.values():
            drafts = list(by_row.values())
            planes = _jittered(self._cropped(drafts), [draft.colours for draft in drafts])
            pixels = torch.empty(len(drafts), *stacked.shape[1:], dtype=torch.uint8).copy_(planes.permute(0, 2, 3, 1))
            stacked[list(by_row)] = self._steps.ordered(pixels.numpy())
        return stacked

    def _cropped(self, drafts: list[AugmentationParams]) -> Tensor:
        """(images, channels, height, width). The rows are resized first, and rounded, as PyTorch and Pillow do it."""
        pixels = torch.from_numpy(np.stack([draft.pixels for draft in drafts]))
        planes = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        left, top, width, height = torch.tensor([draft.box for draft in drafts]).T
        mirrors, turns = torch.tensor([draft.flips for draft in drafts]).T
        across = self._filter(planes.shape[3], self._steps.size[1], left, width, mirrors)
        down = self._filter(planes.shape[2], self._steps.size[0], top, height, turns)
        planes = _as_levels(planes.flatten(1, 2) @ across.mT).unflatten(1, planes.shape[1:3])
        return _as_levels(down[:, None] @ planes)

    def _filter(self, side: int, to: int, starts: Tensor, lengths: Tensor, flips: Tensor) -> Tensor:
        """(images, to, side)."""
        windows = _filters(self._longest, to, self._steps.interpolation).unfold(3, side, 1)
        return windows[flips.long(), lengths - 1, :, self._longest - starts]


@cache
def _filters(longest: int, to: int, interpolation: str) -> Tensor:
    """(whether flipped, length − 1, to, place). The weights of each length start at the place `longest`."""
    table = torch.zeros(longest, to, 3 * longest)
    for length in range(1, longest + 1):
        pixels = torch.eye(length, dtype=torch.float64)[None, None]
        weights = functional.interpolate(pixels, (length, to), mode=interpolation, antialias=True)[0, 0]
        table[length - 1, :, longest : longest + length] = _in_units(weights.T)
    return torch.stack([table, table.flip(1)])


def _jittered(planes: Tensor, colours: list[list[tuple[str, float]]]) -> Tensor:
    """Each change is a matrix on the channels and a shift, so the images' first changes are made at once, and so on."""
    values, channels = planes.flatten(2), planes.shape[1]
    luma = LUMA if channels == 3 else np.ones(1)
    for turn in range(max(map(len, colours))):
        names, amounts = map(np.array, zip(*(own[turn] if own else ("", 1.0) for own in colours), strict=True))
        greying, flattening = ((1 - amounts) * (names == name) for name in ("saturation", "contrast"))
        matrices = amounts[:, None, None] * np.eye(channels) + greying[:, None, None] * luma
        shifts = flattening * (values.sum(2).numpy() * luma).sum(1) / values.shape[2]
        matrix, shift = (_in_units(torch.from_numpy(one)) for one in (matrices, shifts[:, None, None]))
        values = _as_levels(torch.baddbmm(shift, matrix, values))
    return values.view(planes.shape)


def _in_units(factors: Tensor) -> Tensor:
    return ((factors * _UNITS).round() / _UNITS).float()


def _as_levels(values: Tensor) -> Tensor:
    return values.round_().clamp_(0, 255)

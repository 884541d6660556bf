"""The random crops that bring a training image to the network's size. They draw from Python's `random`."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from parfocal.data.decode.decoder import is_jpeg
from parfocal.data.decode.orientation import upright_jpeg_size
from parfocal.data.decode.pixels import SMALL_PIXELS, Decoded, Pixels, as_image, as_pixels, decode_pixels
from parfocal.data.transforms.preprocessing import Preprocessing

Box = tuple[int, int, int, int]
"""(left, top, width, height)."""

_TRIES = 10
_LONGEST = 8
"""An image with sides in a higher ratio is left to `fitted`, which bounds the memory."""
_SMALLEST_WHOLE = 0.8
_SHARE_AT_FULL_SIZE = 0.25
"""So that training also has images without a margin, as evaluation's are."""


def random_box(width: int, height: int, area: tuple[float, float], ratio: tuple[float, float]) -> Box:
    """Uniform in area, log-uniform in aspect ratio, else the largest central box."""
    for _ in range(_TRIES):
        box_area = width * height * random.uniform(*area)
        aspect = math.exp(random.uniform(math.log(ratio[0]), math.log(ratio[1])))
        box_width, box_height = round(math.sqrt(box_area * aspect)), round(math.sqrt(box_area / aspect))
        if 0 < box_width <= width and 0 < box_height <= height:
            return random.randint(0, width - box_width), random.randint(0, height - box_height), box_width, box_height
    aspect = min(max(width / height, ratio[0]), ratio[1])
    box_width, box_height = min(width, max(1, round(height * aspect))), min(height, max(1, round(width / aspect)))
    return (width - box_width) // 2, (height - box_height) // 2, box_width, box_height


@dataclass(frozen=True)
class RandomCrops:
    """Random boxes of one image, each at its own size."""

    preprocessing: Preprocessing
    crops: Sequence[tuple[tuple[int, int], tuple[float, float]]]
    """Of each: its (height, width), and the least and the greatest share of the image's area."""
    ratio: tuple[float, float]
    scaled_decode: bool

    def __call__(self, image: Image.Image) -> list[Pixels]:
        channels, sizes = self.preprocessing.channels, [size for size, _ in self.crops]
        if self.scaled_decode and is_jpeg(image):
            # The boxes are drawn first, as the most demanding one decides how small the JPEG may be decoded.
            boxes = self._boxes(whole := upright_jpeg_size(image))
            shrink = min(min(box[2] // size[1], box[3] // size[0]) for box, size in zip(boxes, sizes, strict=True))
            pixels = decode_pixels(image, channels, shrink, max(top + height for _, top, _, height in boxes))
        else:
            pixels = decode_pixels(image, channels, tones=self.preprocessing.tones)
            boxes = self._boxes(whole := (pixels.shape[1], pixels.shape[0]))
        return [
            resized(_cut_out(pixels, whole, box), size, self.preprocessing.interpolation)
            for box, size in zip(boxes, sizes, strict=True)
        ]

    def first(self, image: Image.Image) -> Pixels:
        return self(image)[0]

    def _boxes(self, whole: tuple[int, int]) -> list[Box]:
        narrowest, widest = self.ratio
        return [
            random_box(*whole, area, (narrowest * width / height, widest * width / height))
            for (height, width), area in self.crops
        ]


def _cut_out(pixels: Pixels, whole: tuple[int, int], box: Box) -> Pixels:
    """The box was drawn on an image of `whole`, which may have been decoded smaller."""
    left, top, width, height = box
    x, y = pixels.shape[1] / whole[0], pixels.shape[0] / whole[1]
    row, column = min(round(top * y), pixels.shape[0] - 1), min(round(left * x), pixels.shape[1] - 1)
    return pixels[row : max(row + 1, round((top + height) * y)), column : max(column + 1, round((left + width) * x))]


@dataclass(frozen=True)
class CenterCrop:
    preprocessing: Preprocessing
    scaled_decode: bool
    by_pillow: bool = False
    """Even for a JPEG with scaled decoding, whose pixels are not evaluation's anyway."""

    def __call__(self, image: Image.Image) -> Pixels:
        steps, (shorter, longer) = self.preprocessing, sorted(image.size)
        is_photo = is_jpeg(image) and shorter * longer > SMALL_PIXELS and longer <= _LONGEST * shorter
        if self.by_pillow or not (self.scaled_decode and is_photo):
            return steps.fitted(image, self.shrink(image))
        pixels = decode_pixels(image, steps.channels, self.shrink(image))
        width, height = steps.resized_size(pixels.shape[1], pixels.shape[0])
        return steps.fitted(Decoded(resized(pixels, (height, width), steps.interpolation)))

    def shrink(self, image: Image.Image) -> int:
        """How many times smaller it may be decoded."""
        if not self.scaled_decode or not is_jpeg(image):
            return 1
        width, height = upright_jpeg_size(image)
        to_width, to_height = self.preprocessing.resized_size(width, height)
        return min(width // to_width, height // to_height)


@dataclass(frozen=True)
class PaddedCrop:
    center: CenterCrop
    padding: int

    def __call__(self, image: Image.Image) -> Pixels:
        pixels, padding = self.center(image), self.padding
        height, width, channels = pixels.shape
        padded = np.zeros((height + 2 * padding, width + 2 * padding, channels), np.uint8)
        padded[padding : padding + height, padding : padding + width] = pixels
        left, top = random.randint(0, 2 * padding), random.randint(0, 2 * padding)
        return padded[top : top + height, left : left + width]


@dataclass(frozen=True)
class WholeCrop:
    """All that evaluation sees. Most images are made a little smaller, and put at a random place on their mean."""

    center: CenterCrop

    def __call__(self, image: Image.Image) -> Pixels:
        pixels = self.center(image)
        if random.random() < _SHARE_AT_FULL_SIZE:
            return pixels
        height, width = (random.randint(math.ceil(side * _SMALLEST_WHOLE), side) for side in pixels.shape[:2])
        top, left = random.randint(0, pixels.shape[0] - height), random.randint(0, pixels.shape[1] - width)
        canvas = np.full(pixels.shape, pixels[::4, ::4].mean((0, 1)).round(), np.uint8)
        canvas[top : top + height, left : left + width] = resized(
            pixels, (height, width), self.center.preprocessing.interpolation
        )
        return canvas


@dataclass(frozen=True)
class ShiftedCrop:
    preprocessing: Preprocessing

    def __call__(self, image: Image.Image) -> Pixels:
        pixels = decode_pixels(image, self.preprocessing.channels, tones=self.preprocessing.tones)
        height, width = self.preprocessing.size
        whole = self.preprocessing.resized_size(pixels.shape[1], pixels.shape[0])
        if whole[0] < width or whole[1] < height:  # it is padded, so there is nothing to shift to
            return self.preprocessing.fitted(Decoded(pixels))
        box = (random.randint(0, whole[0] - width), random.randint(0, whole[1] - height), width, height)
        return resized(_cut_out(pixels, whole, box), (height, width), self.preprocessing.interpolation)


def resized(pixels: Pixels, size: tuple[int, int], interpolation: str) -> Pixels:
    """At `size` (height, width). PyTorch's filters are Pillow's, to within rounding, and several times faster."""
    if pixels.shape[:2] == size:
        return pixels
    if interpolation not in ("bilinear", "bicubic"):
        return as_pixels(as_image(pixels).resize(size[::-1], Image.Resampling[interpolation.upper()]))
    # Copied with its new axis, whose stride decides whether the result has its channels last too.
    batch = torch.from_numpy(pixels[None].copy()).permute(0, 3, 1, 2)
    planes: Pixels = functional.interpolate(batch, size, mode=interpolation, antialias=True).numpy()[0]
    return planes.transpose(1, 2, 0)

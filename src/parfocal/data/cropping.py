"""The random crops that bring a training image to the network's size. They draw from Python's `random`."""

import math
import random
from dataclasses import dataclass

from PIL import Image

from parfocal.data.decoding import decode, is_jpeg, upright_jpeg_size
from parfocal.data.preprocessing import Preprocessing

Box = tuple[int, int, int, int]
"""(left, top, width, height)."""

_TRIES = 10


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
class ResizedCrop:
    preprocessing: Preprocessing
    area: tuple[float, float]
    ratio: tuple[float, float]
    scaled_decode: bool

    def __call__(self, image: Image.Image) -> Image.Image:
        to_height, to_width = self.preprocessing.size
        ratio = (self.ratio[0] * to_width / to_height, self.ratio[1] * to_width / to_height)
        if self.scaled_decode and is_jpeg(image):
            # The box is drawn first, as it decides how small the JPEG may be decoded.
            whole = upright_jpeg_size(image)
            box = random_box(*whole, self.area, ratio)
            picture = decode(image, self.preprocessing.channels, min(box[2] // to_width, box[3] // to_height))
        else:
            picture = decode(image, self.preprocessing.channels)
            whole, box = picture.size, random_box(*picture.size, self.area, ratio)
        return cut_out(picture, whole, box, self.preprocessing.size, self.preprocessing.filter)


def cut_out(
    picture: Image.Image, whole: tuple[int, int], box: Box, size: tuple[int, int], resample: Image.Resampling
) -> Image.Image:
    """The box at `size` (height, width). It was drawn on an image of `whole`, which `picture` may be smaller than."""
    left, top, width, height = box
    x, y = picture.width / whole[0], picture.height / whole[1]
    scaled = (left * x, top * y, min((left + width) * x, picture.width), min((top + height) * y, picture.height))
    return picture.resize((size[1], size[0]), resample, scaled)


@dataclass(frozen=True)
class CenterCrop:
    preprocessing: Preprocessing
    scaled_decode: bool

    def __call__(self, image: Image.Image) -> Image.Image:
        shrink = 1
        if self.scaled_decode and is_jpeg(image):
            width, height = upright_jpeg_size(image)
            to_width, to_height = self.preprocessing.resized_size(width, height)
            shrink = min(width // to_width, height // to_height)
        return self.preprocessing.fit(decode(image, self.preprocessing.channels, shrink))


@dataclass(frozen=True)
class PaddedCrop:
    center: CenterCrop
    padding: int

    def __call__(self, image: Image.Image) -> Image.Image:
        picture = self.center(image)
        left, top = (random.randint(-self.padding, self.padding) for _ in range(2))
        return picture.crop((left, top, left + picture.width, top + picture.height))  # black beyond the edges


@dataclass(frozen=True)
class ShiftedCrop:
    preprocessing: Preprocessing

    def __call__(self, image: Image.Image) -> Image.Image:
        picture, (height, width) = decode(image, self.preprocessing.channels), self.preprocessing.size
        whole = self.preprocessing.resized_size(*picture.size)
        box = (random.randint(0, whole[0] - width), random.randint(0, whole[1] - height), width, height)
        return cut_out(picture, whole, box, self.preprocessing.size, self.preprocessing.filter)

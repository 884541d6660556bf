"""The random crops that bring a training image to the network's size. They draw from Python's `random`."""

import math
import random
from dataclasses import dataclass

from PIL import Image

from parfocal.data.decoding import decode, is_jpeg, upright_jpeg_size
from parfocal.data.preprocessing import Preprocessing

_TRIES = 10


def random_box(
    width: int, height: int, area: tuple[float, float], ratio: tuple[float, float]
) -> tuple[int, int, int, int]:
    """(left, top, width, height): uniform in area, log-uniform in aspect ratio, else the largest central box."""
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
            width, height = upright_jpeg_size(image)
            left, top, box_width, box_height = random_box(width, height, self.area, ratio)
            picture = decode(image, self.preprocessing.channels, min(box_width // to_width, box_height // to_height))
        else:
            picture = decode(image, self.preprocessing.channels)
            width, height = picture.size
            left, top, box_width, box_height = random_box(width, height, self.area, ratio)
        x, y = picture.width / width, picture.height / height
        box = (
            left * x,
            top * y,
            min((left + box_width) * x, picture.width),
            min((top + box_height) * y, picture.height),
        )
        return picture.resize((to_width, to_height), self.preprocessing.filter, box)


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

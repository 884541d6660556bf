"""The exact path from a picture to a network's input. It is stored with every run and in every export."""

import math
from typing import Literal, Self

import numpy as np
import numpy.typing as npt
from PIL import Image
from pydantic import BaseModel, ConfigDict

from parfocal.config.sections.augment import Augment
from parfocal.config.sections.data import Data, Interpolation
from parfocal.config.sections.fields import decided
from parfocal.core.errors import BadInputError
from parfocal.data.decode.decoder import USUAL_TONES, Colour, Tones, decode
from parfocal.data.decode.pixels import Decoded, as_pixels
from parfocal.data.decode.pixels import Pixels as Pixels

_LONGEST_WHOLE_RESIZE = 32
"""An image longer than this many crops is resized only where the crop falls, to bound the memory."""


class Preprocessing(BaseModel):
    """Orient, bring to 8 bits, lay over the background, resize, crop the centre, order the channels, normalise."""

    model_config = ConfigDict(frozen=True)

    size: tuple[int, int]
    """(height, width) of the centre crop."""
    resize: Literal["shortest", "squash", "pad"]
    resize_to: tuple[int, int]
    """(height, width) that the resized image covers (`shortest`), has (`squash`) or fits into (`pad`)."""
    interpolation: Interpolation
    channels: Literal[1, 3]
    channel_order: Literal["rgb", "bgr"]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    background: Colour = USUAL_TONES.background
    white_level: int = USUAL_TONES.white_level

    @classmethod
    def from_recipe(cls, data: Data) -> Self:
        size, channels = decided(data.size), decided(data.channels)
        height, width = (size, size) if isinstance(size, int) else size
        # The recipe of a run from before these keys leaves them `auto`.
        background = USUAL_TONES.background if data.background == "auto" else data.background
        return cls(
            size=(height, width),
            resize=decided(data.resize),
            resize_to=_enlarged((height, width), decided(data.crop_fraction)),
            interpolation=decided(data.interpolation),
            channels=channels,
            channel_order=decided(data.channel_order),
            mean=_per_channel(decided(data.mean), channels, "data.mean"),
            std=_per_channel(decided(data.std), channels, "data.std"),
            background=(background, background, background) if isinstance(background, int) else background,
            white_level=USUAL_TONES.white_level if data.white_level == "auto" else data.white_level,
        )

    def for_training(self, augment: Augment) -> Self:
        size = (augment.size,) * 2 if isinstance(augment.size, int) else augment.size or self.size
        resize_to = tuple(
            resized * side // own for resized, side, own in zip(self.resize_to, size, self.size, strict=True)
        )
        return self.model_copy(
            update={
                "size": size,
                "resize": augment.resize or self.resize,
                "resize_to": _enlarged(size, augment.crop_fraction) if augment.crop_fraction else resize_to,
                "interpolation": augment.interpolation or self.interpolation,
            }
        )

    def as_recipe_keys(self) -> dict[str, object]:
        """The keys of `data` that give this preprocessing."""
        fraction = min(side / resized for side, resized in zip(self.size, self.resize_to, strict=True))
        return self.model_dump(mode="json", exclude={"resize_to"}) | {"crop_fraction": fraction}

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.channels, *self.size)

    @property
    def tones(self) -> Tones:
        return Tones(self.white_level, self.background)

    @property
    def fill(self) -> tuple[int, ...]:
        """The mean as a colour, in the picture's own order of channels."""
        mean = self.mean[:: -1 if self.channel_order == "bgr" else 1]
        return tuple(min(255, max(0, round(255 * value))) for value in mean)

    @property
    def filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def __call__(self, image: Image.Image) -> tuple[Pixels]:
        return (self.ordered(self.fitted(image)),)

    def resized_size(self, width: int, height: int) -> tuple[int, int]:
        """(width, height) of an image after the resize."""
        to_height, to_width = self.resize_to
        if self.resize == "squash":
            return to_width, to_height
        if self.resize == "pad":
            fitting = (2 * width * to_height + height) // (2 * height), (2 * height * to_width + width) // (2 * width)
            return max(1, min(to_width, fitting[0])), max(1, min(to_height, fitting[1]))
        if to_height * width >= to_width * height:
            return width * to_height // height, to_height
        return to_width, height * to_width // width

    def fitted(self, image: Image.Image, shrink: int = 1) -> Pixels:
        """Decoded, resized and cropped to the centre."""
        is_ready = isinstance(image, Decoded) and image.pixels.shape[2] == self.channels
        picture, (height, width) = image if is_ready else decode(image, self.channels, shrink, self.tones), self.size
        resized_width, resized_height = self.resized_size(*picture.size)
        left, top = round((resized_width - width) / 2), round((resized_height - height) / 2)
        if max(resized_width / width, resized_height / height) > _LONGEST_WHOLE_RESIZE:
            x, y = picture.width / resized_width, picture.height / resized_height
            box = (left * x, top * y, min((left + width) * x, picture.width), min((top + height) * y, picture.height))
            return as_pixels(picture.resize((width, height), self.filter, box))
        if picture.size != (resized_width, resized_height):
            picture = picture.resize((resized_width, resized_height), self.filter)
        pixels = as_pixels(picture)[max(top, 0) :, max(left, 0) :][:height, :width]
        if pixels.shape[:2] == self.size:
            return pixels
        padded = np.full((height, width, self.channels), self.fill, np.uint8)
        top, left = (height - pixels.shape[0]) // 2, (width - pixels.shape[1]) // 2
        padded[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return padded

    def ordered(self, pixels: Pixels) -> Pixels:
        return pixels[..., ::-1] if self.channel_order == "bgr" else pixels

    def normalized(self, batch: Pixels) -> npt.NDArray[np.float32]:
        """What `Normalizer` gives, without PyTorch: from (images, height, width, channels) to channels first."""
        mean, std = np.array([self.mean, self.std], np.float32)[..., None, None] * np.float32(255)
        values = np.ascontiguousarray(batch.transpose(0, 3, 1, 2), np.float32)
        values -= mean
        values /= std
        return values


def _enlarged(size: tuple[int, int], fraction: float) -> tuple[int, int]:
    # The margin keeps 224 / (224 / 232) from falling just short of 232.
    return math.floor(size[0] / fraction + 1e-9), math.floor(size[1] / fraction + 1e-9)


def _per_channel(values: tuple[float, ...], channels: int, key: str) -> tuple[float, ...]:
    if len(values) not in (1, channels):
        raise BadInputError(f"{key} has {len(values)} numbers, and the images have {channels} (data.channels).")
    if max(map(abs, values)) > 10:
        raise BadInputError(f"{key} applies to pixels scaled to 0..1, so divide {list(values)} by 255.")
    return values * (channels // len(values))

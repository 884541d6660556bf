"""Pictures as arrays, which training decodes and cuts without Pillow's copies."""

from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from parfocal.data.decode.decoder import USUAL_TONES, Tones, decode, is_jpeg
from parfocal.data.decode.jpeg import decode_jpeg
from parfocal.data.decode.orientation import orientation

Pixels = npt.NDArray[np.uint8]
"""(height, width, channels)."""

SMALL_PIXELS = 128 * 128
"""Images of up to so many may be kept decoded, so their format must not decide how they are resized."""


class Decoded(Image.Image):
    """An image that is an array already. Pillow gets its own copy only if someone asks for it."""

    def __init__(self, pixels: Pixels) -> None:
        super().__init__()
        self.pixels, self._is_loaded = np.atleast_3d(pixels), False
        self._size, self._mode = (pixels.shape[1], pixels.shape[0]), "L" if self.pixels.shape[2] == 1 else "RGB"

    def load(self) -> Any:
        if not self._is_loaded:
            self.im, self._is_loaded = as_image(self.pixels).copy().im, True
        return super().load()


def as_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def as_pixels(picture: Image.Image) -> Pixels:
    return picture.pixels if isinstance(picture, Decoded) else np.atleast_3d(np.asarray(picture))


def decode_pixels(
    image: Image.Image, channels: int, shrink: int = 1, rows: int | None = None, tones: Tones = USUAL_TONES
) -> Pixels:
    """What `decode` gives, as an array. With `rows`, what lies below so many of the full image may be anything."""
    if isinstance(image, Decoded) and image.pixels.shape[2] == channels:
        return image.pixels
    if isinstance(image, Decoded) and channels == 3:
        return np.concatenate([image.pixels] * 3, 2)
    if is_jpeg(image) and image.mode in ("L", "RGB" if channels == 3 else "L") and (file := getattr(image, "fp", None)):
        file.seek(0)
        tag = orientation(image)
        # Pillow decides which flaws are harmless.
        if (pixels := decode_jpeg(file.read(), image.size, channels, shrink, rows if tag < 3 else None)) is not None:
            return _upright(pixels, tag)
    return as_pixels(decode(image, channels, shrink, tones))


def _upright(pixels: Pixels, tag: int) -> Pixels:
    pixels = pixels.swapaxes(0, 1) if tag in (5, 6, 7, 8) else pixels
    return pixels[:: -1 if tag in (3, 4, 7, 8) else 1, :: -1 if tag in (2, 3, 6, 7) else 1]

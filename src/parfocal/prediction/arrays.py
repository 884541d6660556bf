"""Whether an array or a tensor is one image, or a batch of them."""

from typing import Any

import numpy as np

from parfocal.core.errors import BadInputError
from parfocal.data.decode.in_memory import is_tensor

_CHANNELS = (1, 3, 4)
_NARROWEST = 8
_MOST_ELONGATED = 4


def is_pixels(value: object) -> bool:
    """Not so an array of paths, or of images."""
    return is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "buifc")


def as_batch(pixels: Any, model_channels: int) -> Any:
    """With the images along the first axis. By custom a tensor has its channels first, and an array last."""
    shape, is_torchs = tuple(pixels.shape), is_tensor(pixels)
    given = f"{'A tensor' if is_torchs else 'An array'} of the shape {shape}"
    if len(shape) not in (2, 3, 4) or 0 in shape:
        raise BadInputError(f"{given} is neither an image nor a batch of images.")
    if len(shape) == 4:
        has_channels_first = not is_torchs and shape[1] in _CHANNELS and shape[3] not in _CHANNELS
        return pixels.transpose(0, 2, 3, 1) if has_channels_first else pixels
    if len(shape) == 2 or shape[2] in _CHANNELS:
        return pixels[None]
    first, middle, last = shape
    if first in _CHANNELS[1:]:
        if is_torchs and model_channels != 1:
            return pixels[None]
        raise BadInputError(
            f"{given} may be one colour image or {first} grey ones. For one, give x[None]; for {first}, x[:, None]."
        )
    if last < _NARROWEST or _MOST_ELONGATED * last < min(first, middle):
        raise BadInputError(
            f"{given} may be one image of {last} channels, where a model takes 1, 3 or 4, or {first} narrow grey "
            "images. For those, give x[:, None]."
        )
    return pixels

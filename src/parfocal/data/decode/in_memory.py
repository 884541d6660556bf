"""Pictures from what a program holds: Pillow's images, arrays and tensors."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from parfocal.data.decode.decoder import detached
from parfocal.data.decode.depth import from_values

_ROUNDING = 1e-3


def is_tensor(value: object) -> bool:
    """Whoever has one has imported PyTorch, and nobody else should wait for that."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        return item["image" if "image" in item else "img"], item.get("label")
    return (item[0], item[1] if len(item) > 1 else None) if isinstance(item, tuple | list) else (item, None)


def picture_of(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return detached(image, 1 if image.mode == "L" else 3)  # the caller closes it
    if is_tensor(image):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        image = image.transpose(1, 2, 0) if image.ndim == 3 and len(image) in (1, 3, 4) else image
    if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or np.atleast_3d(image).shape[2] not in (1, 3, 4):
        found = f"has the shape {image.shape}" if isinstance(image, np.ndarray) else f"is a {type(image).__name__}"
        raise ValueError(f"an image {found}. Give a Pillow image, a CHW tensor or an HWC array.")
    if image.dtype == np.uint16:
        return from_values(image)
    if image.dtype != np.uint8:
        if image.dtype.kind != "f" or not -_ROUNDING < image.min() <= image.max() < 1 + _ROUNDING:
            raise ValueError(
                "pixels should be uint8, uint16, or floats from 0 to 1. Leave out Normalize: Parfocal does that."
            )
        image = np.rint(image.clip(0, 1) * 255).astype(np.uint8)
    return Image.fromarray(image[..., 0] if image.ndim == 3 and image.shape[2] == 1 else image)

"""One way from a stored image to the picture that training, evaluation and prediction all see."""

import numpy as np
from PIL import ExifTags, Image, ImageOps

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".dib", ".gif", ".webp", ".avif"}
    | {".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".heic", ".heif"}
)
BACKGROUND = (255, 255, 255)
"""What shows through transparent pixels."""

_QUARTER_TURNS = (5, 6, 7, 8)


def is_jpeg(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO")


def upright_jpeg_size(image: Image.Image) -> tuple[int, int]:
    """(width, height) once the orientation tag is applied, from the header alone."""
    turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
    return (image.height, image.width) if turned else image.size


def decode(image: Image.Image, channels: int, shrink: int = 1) -> Image.Image:
    """The picture upright, opaque and at 8 bits, as grey or RGB. A JPEG may come out up to `shrink` times smaller."""
    if shrink > 1:
        image.draft(None, (max(1, image.width // shrink), max(1, image.height // shrink)))
    image.load()
    if image.format is not None:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255 where it should scale."""
    values = np.asarray(image)
    white = 1.0 if image.mode == "F" else 65535.0
    if (image.mode, image.format) == ("I", "TIFF") or not -0.01 < np.nanmin(values) <= np.nanmax(values) < 1.01 * white:
        raise ValueError("its values have no known scale; save it at 8 or 16 bits, or as floats from 0 to 1")
    grey = Image.fromarray(np.rint(np.clip(np.nan_to_num(values) / white, 0, 1) * 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey

"""The tag that says how an image is to be turned."""

import struct

from PIL import ExifTags, Image

_QUARTER_TURNS = (5, 6, 7, 8)
_TO_UPRIGHT = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)


def orientation(image: Image.Image) -> int:
    """Tags that are damaged say nothing of the pixels. A picture made in memory is upright, whatever it inherited."""
    try:
        found = 1 if image.format is None else image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1
    return found if isinstance(found, int) else 1


def upright(picture: Image.Image, tag: int) -> Image.Image:
    return picture.transpose(Image.Transpose[turn]) if (turn := _TO_UPRIGHT.get(tag)) else picture


def upright_jpeg_size(image: Image.Image) -> tuple[int, int]:
    """(width, height) once the orientation tag is applied, from the header alone."""
    return (image.height, image.width) if orientation(image) in _QUARTER_TURNS else image.size

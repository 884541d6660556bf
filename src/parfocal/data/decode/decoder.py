"""One way from a stored image to the picture that training, evaluation and prediction all see."""

import functools
import io
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from parfocal.core.extras import needs_extra
from parfocal.core.messages import log
from parfocal.data.decode.pixel_limit import check_size, own_pixel_limit

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".dib", ".gif", ".webp", ".avif"}
    | {".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".heic", ".heif"}
)
BACKGROUND = (255, 255, 255)
"""What shows through transparent pixels."""

_QUARTER_TURNS = (5, 6, 7, 8)
_TO_UPRIGHT = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def open_image(source: str | io.BytesIO) -> Image.Image:
    """Read the header. The content decides the format, whatever the name says."""
    with own_pixel_limit():
        image = _identified(source)
    if image.format == "EPS":  # Pillow would hand it to Ghostscript
        image.close()
        raise OSError("it is a PostScript program, not an image")
    return image


def is_jpeg(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO")


def orientation(image: Image.Image) -> int:
    """Tags that are damaged say nothing of the pixels. A picture made in memory is upright, whatever it inherited."""
    try:
        found = 1 if image.format is None else image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1
    return found if isinstance(found, int) else 1


def upright_jpeg_size(image: Image.Image) -> tuple[int, int]:
    """(width, height) once the orientation tag is applied, from the header alone."""
    return (image.height, image.width) if orientation(image) in _QUARTER_TURNS else image.size


def decode(image: Image.Image, channels: int, shrink: int = 1) -> Image.Image:
    """The picture upright, opaque and at 8 bits, as grey or RGB. A JPEG may come out up to `shrink` times smaller."""
    if shrink > 1:
        image.draft(None, (max(1, image.width // shrink), max(1, image.height // shrink)))
    _mend_colour_key(image)
    with own_pixel_limit():  # Pillow checks frames and tiles too
        image.load()
    turn = _TO_UPRIGHT.get(orientation(image))
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    if image.mode == "LAB":  # it has no direct way to grey
        image = image.convert("RGB")
    mode = "L" if channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    return image.transpose(Image.Transpose[turn]) if turn else image


def _identified(source: str | io.BytesIO) -> Image.Image:
    try:
        return Image.open(source)
    except UnidentifiedImageError as error:
        with Path(source).open("rb") if isinstance(source, str) else io.BytesIO(source.getvalue()) as file:
            start = file.read(12)
        if start[4:8] == b"ftyp" and start[8:] in _HEIF_BRANDS:
            if (read_heif := _heif_reader()) is None:
                raise OSError(needs_extra("HEIC", "heic")) from error
            with suppress(SyntaxError):  # how Pillow's readers refuse a header
                return check_size(read_heif(source if isinstance(source, str) else io.BytesIO(source.getvalue())))
        raise OSError("it is not an image, or its header is damaged" if start else "it is empty") from error


@functools.cache
def _heif_reader() -> Callable[[str | io.BytesIO], Image.Image] | None:
    """A missing extra is no error, since one photo from a phone must not end a run."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        log.warning(needs_extra("Some images are HEIC. Reading them", "heic"))
        return None
    return HeifImageFile


def _mend_colour_key(image: Image.Image) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not always the colour that stands for transparent."""
    if image.format == "PNG" and "transparency" in image.info and (tiles := getattr(image, "tile", None)):
        key, stored_as = image.info["transparency"], tiles[0].args
        if stored_as == "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in key)
        elif (top := {"L;2": 3, "L;4": 15}.get(stored_as)) and key <= top:
            image.info["transparency"] = key * 255 // top


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255 where it should scale."""
    values = np.asarray(image)
    has_12_bits = image.format == "TIFF" and image.getexif().get(ExifTags.Base.BitsPerSample) in (12, (12,))
    white = 1.0 if image.mode == "F" else 4095.0 if has_12_bits else 65535.0
    if (image.mode, image.format) == ("I", "TIFF") or not -0.01 < np.nanmin(values) <= np.nanmax(values) < 1.01 * white:
        raise ValueError("its values have no known scale; save it at 8 or 16 bits, or as floats from 0 to 1")
    grey = Image.fromarray(np.rint(np.clip(np.nan_to_num(values) / white, 0, 1) * 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey

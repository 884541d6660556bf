"""One way from a stored image to the picture that training, evaluation and prediction all see."""

import functools
import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from parfocal.core.extras import needs_extra
from parfocal.core.messages import log
from parfocal.data.decode.depth import (
    FULL_SCALE,
    DeepColour,
    from_values,
    is_deep,
    to_8_bits,
    values_of,
    with_low_bytes,
)
from parfocal.data.decode.orientation import orientation, upright
from parfocal.data.decode.pixel_limit import check_size, own_pixel_limit

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".dib", ".gif", ".webp", ".avif"}
    | {".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".heic", ".heif"}
)
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

Colour = tuple[int, int, int]


@dataclass(frozen=True)
class Tones:
    """How images that are not opaque and of 8 bits become so. The defaults are those of models that state none."""

    white_level: int = FULL_SCALE
    """The 16-bit value that becomes 255."""
    background: Colour = (255, 255, 255)
    """What shows through transparent pixels."""


USUAL_TONES = Tones()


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


def depends_on_tones(image: Image.Image) -> bool:
    """From the header alone."""
    return image.has_transparency_data or is_deep(image)


def decode(image: Image.Image, channels: int, shrink: int = 1, tones: Tones = USUAL_TONES) -> Image.Image:
    """The picture upright, opaque and at 8 bits, as grey or RGB. A JPEG may come out up to `shrink` times smaller."""
    if shrink > 1:
        image.draft(None, (max(1, image.width // shrink), max(1, image.height // shrink)))
    is_stretched = tones.white_level < FULL_SCALE
    tag = orientation(image := _loaded(image, low_bytes=is_stretched))
    if image.mode.startswith(("I", "F")) or (is_stretched and isinstance(image, DeepColour)):
        image = to_8_bits(image, tones.white_level)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, tones.background), image.convert("RGBA"))
    if image.mode == "LAB":  # it has no direct way to grey
        image = image.convert("RGB")
    mode = "L" if channels == 1 else "RGB"
    return upright(image if image.mode == mode else image.convert(mode), tag)


def detached(image: Image.Image, channels: int) -> Image.Image:
    """An upright copy that needs no file. It keeps depth and transparency, so it can be decoded with any tones."""
    tag = orientation(image := _loaded(image, low_bytes=True))
    if not depends_on_tones(image):
        return decode(image, channels).copy()
    if image.mode.startswith("I"):
        (picture := from_values(values_of(image))).info.update(image.info)
    else:
        picture = image.copy() if isinstance(image, DeepColour) else image.convert("RGBA")
    return upright(picture, tag)


def _loaded(image: Image.Image, *, low_bytes: bool) -> Image.Image:
    with own_pixel_limit():  # Pillow checks frames and tiles too
        image = with_low_bytes(image) if low_bytes else image
        _mend_colour_key(image)
        image.load()
    return image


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

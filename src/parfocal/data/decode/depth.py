"""Images of more than 8 bits. Of colour ones Pillow keeps only the high byte, so the low one is read separately."""

import functools
import io
import sys
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import ExifTags, Image

from parfocal.data.decode.orientation import orientation, upright

FULL_SCALE = 65535
Values = npt.NDArray[np.uint16]

_TAG = ExifTags.Base
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_SAME_FOR_EACH_PLANE = (
    *(_TAG.ImageWidth, _TAG.ImageLength, _TAG.Compression, _TAG.Predictor, _TAG.Orientation),
    *(_TAG.RowsPerStrip, _TAG.TileWidth, _TAG.TileLength),
)


class DeepColour(Image.Image):
    """RGB or RGBA with its 16-bit `values`. To Pillow it is their high bytes."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        high = Image.fromarray((values >> 8).astype(np.uint8)).copy()
        self.values, self.im, self._size, self._mode = values, high.im, high.size, high.mode

    def copy(self) -> Image.Image:
        return DeepColour(self.values)

    def transpose(self, method: Image.Transpose) -> Image.Image:
        planes = (Image.fromarray(plane).transpose(method) for plane in np.moveaxis(self.values, 2, 0))
        return DeepColour(np.dstack([np.asarray(plane) for plane in planes]))


def from_values(values: Values) -> Image.Image:
    """From (height, width), or that with 1, 3 or 4 channels."""
    values = np.atleast_3d(values)
    return Image.fromarray(values[..., 0]) if values.shape[2] == 1 else DeepColour(values)


def values_of(image: Image.Image) -> Values:
    """(height, width, channels) of one that `is_deep` and is loaded. A file's own smaller range is stretched."""
    if isinstance(image, DeepColour):
        return image.values
    has_12_bits = image.format == "TIFF" and image.getexif().get(_TAG.BitsPerSample) in (12, (12,))
    values = _within(image, 4095 if has_12_bits else FULL_SCALE)
    return np.atleast_3d(np.rint(values * (FULL_SCALE / 4095)) if has_12_bits else values).astype(np.uint16)


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or isinstance(image, DeepColour) or _has_low_bytes(image)


def to_8_bits(image: Image.Image, white_level: int) -> Image.Image:
    """Of a deep image, or of floats. Pillow's own conversion clips at 255 where it should scale."""
    if image.mode == "F":
        picture = Image.fromarray(np.rint(np.nan_to_num(_within(image, 1)) * 255).astype(np.uint8))
    else:
        pixels = _table(white_level)[values := values_of(image)]
        pixels[..., 3:] = values[..., 3:] >> 8  # opacity has no white level
        picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if "transparency" in image.info:
        picture.putalpha(Image.fromarray(np.asarray(image) != image.info["transparency"]).convert("L"))
    return picture


def with_low_bytes(image: Image.Image) -> Image.Image:
    """A colour file of 16 bits as `DeepColour`, upright, and the file itself stays unloaded. Any other as it is."""
    if not _has_low_bytes(image):
        return image
    # Not with OpenCV, which misreads planar TIFFs and has limits of its own.
    file: Any = image
    file.fp.seek(0)
    data, (_, _, start, args) = file.fp.read(), file.tile[0]
    if image.format == "PPM":
        stored = np.frombuffer(data, ">u2", image.height * image.width * 3, start).reshape(image.height, -1, 3)
        return DeepColour(np.rint(np.minimum(stored / args[1], 1) * FULL_SCALE).astype(np.uint16))
    if _is_planar(image):
        return DeepColour(np.dstack([_plane(data, file.tag_v2, band) for band in range(len(image.mode))]))
    if (layout := _layout(args)) == "LA;16B":
        return DeepColour(_unpacked(data, "RGBA").view(">u2")[..., [0, 0, 0, 1]].astype(np.uint16))
    layout = layout.replace("a", "A")  # Pillow would divide each byte by the opacity
    high, low = (_unpacked(data, layout[:-1] + order) for order in (layout[-1], _OTHER_ORDER[layout[-1]]))
    values = high.astype(np.uint16) << 8 | low
    if "RGBa" in _layout(args):
        values[..., :3] = np.minimum(values[..., :3] / values[..., 3:].clip(1), 1) * FULL_SCALE
    if (key := image.info.get("transparency")) is not None:
        values = np.dstack([values, (values != key).any(2).astype(np.uint16) * FULL_SCALE])
    return DeepColour(values)


@functools.cache
def _table(white_level: int) -> npt.NDArray[np.uint8]:
    return np.asarray(np.rint(np.minimum(np.arange(FULL_SCALE + 1) / white_level, 1) * 255), np.uint8)


def _within(image: Image.Image, top: int) -> npt.NDArray[Any]:
    values = np.asarray(image)
    if (image.mode, image.format) == ("I", "TIFF") or not -0.01 < np.nanmin(values) <= np.nanmax(values) < 1.01 * top:
        raise ValueError("its values have no known scale; save it at 8 or 16 bits, or as floats from 0 to 1")
    return values.clip(0, top)


def _has_low_bytes(image: Image.Image) -> bool:
    """Once Pillow has loaded an image, they are lost."""
    if image.format not in ("PNG", "TIFF", "PPM") or image.mode not in ("RGB", "RGBA"):
        return False
    if not (tiles := getattr(image, "tile", None)) or image.tell():
        return False
    if image.format == "TIFF":
        return bool(np.max(image.getexif().get(_TAG.BitsPerSample, 1)) == 16)
    codec, _, _, args = tiles[0]
    return bool(codec == "ppm" and args[1] > 255) or ";16" in _layout(args)


def _is_planar(image: Image.Image) -> bool:
    return image.format == "TIFF" and image.getexif().get(_TAG.PlanarConfiguration) == 2


def _layout(args: Any) -> str:
    """Pillow's raw mode."""
    return str(args if isinstance(args, str) else args[0])


def _unpacked(data: bytes, layout: str | None = None) -> npt.NDArray[Any]:
    """Upright. Told the wrong byte order, Pillow keeps the low bytes."""
    image: Any = Image.open(io.BytesIO(data))
    if layout is not None:
        image.tile = [
            tile._replace(args=layout if isinstance(tile.args, str) else (layout, *tile.args[1:]))
            for tile in image.tile
        ]
    image.load()
    return np.array(upright(image, orientation(image)))


def _plane(data: bytes, tags: Any, band: int) -> Values:
    """One band of a TIFF that stores them one after another, read as a grey TIFF with a header of its own."""
    own = type(tags)(prefix=tags.prefix)
    own.update({tag: tags[tag] for tag in _SAME_FOR_EACH_PLANE if tag in tags})
    own.update({_TAG.BitsPerSample: 16, _TAG.PhotometricInterpretation: 1})
    is_tiled = _TAG.TileOffsets in tags
    for tag in (_TAG.TileOffsets, _TAG.TileByteCounts) if is_tiled else (_TAG.StripOffsets, _TAG.StripByteCounts):
        count = len(tags[tag]) // tags[_TAG.SamplesPerPixel]
        own.tagtype[tag], own[tag] = 4, tags[tag][band * count : (band + 1) * count]
    if is_tiled:  # Pillow moves only the offsets of strips to behind the header
        length = own.save(io.BytesIO())
        own[_TAG.TileOffsets] = tuple(start + length for start in own[_TAG.TileOffsets])
    own.save(header := io.BytesIO())
    return _unpacked(header.getvalue() + data).astype(np.uint16)

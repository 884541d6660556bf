"""Decoding a JPEG with libjpeg-turbo, no larger and no further down than is needed."""

import numpy as np
import numpy.typing as npt
import simplejpeg

_SCALES = (8, 4, 2, 1)
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
_END = b"\xff\xd9"
_CONTEXT_ROWS = 32
"""Two rows of blocks: colour is interpolated from its neighbours, and a box is rounded when it is scaled."""


def decode_jpeg(
    data: bytes, size: tuple[int, int], channels: int, shrink: int, rows: int | None = None
) -> npt.NDArray[np.uint8] | None:
    """As stored, of `size` (width, height), and up to `shrink` times smaller. None if it has any flaw.

    With `rows`, only so many from the top are sure to be there.
    """
    scale, (width, height) = next(scale for scale in _SCALES if scale <= max(1, shrink)), size
    pixels = np.empty((-(-height // scale), -(-width // scale), channels), np.uint8)
    is_shortened = False
    # A file that is cut off is decoded to its end, so that it fails as it does everywhere else.
    if rows is not None and rows + _CONTEXT_ROWS < height and data.endswith(_END) and (place := _height_at(data)):
        height, is_shortened = rows + _CONTEXT_ROWS, True
        data = b"".join([data[:place], height.to_bytes(2, "big"), memoryview(data)[place + 2 :]])
    shape = (-(-height // scale), *pixels.shape[1:])
    try:
        decoded = simplejpeg.decode_jpeg(
            data,
            "RGB" if channels == 3 else "GRAY",
            min_height=shape[0],
            min_width=shape[1],
            buffer=pixels,
            strict=not is_shortened,
        )
    except ValueError:
        return None
    return pixels if decoded.shape == shape else None


def _height_at(data: bytes) -> int | None:
    """Where the frame's header states its height."""
    place = 2
    while place + 7 < len(data) and data[place] == 0xFF:
        if data[place + 1] in _FRAME_MARKERS:
            return place + 5
        place += 2 + int.from_bytes(data[place + 2 : place + 4], "big")
    return None

"""How large an image may be. Pillow's limits are for the whole process, so ours hold only while we read."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

MOST_PIXELS = 250_000_000
"""Above the 200 megapixels of today's phones, which Pillow's own limit would refuse."""
MOST_CHUNK_BYTES = 64 << 20
"""Of a PNG's colour profile or text once it is unpacked. Pillow's 1 MB is less than a profile for print has."""
_MOST_CHUNKS = 4
"""All text together may be as long as so many."""

_TOO_LARGE = f"it has more than {MOST_PIXELS:,} pixels, which is the limit"


class _SilentLimit(int):
    """Pillow refuses above twice its setting, and warns above the setting itself, which no size is above here.

    A filter for that warning could not be set and removed safely while other threads run.
    """

    def __lt__(self, pixels: int) -> bool:
        return False


_OURS = _SilentLimit(MOST_PIXELS // 2)
_lock, _readers = threading.Lock(), 0
_theirs: tuple[int | None, int, int]
if hasattr(os, "register_at_fork"):  # a worker must not inherit the lock from a thread that it does not have
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def own_pixel_limit() -> Iterator[None]:
    """The first thread to enter sets Pillow's limits, and the last to leave puts them back."""
    from PIL import PngImagePlugin as Png  # importing it registers it, which is for reading to do

    global _readers, _theirs
    with _lock:
        if not _readers:
            _theirs = Image.MAX_IMAGE_PIXELS, Png.MAX_TEXT_CHUNK, Png.MAX_TEXT_MEMORY
            Image.MAX_IMAGE_PIXELS = _OURS
            Png.MAX_TEXT_CHUNK, Png.MAX_TEXT_MEMORY = MOST_CHUNK_BYTES, _MOST_CHUNKS * MOST_CHUNK_BYTES
        _readers += 1
    try:
        yield
    except Image.DecompressionBombError as error:
        raise OSError(_TOO_LARGE) from error
    except ValueError as error:
        if "MAX_TEXT" not in str(error):
            raise
        raise OSError(f"its colour profile or text is above the limit of {MOST_CHUNK_BYTES >> 20} MB") from error
    finally:
        with _lock:
            _readers -= 1
            if not _readers:
                Image.MAX_IMAGE_PIXELS, Png.MAX_TEXT_CHUNK, Png.MAX_TEXT_MEMORY = _theirs


def check_size(image: Image.Image) -> Image.Image:
    """For one that `Image.open` has not seen."""
    if image.width * image.height > MOST_PIXELS:
        image.close()
        raise OSError(_TOO_LARGE)
    return image

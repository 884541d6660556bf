"""How large an image may be. Pillow has one limit for the whole process, so ours holds only while we read."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

MOST_PIXELS = 250_000_000
"""Above the 200 megapixels of today's phones, which Pillow's own limit would refuse."""

_TOO_LARGE = f"it has more than {MOST_PIXELS:,} pixels, which is the limit"


class _SilentLimit(int):
    """Pillow refuses above twice its setting, and warns above the setting itself, which no size is above here.

    A filter for that warning could not be set and removed safely while other threads run.
    """

    def __lt__(self, pixels: int) -> bool:
        return False


_OURS = _SilentLimit(MOST_PIXELS // 2)
_lock, _readers, _theirs = threading.Lock(), 0, Image.MAX_IMAGE_PIXELS
if hasattr(os, "register_at_fork"):  # a worker must not inherit the lock from a thread that it does not have
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def own_pixel_limit() -> Iterator[None]:
    """The first thread to enter sets Pillow's limit, and the last to leave puts it back."""
    global _readers, _theirs
    with _lock:
        if not _readers:
            _theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, _OURS
        _readers += 1
    try:
        yield
    except Image.DecompressionBombError as error:
        raise OSError(_TOO_LARGE) from error
    finally:
        with _lock:
            _readers -= 1
            if not _readers:
                Image.MAX_IMAGE_PIXELS = _theirs


def check_size(image: Image.Image) -> Image.Image:
    """For one that `Image.open` has not seen."""
    if image.width * image.height > MOST_PIXELS:
        image.close()
        raise OSError(_TOO_LARGE)
    return image

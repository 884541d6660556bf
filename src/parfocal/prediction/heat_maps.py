"""What a model looked at: how much of its evidence goes when a part of the image is blurred away.

Only the model's outputs are needed, so a CNN, a ViT and an int8 file are all explained alike.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from PIL import Image, ImageFilter

from parfocal.data.dataset import Values
from parfocal.data.decode.pixels import as_image, as_pixels
from parfocal.data.transforms.preprocessing import Pixels, Preprocessing
from parfocal.prediction.stream import Stream

LEVELS = 4
"""The first covers the image with windows of a third of its sides. Each further one halves the most telling window."""
REPORTED_MAPS, REPORTED_LEVELS = 3, 2
_FIRST_PLACES, _LATER_PLACES = 5, 3
_BLUR = 1 / 8
_LONGEST_SIDE = 1024
_COLOURS = np.array([(0, 0, 0), (120, 0, 110), (230, 60, 30), (255, 240, 60)])
"""They rise in lightness, so they read in grey too."""
_MOST_COVER = 0.65


def passes(levels: int) -> int:
    return 1 + _FIRST_PLACES**2 + (levels - 1) * _LATER_PLACES**2


@dataclass(frozen=True)
class Explainer:
    stream: Stream
    place: int
    """Of the output that the answer follows from."""
    loss_of_evidence: Callable[[Values, Values], Values]

    def heat(self, pixels: Pixels, levels: int = LEVELS) -> Values:
        """From 0 to 1, over the network's input."""
        sides, outputs = np.array(pixels.shape[:2]), self.stream.network(pixels[None])[self.place][0]
        blurred = as_pixels(as_image(pixels).filter(ImageFilter.GaussianBlur(_BLUR * max(pixels.shape[:2]))))
        heat, centre, window = np.zeros(sides), sides / 2, sides / 3
        for places in (_FIRST_PLACES, *[_LATER_PLACES] * (levels - 1)):
            steps = np.arange(places) - places // 2
            centres = centre + np.array(list(product(steps, steps))) * window / 2
            masks = np.stack([_bump(sides, one, window) for one in centres])
            changed = np.concatenate(list(self._outputs(pixels, blurred, masks)))
            losses = np.nan_to_num(self.loss_of_evidence(changed, outputs), posinf=0).clip(0)
            heat += np.tensordot(losses, masks**2, 1)
            centre, window = centres[losses.argmax()], window / 2
        return np.asarray(heat / (heat.max() or 1), np.float32)

    def _outputs(self, pixels: Pixels, blurred: Pixels, masks: Values) -> Iterator[Values]:
        for some in np.array_split(masks, -(-len(masks) // self.stream.batch_size)):
            cover = (2 * some[..., None]).clip(max=1)
            yield self.stream.network(np.rint(pixels * (1 - cover) + blurred * cover).astype(np.uint8))[self.place]


def _bump(sides: Values, centre: Values, window: Values) -> Values:
    """A half at the window's edge. A hard edge would be evidence of its own."""
    rows, columns = (
        np.cos(np.pi / 2 * ((np.arange(side) + 0.5 - middle) / max(width, 1)).clip(-1, 1)) ** 2
        for side, middle, width in zip(sides, centre, window, strict=True)
    )
    return np.outer(rows, columns).astype(np.float32)


def peak_in(heat: Values, size: tuple[int, int], preprocessing: Preprocessing) -> tuple[int, int]:
    """(x, y) in an image of that size."""
    left, top, right, bottom = _seen_box(size, preprocessing)
    row, column = (np.array(np.unravel_index(heat.argmax(), heat.shape)) + 0.5) / heat.shape
    x, y = np.clip([left + column * (right - left), top + row * (bottom - top)], 0, np.array(size) - 1)  # if padded
    return int(x), int(y)


def overlay(picture: Image.Image, heat: Values, preprocessing: Preprocessing | None = None) -> Image.Image:
    """The picture in grey, under the heat. With `preprocessing` it is the whole image, and else the network's input."""
    (picture := picture.convert("L").convert("RGB")).thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    box = (0, 0, *picture.size) if preprocessing is None else _seen_box(picture.size, preprocessing)
    size = max(1, box[2] - box[0]), max(1, box[3] - box[1])
    levels = np.asarray(Image.fromarray(heat).resize(size, Image.Resampling.BILINEAR))
    colours = np.dstack([np.interp(levels, np.linspace(0, 1, len(_COLOURS)), channel) for channel in _COLOURS.T])
    cover = Image.fromarray((255 * _MOST_COVER * np.sqrt(levels.clip(0))).astype(np.uint8))
    picture.paste(Image.fromarray(colours.astype(np.uint8)), box[:2], cover)
    return picture


def _seen_box(size: tuple[int, int], preprocessing: Preprocessing) -> tuple[int, int, int, int]:
    margins = np.array(size) * (1 - np.array(preprocessing.size[::-1]) / preprocessing.resized_size(*size)) / 2
    left, top = margins.round().astype(int).tolist()
    return left, top, size[0] - left, size[1] - top

"""Which white level and which background keep some images visible."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from parfocal.data.decode.decoder import USUAL_TONES, Colour, Tones
from parfocal.data.decode.depth import FULL_SCALE, Values, is_deep, to_8_bits, values_of

_BACKGROUNDS = tuple((grey, grey, grey) for grey in (255, 128, 0, 192, 64))
"""In order of preference. Grey comes before black, as it also shows the black shapes that a sample has missed."""
_LEAST_CONTRAST = 24
_MOST_HIDDEN = 0.25
"""Of an image's outline."""
_LONGEST_SIDE = 512
_STRAY_IMAGES = 0.05
_FAR_ABOVE = 4


@dataclass(frozen=True)
class Look:
    """What one image asks of the tones."""

    peak: int
    """Its brightest 16-bit value that is no stray one. 0 if it has none."""
    outline: Sequence[float]
    """For each of the 256 greys, its share of where the opacity changes. Empty if it never does."""

    @classmethod
    def at(cls, picture: Image.Image) -> "Look":
        """It is `detached`."""
        peak = _peak(values_of(picture)[..., :3]) if is_deep(picture) else 0
        if not picture.has_transparency_data:
            return cls(peak, ())
        return cls(peak, _outline(to_8_bits(picture, _level_for(peak)) if is_deep(picture) else picture))

    def hidden_by(self, background: Colour) -> float:
        """The share of its outline. By brightness alone, which is all that a grey model sees."""
        grey = Image.new("RGB", (1, 1), background).convert("L").tobytes()[0]
        return sum(self.outline[max(0, grey - _LEAST_CONTRAST) : grey + _LEAST_CONTRAST + 1])


def tones_for(looks: Sequence[Look], preferred: Tones = USUAL_TONES) -> Tones:
    """What is `preferred` stays as long as it suits the images."""
    level = preferred.white_level
    if peaks := [look.peak for look in looks if look.peak]:
        usual = np.quantile(peaks, 1 - _STRAY_IMAGES, method="lower")
        peak = max(one for one in peaks if one <= _FAR_ABOVE * usual)
        if level == FULL_SCALE or not 0.75 * peak <= level <= _FAR_ABOVE * peak:
            level = _level_for(peak)
    backgrounds = (preferred.background, *_BACKGROUNDS)
    return Tones(level, min(backgrounds, key=lambda one: sum(look.hidden_by(one) > _MOST_HIDDEN for look in looks)))


def _level_for(peak: int) -> int:
    """A whole number of bits, as a sensor has. That leaves room for brighter images than those seen."""
    return (1 << max(8, peak.bit_length())) - 1 if peak else FULL_SCALE


def _peak(values: Values) -> int:
    """A hot pixel or line fills neither a square of four pixels nor a twentieth of the image. A small star does."""
    # The very top stands for no data, or is a label that was burnt in.
    bright = np.where(values == FULL_SCALE, 0, values).max(2)
    rows = np.minimum(bright[1:], bright[:-1])
    return int(max(np.minimum(rows[:, 1:], rows[:, :-1]).max(initial=0), np.quantile(bright, 0.95, method="lower")))


def _outline(picture: Image.Image) -> Sequence[float]:
    if picture.getchannel("A").getextrema() == (255, 255):
        return ()
    step = -(-max(picture.size) // _LONGEST_SIDE)
    grey, alpha = np.moveaxis(np.asarray(picture.convert("LA"))[::step, ::step], 2, 0)
    around = np.pad(alpha, 1, "edge")
    rise = alpha - np.minimum.reduce([alpha, around[2:, 1:-1], around[:-2, 1:-1], around[1:-1, 2:], around[1:-1, :-2]])
    weights = np.bincount(grey.ravel(), rise.ravel(), 256)
    return tuple(weights / weights.sum()) if weights.any() else ()

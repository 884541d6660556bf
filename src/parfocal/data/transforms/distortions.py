"""Flips, colour changes and blur of RGB or grey arrays. They are torchvision's to within rounding, done by OpenCV."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from parfocal.config.sections.augment import Jitter
from parfocal.data.decode.pixels import Pixels

LUMA = np.array([0.299, 0.587, 0.114])
_LEVELS = np.arange(256, dtype=np.uint8)
_SOLARIZED = np.minimum(_LEVELS, 255 - _LEVELS)


def mirrored(pixels: Pixels) -> Pixels:
    return _with_channels(cv2.flip(pixels, 1))


def upside_down(pixels: Pixels) -> Pixels:
    return pixels[::-1]


def with_brightness(pixels: Pixels, factor: float) -> Pixels:
    return _with_channels(cv2.convertScaleAbs(pixels, alpha=factor))


def with_contrast(pixels: Pixels, factor: float) -> Pixels:
    means = cv2.mean(pixels)
    grey = means[0] if pixels.shape[2] == 1 else LUMA @ means[:3]
    return _with_channels(cv2.addWeighted(pixels, factor, pixels, 0, (1 - factor) * grey))


def with_saturation(pixels: Pixels, factor: float) -> Pixels:
    if pixels.shape[2] == 1:
        return pixels
    return _with_channels(cv2.transform(pixels, factor * np.eye(3) + (1 - factor) * LUMA))


def with_hue(pixels: Pixels, turns: float) -> Pixels:
    if pixels.shape[2] == 1:
        return pixels
    hues = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV_FULL)
    hues[..., 0] += np.uint8(round(turns * 256) % 256)
    return _with_channels(cv2.cvtColor(hues, cv2.COLOR_HSV2RGB_FULL))


def blurred(pixels: Pixels, deviation: float) -> Pixels:
    return _with_channels(cv2.GaussianBlur(pixels, (0, 0), deviation))


def solarized(pixels: Pixels) -> Pixels:
    return _with_channels(cv2.LUT(pixels, _SOLARIZED))


def shifted(pixels: Pixels, by_channel: list[float]) -> Pixels:
    return _with_channels(cv2.add(pixels, np.array([*by_channel, 0.0])))


@dataclass(frozen=True)
class ColorJitter:
    """The changes that are asked for, in a random order. It draws from Python's `random`."""

    settings: Jitter

    def __call__(self, pixels: Pixels) -> Pixels:
        for name, amount in self.draw():
            pixels = _CHANGES[name](pixels, amount)
        return pixels

    def draw(self) -> list[tuple[str, float]]:
        settings = self.settings
        scaled = {"brightness": settings.brightness, "contrast": settings.contrast, "saturation": settings.saturation}
        changes = [(name, random.uniform(max(0, 1 - most), 1 + most)) for name, most in scaled.items() if most]
        if settings.hue:
            changes.append(("hue", random.uniform(-settings.hue, settings.hue)))
        random.shuffle(changes)
        return changes


_CHANGES: dict[str, Callable[[Pixels, float], Pixels]] = {
    "brightness": with_brightness,
    "contrast": with_contrast,
    "saturation": with_saturation,
    "hue": with_hue,
}


def _with_channels(result: Any) -> Pixels:
    """OpenCV drops the axis of a single channel."""
    return np.atleast_3d(result)

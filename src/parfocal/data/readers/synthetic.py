"""Made-up images, for timing: a tint for each class, under noise."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from parfocal.config.sections.data import SYNTHETIC, Synthetic
from parfocal.data.dataset import Dataset, Numbers


@dataclass(frozen=True)
class _Noise:
    classes: int
    size: tuple[int, int]

    def name(self, index: int) -> str:
        return f"{SYNTHETIC}#{index}"

    def open(self, index: int) -> Image.Image:
        height, width = self.size
        # Raw bits, because NumPy promises their sequence, and they cost next to nothing.
        bits = np.random.PCG64(int(index)).random_raw(-(-height * width * 3 // 8))
        noise = bits.view(np.uint8)[: height * width * 3].reshape(height, width, 3) >> 1
        tint = (index % self.classes * np.array([37, 59, 83]) % 128).astype(np.uint8)
        return Image.fromarray(noise + tint)

    def identity(self) -> bytes:
        return SYNTHETIC.encode()


def synthetic_dataset(settings: Synthetic, size: tuple[int, int]) -> Dataset:
    rows = np.arange(settings.samples)
    return Dataset(SYNTHETIC, _Noise(settings.classes, size), rows, rows % settings.classes, Numbers(settings.classes))

"""Which patches the student must guess. A sample's mask follows from the seed, the step and its row alone."""

import math
from dataclasses import dataclass
from itertools import cycle, islice, product
from random import Random

import torch
from torch import Tensor

from parfocal.core.seeding import derive_seed

_SMALLEST_BLOCK = 4
_NARROWEST_BLOCK = 0.3


@dataclass(frozen=True)
class PatchMasks:
    """One of a sample's two global crops is masked, so that every micro-batch has the same shapes."""

    seed: int
    grid: tuple[int, int]
    ratio: tuple[float, float]

    @property
    def slots(self) -> int:
        """The most patches that a mask has."""
        return self._patches(self.ratio[1])

    def crops(self, step: int, rows: range) -> Tensor:
        """(samples,): whether it is the second crop."""
        return torch.tensor([self._random("crop", step, row).random() < 0.5 for row in rows], device="cpu")

    def counts(self, step: int, rows: range) -> Tensor:
        """(samples,): how many patches are masked."""
        return torch.tensor([self._count(step, row) for row in rows], device="cpu")

    def patches(self, step: int, rows: range) -> Tensor:
        """(samples, slots): their indices. The slots after a sample's count repeat the ones before."""
        masks = (_blocks(self.grid, self._count(step, row), self._random("blocks", step, row)) for row in rows)
        return torch.tensor([list(islice(cycle(mask), self.slots)) for mask in masks], device="cpu")

    def _count(self, step: int, row: int) -> int:
        return self._patches(self._random("count", step, row).uniform(*self.ratio))

    def _patches(self, share: float) -> int:
        return max(1, int(share * math.prod(self.grid)))

    def _random(self, purpose: str, step: int, row: int) -> Random:
        return Random(derive_seed(self.seed, "patch mask", purpose, step, row))


def _blocks(grid: tuple[int, int], count: int, random: Random) -> list[int]:
    """Rectangles, which may overlap, until they cover `count` patches. Lone patches would be too easy to guess."""
    covered: dict[int, None] = {}
    while (left := count - len(covered)) > 0:
        area = random.uniform(_SMALLEST_BLOCK, max(_SMALLEST_BLOCK, left))
        aspect = _NARROWEST_BLOCK ** random.uniform(-1, 1)
        spans = []
        for side, square in zip(grid, (area * aspect, area / aspect), strict=True):
            length = min(side, round(math.sqrt(square)))
            start = int(random.random() * (side - length + 1))  # `randrange` may change with Python's version
            spans.append(range(start, start + length))
        covered |= dict.fromkeys(row * grid[1] + column for row, column in product(*spans))
    return list(covered)[:count]

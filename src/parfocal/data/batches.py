"""Batches as pure functions of their number, so that any worker of any rank can make any of them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from torch import Tensor

from parfocal.core.contracts import Batch, Images
from parfocal.core.errors import BadInputError, ParfocalError, first_line
from parfocal.core.seeding import borrowed_globals, derive_seed, numpy_random, seed_globals
from parfocal.data.dataset import Dataset, Indices
from parfocal.data.decode.pixels import Pixels
from parfocal.data.transforms.batched import BatchedAugmentation

Transform = Callable[[Image.Image], Sequence[Pixels]]
"""From an opened image to its views."""

_MOST_SUBSTITUTES = 100


@dataclass(frozen=True)
class Balance:
    """How often to draw each sample, by the size of its class. With several labels, the rarest counts."""

    labels: Indices
    weights: npt.NDArray[np.float64]
    """Of one sample of each class."""

    @classmethod
    def of(cls, images: Dataset, power: float) -> "Balance | None":
        return cls(images.labels, np.maximum(images.class_counts(), 1).astype(float) ** -power) if power else None

    def draw(self, order: Indices, offset: float) -> Indices:
        """As many samples again. Each sample, and each class, comes as often as is its due, rounded up or down."""
        order = order[np.argsort(self.labels[order], kind="stable")]
        ends = np.cumsum(self.weights[self.labels[order]])
        points = (np.arange(len(order)) + offset) * (ends[-1] / len(order))
        return np.asarray(order[np.searchsorted(ends[:-1], points, "right")])


@dataclass
class Order:
    """The stream of samples: pass after pass over the data, each shuffled by the seed."""

    samples: int
    seed: int
    repeats: int = 1
    shuffle: bool = True
    balance: Balance | None = None
    _latest_pass: tuple[int, Indices] | None = field(default=None, repr=False)

    def index_at(self, position: int) -> int:
        number, place = divmod(position // self.repeats, self.samples)
        if not self.shuffle and self.balance is None:
            return place
        if self._latest_pass is None or self._latest_pass[0] != number:
            self._latest_pass = number, self._pass(number)
        return int(self._latest_pass[1][place])

    def _pass(self, number: int) -> Indices:
        generator = numpy_random(self.seed, "order", number)
        order = generator.permutation(self.samples)
        if self.balance is None:
            return order
        chosen = self.balance.draw(order, generator.rand())
        return generator.permutation(chosen) if self.shuffle else np.sort(chosen)


@dataclass
class TrainingBatches:
    """`self[step]` holds the given rows of that step."""

    images: Images
    transform: Transform
    order: Order
    batch_size: int
    rows: range
    targets: Tensor | None = None
    """A row for each image, to take the place of its class."""
    batched: BatchedAugmentation | None = None
    """Takes the place of the transform."""

    def __getitem__(self, step: int) -> Batch:
        skipped: list[str] = []
        with borrowed_globals():
            samples = [self._sample(step * self.batch_size + row, skipped) for row in self.rows]
        stack: Any = np.stack if self.batched is None else self.batched.stack
        batch = _collate(self.images, samples, skipped, step, self.rows.start, stack)
        return batch if self.targets is None else replace(batch, labels=self.targets[batch.indices])

    def _sample(self, position: int, skipped: list[str]) -> tuple[int, Sequence[Pixels]]:
        seed, index = self.order.seed, self.order.index_at(position)
        transform: Any = self.batched or self.transform
        seed_generators = seed_globals if self.batched is None else random.seed
        for attempt in range(_MOST_SUBSTITUTES):
            seed_generators(derive_seed(seed, "augment", position))
            try:
                return index, _views(self.images, index, transform)
            except UnreadableError as error:
                skipped.append(self.images.name(index))
                cause = error
            index = derive_seed(seed, "substitute", position, attempt) % len(self.images)
        raise BadInputError(f"{_MOST_SUBSTITUTES} images in a row could not be read. The last was {cause}")


@dataclass
class EvaluationBatches:
    """`self[number]` holds the readable images among these indices' `number`-th `batch_size`."""

    images: Images
    transform: Transform
    indices: range
    batch_size: int

    def __len__(self) -> int:
        return -(-len(self.indices) // self.batch_size)

    def __getitem__(self, number: int) -> Batch:
        samples, skipped = [], []
        for index in self.indices[number * self.batch_size : (number + 1) * self.batch_size]:
            try:
                samples.append((index, _views(self.images, index, self.transform)))
            except UnreadableError:
                skipped.append(self.images.name(index))
        return _collate(self.images, samples, skipped)


class UnreadableError(Exception):
    """An image that cannot be decoded."""


def _views(images: Images, index: int, transform: Transform) -> Sequence[Pixels]:
    try:
        with images.open(index) as image:
            return transform(image)
    except (ParfocalError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds, from OSError to SyntaxError
        raise UnreadableError(f"{images.name(index)}: {first_line(error)}") from error


def _collate(
    images: Images,
    samples: list[tuple[int, Sequence[Pixels]]],
    skipped: list[str],
    step: int = 0,
    first_row: int = 0,
    stack: Callable[[Sequence[Pixels]], Pixels] = np.stack,
) -> Batch:
    indices = [index for index, _ in samples]
    # Stacked as (N, H, W, C) and only viewed as (N, C, H, W): that is channels-last, with no copy.
    views = tuple(
        torch.from_numpy(stack(view)).permute(0, 3, 1, 2) for view in zip(*(views for _, views in samples), strict=True)
    )
    labels = torch.tensor([images.label(index) for index in indices], dtype=torch.int64)
    return Batch(views, labels, torch.tensor(indices, dtype=torch.int64), step, first_row, tuple(skipped))

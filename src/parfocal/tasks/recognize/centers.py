"""The class centres' first values, and which of them a step uses. Any range of classes can be asked for alone."""

import numpy as np
import torch
from torch import Tensor

from parfocal.core.seeding import derive_seed
from parfocal.data.dataset import Indices

_CLASSES_PER_SEED = 256
_INITIAL_DEVIATION = 0.01


def initial_centers(seed: int, width: int, classes: range) -> Tensor:
    blocks = range(classes.start // _CLASSES_PER_SEED, -(-classes.stop // _CLASSES_PER_SEED))
    values, generator = torch.empty(len(blocks), _CLASSES_PER_SEED, width, device="cpu"), torch.Generator()
    for block, rows in zip(blocks, values, strict=True):
        rows.normal_(0, _INITIAL_DEVIATION, generator=generator.manual_seed(derive_seed(seed, "centers", block)))
    return values.flatten(0, 1)[classes.start % _CLASSES_PER_SEED :][: len(classes)]


def sampled_classes(seed: int, classes: int, ratio: float, step: int, labels: Tensor, among: range) -> Tensor:
    """Of the batch's classes and enough others to make ⌊ratio × classes⌋, those in `among`."""
    if ratio == 1:
        return torch.arange(among.start, among.stop, device="cpu")
    present = np.unique(labels.numpy())
    below = np.searchsorted(present, [among.start, among.stop])
    drawn = _one_per_stratum(
        derive_seed(seed, "negatives", step),
        classes - len(present),
        int(ratio * classes + 1e-9) - len(present),
        range(among.start - below[0], among.stop - below[1]),
    )
    # From places among the absent classes to class numbers.
    drawn += np.searchsorted(present - np.arange(len(present)), drawn, side="right")
    own = present[below[0] : below[1]]
    return torch.from_numpy(np.insert(drawn, np.searchsorted(drawn, own), own))


def _one_per_stratum(seed: int, total: int, count: int, among: range) -> Indices:
    """`count` of `total` places, each as likely as any other, at a cost that grows only with those in `among`.

    The places form a ring, which is cut into `count` even strata from a random start. Each stratum gives one.
    """
    if count <= 0:
        return np.empty(0, np.int64)
    turn = seed % total
    strata = np.arange((among.start - turn) * count // total - 1, (among.stop - turn) * count // total + 1)
    starts, ends = strata * total // count, (strata + 1) * total // count
    places: Indices = turn + starts + _scrambled(strata % count, seed) % (ends - starts)
    return places[places.searchsorted(among.start) : places.searchsorted(among.stop)]


def _scrambled(numbers: Indices, seed: int) -> Indices:
    """SplitMix64's output for these places in its sequence, less one bit."""
    bits = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray((bits ^ (bits >> np.uint64(31))) >> np.uint64(1), np.int64)

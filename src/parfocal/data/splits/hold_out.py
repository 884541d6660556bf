"""Which groups of images are held out, and which fold each is in. Names decide, and no seed does."""

import zlib
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from parfocal.data.dataset import Dataset, Indices, Mask

Hashes = npt.NDArray[np.float64]
"""Evenly spread from 0 to 1. The lowest are held out."""

_EXACT_UP_TO = 5
"""A class that gives so few images gives exactly its share."""


def hashes_of(names: Iterable[str] | Indices) -> Hashes:
    if not isinstance(names, np.ndarray):
        names = np.fromiter((zlib.crc32(name.encode(errors="surrogateescape")) for name in names), np.int64)
    mixed = names.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed >> np.uint64(11)) / 2.0**53


def image_hashes(images: Dataset) -> Hashes:
    """From the file's name and folder, so that moving the data or correcting a label changes nothing."""
    if (paths := images.paths()) is None:
        return hashes_of(images.rows)
    classes = images.classes

    def name(path: str, label: int) -> str:
        folders, _, file = path.rpartition("/")
        folder, stem = folders.rpartition("/")[2], file.rpartition(".")[0] or file
        return stem if folder in ("", classes[label]) else f"{folder}/{stem}"

    return hashes_of(map(name, paths, images.labels.tolist()))


def hold_out(labels: Indices, groups: Indices, hashes: Hashes, fraction: float, barred: Mask) -> Mask:
    """Whole groups, about `fraction` of each class: at least one where the class has two, and never all.

    A group is held out if its hash is below `fraction`, so that other images have no say in it. Only where that would
    give a class less than half its share, or half as much again, does the line move. No `barred` image is held out.
    """
    first, group, sizes, strata = _strata(labels, groups)
    totals, is_barred = np.bincount(strata, sizes)[strata], np.bincount(group, barred) > 0
    order = np.lexsort((hashes[first], sizes > totals * max(0.5, fraction), is_barred, strata))
    before = np.empty(len(first))
    before[order] = np.cumsum(sizes[order]) - sizes[order]
    before -= np.cumsum(np.append(0, np.bincount(strata, sizes)))[strata]
    share = np.maximum(1, np.rint(totals * fraction))
    slack = np.where(share > _EXACT_UP_TO, np.minimum(share, totals - share) // 2, 0)
    # Where most images are barred, the hashes of the rest are not evenly spread.
    least = share - slack * (np.bincount(strata, is_barred) == 0)[strata]
    held = ((before < least) | ((hashes[first] < fraction) & (before + sizes <= share + slack))) & ~is_barred
    held &= before + sizes < totals
    return np.asarray(held[group] & ~_last_of_a_class(labels, group, held[group]))


def folds(labels: Indices, groups: Indices, hashes: Hashes, count: int, barred: Mask) -> Indices:
    """The fold of each image, with each class's groups dealt out in turn. -1 for one that is always trained on."""
    first, group, _, strata = _strata(labels, groups)
    lowest, highest = np.full(labels.max() + 1, len(first)), np.zeros(labels.max() + 1, np.int64)
    np.minimum.at(lowest, labels, group)
    np.maximum.at(highest, labels, group)
    is_fixed = np.bincount(group, barred | (lowest == highest)[labels]) > 0
    order = np.lexsort((hashes[first], strata, is_fixed))
    fold = np.empty(len(first), np.int64)
    fold[order] = np.arange(len(first)) % count
    return np.where(is_fixed, -1, fold)[group]


def _strata(labels: Indices, groups: Indices) -> tuple[Indices, Indices, Indices, Indices]:
    """Each group's first image; each image's group, from 0; and each group's size and rarest class."""
    _, first, group, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    by_rarity = np.argsort(np.bincount(labels), kind="stable")
    ranks = np.full(len(first), len(by_rarity) - 1)
    np.minimum.at(ranks, group, np.argsort(by_rarity)[labels])
    return first, group, sizes, by_rarity[ranks]


def _last_of_a_class(labels: Indices, group: Indices, held: Mask) -> Mask:
    """Groups of mixed labels can take all of a class with them. One of those goes back."""
    lost = np.flatnonzero(np.bincount(labels, ~held)[labels] == 0)
    return np.isin(group, group[lost[np.unique(labels[lost], return_index=True)[1]]])

"""Seeded samples of a set, by class."""

import numpy as np

from parfocal.core.seeding import numpy_random
from parfocal.data.dataset import Dataset, Indices


def sampled(sets: dict[str, Dataset], most: float | None, seed: int) -> dict[str, Dataset]:
    """Of each set about `most` images, or up to 1 that fraction."""
    if most is None:
        return sets
    return {
        name: stratified_sample(one, round(most * len(one) if most <= 1 else most), seed) for name, one in sets.items()
    }


def stratified_sample(dataset: Dataset, limit: int, seed: int) -> Dataset:
    """About `limit` samples, with each class in its proportion and none left out."""
    quota = np.maximum(1, np.bincount(dataset.labels) * limit // len(dataset))
    return dataset.subset(np.flatnonzero(rank_within_class(dataset.labels, seed, "sample") < quota[dataset.labels]))


def rank_within_class(labels: Indices, seed: int, purpose: str) -> Indices:
    """Number the samples of each class from 0, in a seeded random order."""
    order = np.lexsort((numpy_random(seed, purpose).permutation(len(labels)), labels))
    counts = np.bincount(labels)
    rank = np.empty(len(labels), np.int64)
    rank[order] = np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]
    return rank

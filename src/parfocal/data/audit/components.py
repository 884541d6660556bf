"""The connected components of a graph, in arrays."""

import numpy as np

from parfocal.data.dataset import Indices


def components(count: int, *links: Indices) -> Indices:
    """For each of `count` nodes, the lowest that is connected to it. Each of `links` is (pairs, 2)."""
    roots, pairs = np.arange(count), np.concatenate([np.empty((0, 2), np.int64), *links])
    while len(pairs := pairs[pairs[:, 0] != pairs[:, 1]]):
        np.minimum.at(roots, pairs.max(1), pairs.min(1))
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher
        pairs = roots[pairs]
    return roots


def links_of_equals(values: np.ndarray, among: Indices | None = None) -> Indices:
    """A link from each place, or each of `among`, to the first with the same value."""
    places = np.arange(len(values)) if among is None else among
    _, first, kind = np.unique(values[places], return_index=True, return_inverse=True)
    pairs = np.stack([places, places[first][kind]], 1)
    return pairs.compress(pairs[:, 0] != pairs[:, 1], 0)

"""Naming images after the nearest identity of a gallery."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath

import numpy as np

from parfocal.core.errors import BadInputError
from parfocal.core.io.csv_table import Rows
from parfocal.data.dataset import Column, Floats, Indices, Values
from parfocal.data.texts import Texts
from parfocal.models.out_of_distribution import unit_rows
from parfocal.prediction.gallery_threshold import COSINES_AT_ONCE, Chunks, SearchTrials
from parfocal.prediction.predictions import Neighbour, Prediction, label_table

ROWS_AT_ONCE = 8192


def identity_of(relative_path: str, depth: int | None) -> str:
    """That which its folder names, or, outside any, its own name."""
    from parfocal.data.class_names import class_name, folder_class

    return folder_class(relative_path, depth) or class_name(PurePosixPath(relative_path).stem)


@dataclass(frozen=True)
class GallerySearch:
    identities: int
    images: int
    threshold: float
    strangers_named: float | None
    """The estimated share of strangers' photos that get a name. None for a gallery of one identity."""
    enrolled_named: float | None
    """That of enrolled identities' photos that get the right one. None if no identity has two different photos."""

    def __str__(self) -> str:
        strangers = "unknown, with one identity" if self.strangers_named is None else f"{self.strangers_named:.1%}"
        enrolled = self.enrolled_named
        named = "unknown, as none has two different photos" if enrolled is None else f"{enrolled:.1%}"
        return (
            f"A name needs a cosine above {self.threshold:.3f}. "
            f"Estimated from the gallery (identities: {self.identities:,}, images: {self.images:,}):\n"
            f"  strangers' photos named: {strangers}\n  enrolled identities' photos named rightly: {named}"
        )


@dataclass(frozen=True)
class Gallery:
    origin: str
    paths: Texts
    identities: Column
    chunks: Chunks
    is_mirrored: bool
    """Whether each embedding is the sum of an image's and its mirror image's."""

    @cached_property
    def _trials(self) -> SearchTrials:
        return SearchTrials.of(self.chunks, self.identities.codes)

    def search(self, threshold: float | None, for_pairs: float | None) -> GallerySearch:
        """Without a `threshold`, one is set from the gallery. `for_pairs` is the model's own."""
        trials = self._trials
        if threshold is None and (threshold := trials.threshold(for_pairs)) is None:
            raise BadInputError(
                f"--gallery: {self.origin} holds one photo and the model has no threshold, so nothing tells a match "
                "from a stranger. Add photos, or set --threshold."
            )
        rates = trials.strangers_named(threshold), trials.enrolled_named(threshold)
        return GallerySearch(trials.identities, len(self.paths), threshold, *rates)

    def predictions(self, queries: Values, paths: Sequence[str], top: int, threshold: float) -> list[Prediction]:
        """In one pass over the gallery, with memory for the queries and one chunk."""
        names, codes, size = self.identities.values, self.identities.codes, COSINES_AT_ONCE // ROWS_AT_ONCE
        blocks = [queries[start : start + size] for start in range(0, len(queries), size)]
        nearest = [(_Best(len(block), top), _Best(len(block), top)) for block in blocks]
        for start, some in self.chunks():
            rows = start + np.argsort(codes[start : start + len(some)], kind="stable")
            present, firsts = np.unique(codes[rows], return_index=True)
            for block, (images, identities) in zip(blocks, nearest, strict=True):
                images.add(rows, cosines := (block @ some.T)[:, rows - start])
                identities.add(present, np.maximum.reduceat(cosines, firsts, 1))
        found = (
            pair for images, identities in nearest for pair in zip(images.found(), identities.found(), strict=True)
        )
        predictions = []
        for path, (by_row, by_code) in zip(paths, found, strict=True):
            one = Prediction.of(path, {names[code]: cosine for code, cosine in by_code}, threshold)
            neighbours = [Neighbour(self.paths[row], names[codes[row]], cosine) for row, cosine in by_row]
            predictions.append(replace(one, unknown=one.label is None, neighbours=neighbours))
        return predictions


def gallery_table(predictions: Sequence[Prediction], top: int) -> Rows:
    """With `top`, the nearest images follow the nearest identities."""
    rows, ranks = label_table(predictions, top), len(predictions[0].neighbours) * (top > 1)
    yield [*next(rows), *(f"{title}_{rank + 1}" for rank in range(ranks) for title in ("neighbour", "cosine"))]
    for row, one in zip(rows, predictions, strict=True):
        yield [*row, *(cell for near in one.neighbours[:ranks] for cell in (near.path, round(near.score, 6)))]


def turn_of_embeddings(changed: Values, outputs: Values) -> Values:
    return np.asarray(1 - unit_rows(changed) @ unit_rows(outputs[None])[0])


class _Best:
    """For each query, the distinct keys with the highest cosines so far."""

    def __init__(self, queries: int, count: int) -> None:
        self._count, self._keys, self._cosines = count, np.empty((queries, 0), np.int64), np.empty((queries, 0))

    def add(self, keys: Indices, cosines: Values) -> None:
        some = np.argpartition(-cosines, min(self._count, len(keys)) - 1, 1)[:, : self._count]
        keys = np.hstack([self._keys, keys[some]])
        values = np.hstack([self._cosines, np.take_along_axis(cosines, some, 1)])
        keys, values = _in_order(np.lexsort((-values, keys)), keys, values)
        values[:, 1:][keys[:, 1:] == keys[:, :-1]] = -np.inf  # an identity may lie in several chunks
        self._keys, self._cosines = _in_order(np.argsort(-values, 1, kind="stable")[:, : self._count], keys, values)

    def found(self) -> list[list[tuple[int, float]]]:
        return [
            [(key, cosine) for key, cosine in zip(keys, cosines, strict=True) if cosine != -np.inf]
            for keys, cosines in zip(self._keys.tolist(), self._cosines.tolist(), strict=True)
        ]


def _in_order(order: Indices, keys: Indices, values: Floats) -> tuple[Indices, Floats]:
    return np.take_along_axis(keys, order, 1), np.take_along_axis(values, order, 1)

"""Scoring features that were learned without labels: weighted k-NN, and a linear probe."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from parfocal.config.sections.data import Data
from parfocal.core.contracts import Images, Runner, Scores
from parfocal.core.errors import BadInputError
from parfocal.data.dataset import Dataset
from parfocal.data.readers import find_splits, open_dataset
from parfocal.data.readers.objects import image_key
from parfocal.data.splits.sets import stratified_sample
from parfocal.tasks.common.features import all_features
from parfocal.tasks.common.linear_head import Embedded, fit_linear_head
from parfocal.tasks.dino.config import Knn

_GALLERY_AT_ONCE = 8192
_QUERIES_AT_ONCE = 256


def choose_gallery(settings: Knn, train: Dataset, queries: Dataset, seed: int, data: Data) -> Dataset | None:
    """The labelled images to search, which are never the queries. None: each query searches the others."""
    if settings.gallery is not None:
        train = open_dataset(find_splits(Path(settings.gallery))[0], Path(data.root) if data.root else None, data=data)
    elif not set(queries.classes) <= set(train.classes):
        return None
    sample = stratified_sample(train, settings.gallery_samples, seed)
    asked = {image_key(queries, index) for index in range(len(queries))}
    others = np.flatnonzero([image_key(sample, index) not in asked for index in range(len(sample))])
    return sample.subset(others) if len(others) else None


def knn_votes(
    queries: Tensor, gallery: Tensor, labels: Tensor, classes: int, settings: Knn, own_rows: Tensor | None = None
) -> Tensor:
    """(queries, classes), from unit vectors. Only the best k so far and one block of cosines are held at a time."""
    cosines, neighbours = queries.new_empty(len(queries), 0), labels.new_empty(len(queries), 0)
    for start in range(0, len(gallery), _GALLERY_AT_ONCE):
        rows = torch.arange(start, min(start + _GALLERY_AT_ONCE, len(gallery)))
        block = queries @ gallery[start : start + _GALLERY_AT_ONCE].T
        if own_rows is not None:
            block.masked_fill_(own_rows[:, None] == rows, -torch.inf)
        cosines, neighbours = torch.cat([cosines, block], 1), torch.cat([neighbours, labels[rows].expand_as(block)], 1)
        cosines, best = cosines.topk(min(settings.k, cosines.shape[1]))
        neighbours = neighbours.gather(1, best)
    weights = ((cosines - cosines[:, :1]) / settings.temperature).exp()
    return queries.new_zeros(len(queries), classes).scatter_add_(1, neighbours, weights)


@dataclass(frozen=True)
class FeatureScoring:
    settings: Knn
    gallery: Dataset | None
    classes: int
    probe_seed: int | None = None
    """Given, a linear probe is fitted on the gallery too."""

    def __call__(self, runner: Runner, images: Images, title: str) -> Scores:
        features, labels = all_features(runner, images if self.gallery is None else self.gallery, title)
        gallery, right = functional.normalize(features), Counter[str]()
        votes = partial(knn_votes, gallery=gallery, labels=labels, classes=self.classes, settings=self.settings)
        if self.gallery is None:
            for rows in torch.arange(len(gallery)).split(_QUERIES_AT_ONCE):
                right.update(knn_top1=_hits(votes(gallery[rows], own_rows=rows), labels[rows]), samples=len(rows))
        else:
            probe, own = self._probe(features, labels), Counter[str]()
            for queries, batch in runner.outputs(images, title):
                own.update(knn_top1=_hits(votes(functional.normalize(queries)), batch.labels), samples=len(batch))
                if probe is not None:
                    own.update(linear_top1=_hits(functional.linear(queries, *probe), batch.labels))
            for theirs in runner.gather(own):
                right.update(theirs)
        if not (samples := right.pop("samples", 0)):
            raise BadInputError(f"None of the {len(images):,} images to evaluate could be read.")
        return Scores({name: count / samples for name, count in right.items()}, samples)

    def _probe(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor] | None:
        if self.probe_seed is None:
            return None
        loss = partial(functional.cross_entropy, reduction="none")
        images = Embedded(
            features, functional.one_hot(labels, self.classes) > 0, labels.numpy(), np.arange(len(labels))
        )
        return fit_linear_head(images, loss, self.probe_seed, with_bias=True)


def _hits(scores: Tensor, labels: Tensor) -> int:
    return int(((scores.argmax(1) == labels) & scores.isfinite().all(1)).sum())

"""Scoring features that were learned without labels: weighted k-NN, and a linear probe."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from parfocal.core.contracts import Images, Runner, Scores
from parfocal.core.errors import BadInputError
from parfocal.core.metrics import Metric
from parfocal.inference.features import all_features
from parfocal.tasks.common.linear_head import Embedded, fit_linear_head
from parfocal.tasks.dino.config import Knn
from parfocal.tasks.dino.data.splits import Queries

METRICS = {"knn_top1": Metric("k-NN accuracy"), "linear_top1": Metric("Linear probe accuracy")}
_GALLERY_AT_ONCE = 8192
_QUERIES_AT_ONCE = 256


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
class KnnScoring:
    settings: Knn
    probe_seed: int | None = None
    """Given, a linear probe is fitted on the gallery too."""

    def __call__(self, runner: Runner, images: Images, title: str) -> Scores:
        assert isinstance(images, Queries)
        features, labels = all_features(runner, images if images.gallery is None else images.gallery, title)
        gallery, right = functional.normalize(features), Counter[str]()
        votes = partial(knn_votes, gallery=gallery, labels=labels, classes=len(images.classes), settings=self.settings)
        if images.gallery is None:
            for rows in torch.arange(len(gallery)).split(_QUERIES_AT_ONCE):
                right.update(knn_top1=_hits(votes(gallery[rows], own_rows=rows), labels[rows]), samples=len(rows))
        else:
            probe, own = self._probe(features, labels, len(images.classes)), Counter[str]()
            for queries, batch in runner.outputs(images, title):
                own.update(knn_top1=_hits(votes(functional.normalize(queries)), batch.labels), samples=len(batch))
                if probe is not None:
                    own.update(linear_top1=_hits(functional.linear(queries, *probe), batch.labels))
            for theirs in runner.gather(own):
                right.update(theirs)
        if not (samples := right.pop("samples", 0)):
            raise BadInputError(f"None of the {len(images):,} images to evaluate could be read.")
        return Scores({name: count / samples for name, count in right.items()}, samples)

    def _probe(self, features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor] | None:
        if self.probe_seed is None:
            return None
        loss = partial(functional.cross_entropy, reduction="none")
        images = Embedded(features, functional.one_hot(labels, classes) > 0, labels.numpy(), np.arange(len(labels)))
        return fit_linear_head(images, loss, self.probe_seed, with_bias=True)


def _hits(scores: Tensor, labels: Tensor) -> int:
    return int(((scores.argmax(1) == labels) & scores.isfinite().all(1)).sum())

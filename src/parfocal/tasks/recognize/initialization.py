"""A start for fine-tuning, from frozen features. From a random one, the first steps would wreck the backbone."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parfocal.core.seeding import numpy_random
from parfocal.data.dataset import Dataset
from parfocal.models.layers.embedding import unit_length

_IMAGES_PER_IDENTITY = 10


def whole_identities(images: Dataset, limit: int, seed: int) -> Dataset:
    """At most `limit` images. Of many identities only some are taken, as each needs several to show how it varies."""
    random = numpy_random(seed, "fitted identities")
    present = np.unique(images.labels)
    chosen = random.permutation(present)[: max(2, limit // _IMAGES_PER_IDENTITY)]
    rows = np.flatnonzero(np.isin(images.labels, chosen if len(images) > limit else present))
    return images.subset(np.sort(random.permutation(rows)[:limit]))


def fitted_embedding(layer: nn.Module, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """The state of an embedding layer that damps the directions in which images of one identity differ."""
    parts: Any = layer
    features = features.double()
    identities, means = identity_means(features, labels)
    within = features - means[torch.searchsorted(identities, labels)]
    width, freedom = features.shape[1], len(features) - len(identities)
    variances, directions = torch.linalg.eigh(within.T @ within)
    # The fewer the images for each dimension, the more the estimate is drawn toward a sphere.
    variances = (freedom * variances / variances.mean().clamp_min(1e-30) + width) / (freedom + width)
    start = parts.linear.weight.detach().cpu().double()
    left, _, right = torch.linalg.svd(start, full_matrices=False)
    weight = left @ right @ (directions * variances.rsqrt()) @ directions.T
    weight *= start.norm() / weight.norm()
    variance, mean = torch.var_mean(features @ weight.T, 0, correction=0)
    fitted = {"linear.weight": weight, "norm.running_mean": mean, "norm.running_var": variance}
    return {name: tensor.float() for name, tensor in fitted.items()}


def identity_means(vectors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The identities in order, and the mean vector of each."""
    identities, rows, counts = labels.unique(return_inverse=True, return_counts=True)
    return identities, vectors.new_zeros(len(identities), vectors.shape[1]).index_add_(0, rows, vectors) / counts[
        :, None
    ]


def turned_toward(rows: Tensor, classes: range, identities: Tensor, directions: Tensor) -> Tensor:
    """The centres `rows` of `classes`, with those of `identities` turned to their `directions`."""
    inside = (identities >= classes.start) & (identities < classes.stop)
    places = identities[inside] - classes.start
    rows[places] = unit_length(directions[inside]) * rows[places].norm(dim=1, keepdim=True)
    return rows

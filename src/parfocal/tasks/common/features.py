"""A network's outputs for a whole set of images, on every process."""

import torch
from torch import Tensor

from parfocal.core.contracts import Images, Runner
from parfocal.core.errors import BadInputError


def indexed_features(runner: Runner, images: Images, title: str) -> tuple[Tensor, Tensor]:
    """(indices, features) of the readable images, in the set's own order on any layout."""
    own = [(batch.indices, features) for features, batch in runner.outputs(images, title)]
    if not (parts := [part for theirs in runner.gather(own) for part in theirs]):
        raise BadInputError(f"None of these {len(images):,} images could be read, starting with {images.name(0)}.")
    indices, order = torch.cat([indices for indices, _ in parts]).sort()
    return indices, torch.cat([features for _, features in parts])[order]


def all_features(runner: Runner, images: Images, title: str) -> tuple[Tensor, Tensor]:
    """(features, labels) of those images."""
    indices, features = indexed_features(runner, images, title)
    return features, torch.tensor([images.label(index) for index in indices.tolist()])

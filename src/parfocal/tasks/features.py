"""A network's outputs for a whole set of images, on every process."""

import torch
from torch import Tensor

from parfocal.core.contracts import Images, Runner
from parfocal.core.errors import BadInputError


def all_features(runner: Runner, images: Images, title: str) -> tuple[Tensor, Tensor]:
    """(features, labels) of the readable images, in the set's own order on any layout."""
    own = [(batch.indices, features, batch.labels) for features, batch in runner.outputs(images, title)]
    if not (parts := [part for theirs in runner.gather(own) for part in theirs]):
        raise BadInputError(f"None of these {len(images):,} images could be read, starting with {images.name(0)}.")
    indices, features, labels = (torch.cat(column) for column in zip(*parts, strict=True))
    order = indices.argsort()
    return features[order], labels[order]

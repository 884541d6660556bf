"""A network's outputs for a whole set of images, on every process."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from parfocal.core.contracts import Images, Runner
from parfocal.core.errors import BadInputError
from parfocal.data.dataset import Dataset
from parfocal.data.decode.decoder import detached
from parfocal.models.layers.embedding import unit_length
from parfocal.training.setup.known_features import KnownFeatures


def indexed_features(runner: Runner, images: Images, title: str) -> tuple[Tensor, Tensor]:
    """(indices, features) of the readable images, in the set's own order on any layout."""
    own = [(batch.indices, features) for features, batch in runner.outputs(images, title)]
    return _in_order(runner.gather(own), images)


def completed_features(
    runner: Runner, images: Dataset, title: str, known: KnownFeatures | None
) -> tuple[Tensor, Tensor]:
    """The same, computed only for the images that are not `known`."""
    if known is None:
        return indexed_features(runner, images, title)
    found, features = known.find(images.rows)
    rest = torch.from_numpy(np.setdiff1d(np.arange(len(images)), found.numpy()))
    own = [(rest[batch.indices], outputs) for outputs, batch in runner.outputs(images.subset(rest.numpy()), title)]
    return _in_order([[(found, features)], *runner.gather(own)], images)


def _in_order(gathered: list[list[tuple[Tensor, Tensor]]], images: Images) -> tuple[Tensor, Tensor]:
    if not (parts := [part for theirs in gathered for part in theirs]):
        raise BadInputError(f"None of these {len(images):,} images could be read, starting with {images.name(0)}.")
    indices, order = torch.cat([indices for indices, _ in parts]).sort()
    return indices, torch.cat([features for _, features in parts])[order]


def all_features(runner: Runner, images: Images, title: str) -> tuple[Tensor, Tensor]:
    """(features, labels) of those images."""
    indices, features = indexed_features(runner, images, title)
    return features, torch.tensor([images.label(index) for index in indices.tolist()])


def unit_embeddings(runner: Runner, images: Images, title: str, *, flip_test: bool) -> tuple[Tensor, Tensor]:
    """The indices of the readable images, and their embeddings. A deployed model's have length 1 before they add up."""
    indices, features = indexed_features(runner, images, title)
    embeddings = unit_length(features)
    if flip_test:
        mirrored, features = indexed_features(runner, _Mirrored(images), title)
        embeddings[torch.isin(indices, mirrored)] += unit_length(features[torch.isin(mirrored, indices)])
    return indices, unit_length(embeddings)


@dataclass(frozen=True)
class _Mirrored:
    images: Images

    def __len__(self) -> int:
        return len(self.images)

    def name(self, index: int) -> str:
        return self.images.name(index)

    def label(self, index: int) -> int:
        return self.images.label(index)

    def open(self, index: int) -> Image.Image:
        with self.images.open(index) as image:
            return detached(image, channels=3).transpose(Image.Transpose.FLIP_LEFT_RIGHT)

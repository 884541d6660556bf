"""Naming images after the nearest identity of a gallery."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import torch

from parfocal.core.errors import BadInputError, similar_path
from parfocal.data.dataset import Dataset
from parfocal.data.readers.folders import class_name, folder_class, image_files
from parfocal.data.stores import Files
from parfocal.distributed.process_group import ProcessGroup
from parfocal.inference.evaluator import evaluator_of
from parfocal.inference.features import unit_embeddings
from parfocal.inference.gallery_threshold import COSINES_AT_ONCE, SearchTrials
from parfocal.inference.prediction_table import Rows
from parfocal.inference.predictions import Prediction, label_table
from parfocal.inference.runner import model_runner
from parfocal.inference.source import ModelSource

_IMAGES_AT_ONCE = 16_384
"""Of these the embeddings are held, while those of their mirror images are computed."""


def open_gallery(folder: Path, depth: int | None) -> Dataset:
    """An image is of the identity that its folder names, or, outside any, that its own name does."""
    if not folder.is_dir():
        raise BadInputError(f"--gallery: {folder} is no folder.{similar_path(folder)}")
    if not (paths := list(image_files(folder))):
        raise BadInputError(
            f"--gallery: {folder} holds no images. Give it one folder, or one image, for each identity."
        )
    names = [folder_class(path, depth) or class_name(PurePosixPath(path).stem) for path in paths]
    return Dataset.from_names(str(folder), Files(folder, paths), names)


@dataclass(frozen=True)
class GallerySearch:
    identities: int
    images: int
    threshold: float
    strangers_named: float | None
    """The estimated share of strangers' photos that get a name. None for a gallery of one identity."""
    enrolled_named: float | None
    """That of enrolled identities' photos that get the right one. None if no identity has two different photos."""


@dataclass(frozen=True)
class GalleryJob:
    source: ModelSource
    images: Dataset
    gallery: Dataset
    top: int
    threshold: float | None
    """None sets it from the gallery."""

    def __call__(self, process_group: ProcessGroup) -> tuple[list[Prediction], list[str], GallerySearch]:
        runner, flip_test = (
            model_runner(self.source, "embeddings", process_group, max_unreadable=1),
            evaluator_of(self.source).flip_test,
        )
        rows, known = unit_embeddings(runner, self.gallery, "reading the gallery", flip_test=flip_test)
        labels, columns = torch.from_numpy(self.gallery.labels)[rows].unique(return_inverse=True)
        names, predictions = [self.gallery.classes[label] for label in labels.tolist()], []
        search = self._search(SearchTrials.of(known, columns), len(known))
        at_once = max(1, COSINES_AT_ONCE // len(known))
        for part in np.array_split(np.arange(len(self.images)), -(-len(self.images) // _IMAGES_AT_ONCE)):
            indices, queries = unit_embeddings(
                runner, images := self.images.subset(part), "reading", flip_test=flip_test
            )
            for some_indices, some in zip(indices.split(at_once), queries.split(at_once), strict=True):
                by_identity = some.new_full((len(some), len(names)), -torch.inf)
                by_identity.scatter_reduce_(1, columns.expand(len(some), -1), some @ known.T, "amax")
                nearest = (values.tolist() for values in by_identity.topk(min(self.top, len(names))))
                for index, cosines, places in zip(some_indices.tolist(), *nearest, strict=True):
                    top = {names[place]: cosine for place, cosine in zip(places, cosines, strict=True)}
                    predictions.append(Prediction.of(images.name(index), top, search.threshold))
        return predictions, runner.skipped(), search

    def table(self, predictions: Sequence[Prediction]) -> Rows:
        return label_table(predictions, self.top)

    def _search(self, trials: SearchTrials, images: int) -> GallerySearch:
        recognition, threshold = self.source.metadata.recognition, self.threshold
        for_pairs = recognition.threshold if recognition else None
        if threshold is None and (threshold := trials.threshold(for_pairs)) is None:
            raise BadInputError(
                f"--gallery: {self.gallery.origin} holds one photo and {self.source.name} has no threshold, so nothing "
                "tells a match from a stranger. Add photos, or set --threshold."
            )
        rates = trials.strangers_named(threshold), trials.enrolled_named(threshold)
        return GallerySearch(trials.identities, images, threshold, *rates)

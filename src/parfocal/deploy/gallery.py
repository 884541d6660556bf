"""Naming images after the nearest identity of a gallery."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from parfocal.core.errors import BadInputError, similar_path
from parfocal.data.dataset import Dataset
from parfocal.data.sources.folders import class_name, folder_class, image_files
from parfocal.data.stores import Files
from parfocal.deploy.opening import ModelSource
from parfocal.deploy.running import model_runner
from parfocal.execution.team import Team
from parfocal.tasks.recognize.scoring import unit_embeddings

_COSINES_AT_ONCE = 1 << 22


def open_gallery(folder: Path, depth: int | str) -> Dataset:
    """An image is of the identity that its folder names, or, outside any, that its own name does."""
    if not folder.is_dir():
        raise BadInputError(f"--gallery: {folder} is no folder.{similar_path(folder)}")
    if not (paths := list(image_files(folder))):
        raise BadInputError(
            f"--gallery: {folder} holds no images. Give it one folder, or one image, for each identity."
        )
    levels = depth if isinstance(depth, int) else None
    names = [folder_class(path, levels) or class_name(PurePosixPath(path).stem) for path in paths]
    return Dataset.from_names(str(folder), Files(folder, paths), names)


@dataclass(frozen=True)
class GalleryJob:
    source: ModelSource
    images: Dataset
    gallery: Dataset
    top: int

    def __call__(self, team: Team) -> tuple[list[Tensor], list[str]]:
        """The readable images' indices, the cosines and labels of their nearest identities, and the other images."""
        runner, flip_test = model_runner(self.source, "embeddings", team), self.source.flip_test
        rows, known = unit_embeddings(runner, self.gallery, "reading the gallery", flip_test=flip_test)
        indices, queries = unit_embeddings(runner, self.images, "reading", flip_test=flip_test)
        labels, columns = torch.from_numpy(self.gallery.labels)[rows].unique(return_inverse=True)
        nearest = []
        for some in queries.split(max(1, _COSINES_AT_ONCE // len(known))):
            by_identity = some.new_full((len(some), len(labels)), -torch.inf)
            by_identity.scatter_reduce_(1, columns.expand(len(some), -1), some @ known.T, "amax")
            nearest.append(by_identity.topk(min(self.top, len(labels))))
        cosines, places = map(torch.cat, zip(*nearest, strict=True))
        return [indices, cosines, labels[places]], runner.skipped()

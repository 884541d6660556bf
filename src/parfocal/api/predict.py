"""`predict` and `embed`."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from PIL.Image import Image

from parfocal.api.results import EmbedResult, PredictResult
from parfocal.config.draft import Overrides
from parfocal.config.sections.data import Data
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.io.files import user_path
from parfocal.core.io.outputs import Output
from parfocal.core.messages import log
from parfocal.core.patterns import is_inside
from parfocal.data.dataset import Dataset
from parfocal.data.readers.objects import dataset_of
from parfocal.data.splits.task_data import task_data
from parfocal.distributed.launcher import run_job
from parfocal.distributed.process_group import is_main_process
from parfocal.inference.arrays import as_batch, is_pixels
from parfocal.inference.gallery import GalleryJob, GallerySearch, open_gallery
from parfocal.inference.prediction_table import write_table
from parfocal.inference.predictions import EmbeddingJob, PredictionJob
from parfocal.inference.runner import execution_of, unlabelled_images
from parfocal.inference.source import ModelSource, find_model
from parfocal.tasks import task_spec

PathLike = str | os.PathLike[str]
Picture = Image | npt.NDArray[Any] | torch.Tensor
Pictures = PathLike | Picture | Iterable[PathLike] | Iterable[Picture] | torch.utils.data.Dataset[Any]


def predict(
    model: PathLike,
    images: Pictures,
    overrides: Overrides = (),
    *,
    top: int = 1,
    gallery: PathLike | None = None,
    threshold: float | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
) -> PredictResult:
    """Label image files, folders of them, images in memory or a `Dataset`, each with its `top` likeliest classes.

    An image in memory is Pillow's, an HWC array or a CHW tensor: one, several, or a batch.
    A multi-label model gives each image all the classes whose score is above `threshold`, by default 0.5.
    With `gallery`, a folder of known identities, the label is the identity with the nearest image. It is None unless
    their cosine is above `threshold`, which by default is set for searching that gallery.
    `output` gets the predictions as `.csv`.
    A file that Parfocal did not write, or that was changed since, is replaced only with `overwrite`.
    """
    if top < 1:
        raise BadInputError(f"--top should be at least 1, not {top}.")
    source = find_model(model, overrides, trust_code=trust_code)
    items = _items(images, source)
    target = _target(output, ".csv", "the predictions", items, overwrite)
    dataset = _images(items, source)
    job = _prediction_job(source, dataset, top, gallery, threshold)
    predictions, skipped, search = run_job(job, execution_of(source), lambda _: None)
    if search is not None and is_main_process():
        log.info(_expectation(search))
    _report_skipped(skipped, len(predictions))
    if target is not None and is_main_process():
        with target.staged() as trial:
            write_table(trial, job.table(predictions))
    return PredictResult(predictions, skipped, target.path if target else None, search)


def embed(
    model: PathLike,
    images: Pictures,
    overrides: Overrides = (),
    *,
    output: PathLike | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
) -> EmbedResult:
    """The features that go into the model's head. `output` gets the arrays `paths` and `embeddings`, as `.npz`.

    `images` and `overwrite` are as for `predict`.
    """
    source = find_model(model, overrides, trust_code=trust_code)
    items = _items(images, source)
    target = _target(output, ".npz", "the embeddings", items, overwrite)
    dataset = _images(items, source)
    indices, embeddings, skipped = run_job(EmbeddingJob(source, dataset), execution_of(source), lambda _: None)
    _report_skipped(skipped, len(indices))
    paths = [dataset.name(index) for index in indices]
    if target is not None and is_main_process():
        with target.staged() as trial, trial.open("wb") as file:
            np.savez(file, paths=np.array(paths), embeddings=embeddings)
    return EmbedResult(target.path if target else None, len(paths), embeddings.shape[1], skipped, paths, embeddings)


def _prediction_job(
    source: ModelSource, images: Dataset, top: int, gallery: PathLike | None, threshold: float | None
) -> PredictionJob | GalleryJob:
    if gallery is not None:
        if not -1 <= (threshold or 0) <= 1:
            raise BadInputError(f"With --gallery, --threshold is a cosine from -1 to 1, not {threshold}.")
        depth = task_data(source.settings).reader().how.get("class_depth")
        return GalleryJob(source, images, open_gallery(user_path(gallery), depth), top, threshold)
    if (predictor := task_spec(source.metadata.task).predictor) is None:
        raise BadInputError(
            f"{source.name} has no classes to predict. Give it known images with --gallery, or use `parfocal embed`."
        )
    return PredictionJob(source, images, predictor(source.metadata, top, threshold))


def _expectation(search: GallerySearch) -> str:
    strangers, enrolled = search.strangers_named, search.enrolled_named
    rates = {
        "strangers' photos named": "unknown, with one identity" if strangers is None else f"{strangers:.1%}",
        "enrolled identities' photos named rightly": (
            "unknown, as none has two different photos" if enrolled is None else f"{enrolled:.1%}"
        ),
    }
    return (
        f"A name needs a cosine above {search.threshold:.3f}. "
        f"Estimated from the gallery (identities: {search.identities:,}, images: {search.images:,}):"
        + "".join(f"\n  {title}: {rate}" for title, rate in rates.items())
    )


def _target(output: PathLike | None, suffix: str, what: str, items: Any, overwrite: bool) -> Output | None:
    if output is None:
        return None
    if (path := user_path(output)).suffix.lower() != suffix or path.is_dir():
        raise BadInputError(f"Cannot write {what} to {path}: name a file that ends in {suffix}.")
    # A table is named alone.
    inputs = [user_path(next(iter(items)))] if len(items) and _are_paths(items) else []
    (target := Output(path, what, overwrite, inputs)).check()
    return target


def _items(images: Pictures, source: ModelSource) -> Any:
    if is_pixels(images):
        return as_batch(images, source.metadata.preprocessing.channels)
    items: Any = [images] if isinstance(images, str | os.PathLike | Image) else images
    return items if hasattr(items, "__getitem__") and hasattr(items, "__len__") else list(items)


def _are_paths(items: Any) -> bool:
    return not len(items) or isinstance(next(iter(items)), str | os.PathLike)


def _images(items: Any, source: ModelSource) -> Dataset:
    if not _are_paths(items):
        return dataset_of(items, with_labels=False)
    # The run's own root and columns are those of its training data.
    given = {key for key in ("root", "table", "encoding") if any(is_inside(one, f"data.{key}") for one in source.given)}
    return unlabelled_images(items, Data.model_validate(source.settings.data.model_dump(include=given)))


def _report_skipped(skipped: list[str], read: int) -> None:
    if not read:
        raise BadInputError(f"Not an image that can be read: {some_of(skipped)}.")
    if skipped:
        log.warning(f"{len(skipped):,} unreadable images were left out: {some_of(skipped)}.")

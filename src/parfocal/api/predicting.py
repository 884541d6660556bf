"""`predict` and `embed`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from parfocal.api.results import EmbedResult, Prediction, PredictResult
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.files import check_writable, replacing, user_path
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
from parfocal.deploy.gallery import GalleryJob, open_gallery
from parfocal.deploy.opening import ModelSource, find_model
from parfocal.deploy.running import execution_of, model_runner, unlabelled_images
from parfocal.execution.launching import run_job
from parfocal.execution.team import Team
from parfocal.recipe.draft import Overrides

PathLike = str | os.PathLike[str]


def predict(
    model: PathLike,
    images: PathLike | Iterable[PathLike],
    overrides: Overrides = (),
    *,
    top: int = 1,
    gallery: PathLike | None = None,
    threshold: float | None = None,
    trust_code: bool = False,
) -> PredictResult:
    """Label images, or all the images in folders. Each prediction also lists its `top` likeliest classes.

    With `gallery`, a folder of known identities, the label is the identity with the nearest image. It is None unless
    their cosine is above `threshold`, by default the one saved with a recognition model.
    """
    if top < 1:
        raise BadInputError(f"--top should be at least 1, not {top}.")
    if threshold is not None and (gallery is None or not -1 <= threshold <= 1):
        raise BadInputError("--threshold goes with --gallery, and is a cosine from -1 to 1.")
    source, dataset = find_model(model, overrides, trust_code=trust_code), _images(images)
    classes: Sequence[str] = source.description.classes
    job: _InferenceJob | GalleryJob = _InferenceJob(source, dataset, min(top, len(classes)))
    if gallery is not None:
        known = open_gallery(user_path(gallery), source.settings.recognize.identity_depth)
        job, classes, recognition = (
            GalleryJob(source, dataset, known, top),
            known.classes,
            source.description.recognition,
        )
        if threshold is None and (threshold := recognition.threshold if recognition else None) is None:
            log.warning(f"{source.name} has no threshold, so every image gets a name. Set one with --threshold.")
    elif not classes:
        raise BadInputError(
            f"{source.name} has no classes to predict. Give it known images with --gallery, or use `parfocal embed`."
        )
    paths, (scores, labels), skipped = _run(job)
    predictions = []
    for path, own_scores, own_labels in zip(paths, scores.tolist(), labels.tolist(), strict=True):
        ranking = {classes[label]: score for label, score in zip(own_labels, own_scores, strict=True)}
        is_known = threshold is None or own_scores[0] > threshold
        predictions.append(Prediction(path, classes[own_labels[0]] if is_known else None, own_scores[0], ranking))
    return PredictResult(predictions, skipped)


def embed(
    model: PathLike,
    images: PathLike | Iterable[PathLike],
    overrides: Overrides = (),
    *,
    output: PathLike | None = None,
    trust_code: bool = False,
) -> EmbedResult:
    """The features that go into the model's head. `output` gets the arrays `paths` and `embeddings`, as `.npz`."""
    target = None if output is None else user_path(output)
    if target is not None:
        if target.suffix.lower() != ".npz" or target.is_dir():
            raise BadInputError(f"Cannot write embeddings to {target}: name a file that ends in .npz.")
        check_writable(target, "the embeddings")
    paths, (embeddings,), skipped = _run(
        _InferenceJob(find_model(model, overrides, trust_code=trust_code), _images(images), None)
    )
    if target is not None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as temporary, temporary.open("wb") as file:
            np.savez(file, paths=np.array(paths), embeddings=embeddings.numpy())
    return EmbedResult(target, len(paths), embeddings.shape[1], skipped, paths, embeddings.numpy())


def _images(images: PathLike | Iterable[PathLike]) -> Dataset:
    return unlabelled_images([images] if isinstance(images, str | os.PathLike) else images)


def _run(job: "_InferenceJob | GalleryJob") -> tuple[list[str], list[Tensor], list[str]]:
    (indices, *outputs), skipped = run_job(job, execution_of(job.source), lambda _: None)
    if skipped:
        log.warning(f"{len(skipped):,} unreadable images were left out: {some_of(skipped)}.")
    return [job.images.name(index) for index in indices.tolist()], outputs, skipped


@dataclass(frozen=True)
class _InferenceJob:
    source: ModelSource
    images: Dataset
    top: int | None
    """How many scores to keep of each image; None for embeddings."""

    def __call__(self, team: Team) -> tuple[list[Tensor], list[str]]:
        runner = model_runner(self.source, "embeddings" if self.top is None else "logits", team)
        own = [(batch.indices, *self._kept(output)) for output, batch in runner.outputs(self.images, "reading")]
        skipped = runner.skipped()
        if not (parts := [part for theirs in team.gather(own) for part in theirs]):
            raise BadInputError(f"Not an image that can be read: {some_of(skipped)}.")
        columns = [torch.cat(column) for column in zip(*parts, strict=True)]
        return [column[columns[0].argsort()] for column in columns], skipped

    def _kept(self, output: Tensor) -> tuple[Tensor, ...]:
        if self.top is None:
            return (output,)
        scores = output.softmax(1) if self.source.description.activation == "softmax" else output.sigmoid()
        # Ranked by the logits, since scores can saturate; and stably, so that ties go as in evaluation.
        labels = output.argsort(dim=1, descending=True, stable=True)[:, : self.top].clone()
        return scores.gather(1, labels), labels

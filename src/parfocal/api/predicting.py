"""`predict` and `embed`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from parfocal.api.results import EmbedResult, Prediction, PredictResult
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.files import check_writable, replacing, user_path
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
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
    trust_code: bool = False,
) -> PredictResult:
    """Label images, or all the images in folders. Each prediction also lists its `top` likeliest classes."""
    if top < 1:
        raise BadInputError(f"--top should be at least 1, not {top}.")
    source = find_model(model, overrides, trust_code=trust_code)
    if not (classes := source.description.classes):
        raise BadInputError(f"{source.name} has no classes to predict. Use `parfocal embed`, or train a head on it.")
    paths, (scores, labels), skipped = _run(source, images, min(top, len(classes)))
    predictions = []
    for path, own_scores, own_labels in zip(paths, scores.tolist(), labels.tolist(), strict=True):
        ranking = {classes[label]: score for label, score in zip(own_labels, own_scores, strict=True)}
        predictions.append(Prediction(path, classes[own_labels[0]], own_scores[0], ranking))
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
    paths, (embeddings,), skipped = _run(find_model(model, overrides, trust_code=trust_code), images, None)
    if target is not None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as temporary, temporary.open("wb") as file:
            np.savez(file, paths=np.array(paths), embeddings=embeddings.numpy())
    return EmbedResult(target, len(paths), embeddings.shape[1], skipped, paths, embeddings.numpy())


def _run(
    source: ModelSource, images: PathLike | Iterable[PathLike], top: int | None
) -> tuple[list[str], list[Tensor], list[str]]:
    dataset = unlabelled_images([images] if isinstance(images, str | os.PathLike) else images)
    (indices, *outputs), skipped = run_job(_InferenceJob(source, dataset, top), execution_of(source), lambda _: None)
    if skipped:
        log.warning(f"{len(skipped):,} unreadable images were left out: {some_of(skipped)}.")
    return [dataset.name(index) for index in indices.tolist()], outputs, skipped


@dataclass(frozen=True)
class _InferenceJob:
    source: ModelSource
    images: Dataset
    top: int | None
    """How many scores to keep of each image; None for embeddings."""

    def __call__(self, team: Team) -> tuple[list[Tensor], list[str]]:
        runner = model_runner(self.source, "embeddings" if self.top is None else "logits", team)
        own = [(batch.indices, *self._kept(output)) for output, batch in runner.outputs(self.images, "reading")]
        skipped = sorted(set().union(*team.gather(runner.feed.skipped)))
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

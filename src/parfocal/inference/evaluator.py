"""Scoring a finished model on labelled images, as its task does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np
from torch import Tensor

from parfocal.config.recipe import Recipe
from parfocal.core.contracts import Runner, Scores
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.core.metrics import Metrics
from parfocal.data.audit.duplicates import covers_all, digests_of
from parfocal.data.dataset import Dataset
from parfocal.data.splits.assignment import HELD_OUT, VAL
from parfocal.data.splits.reader import Reader
from parfocal.data.splits.sampling import sampled
from parfocal.data.splits.task_data import TaskData, task_data
from parfocal.inference.source import ModelSource
from parfocal.tasks import task_spec
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.lineage import seen_by
from parfocal.training.runs.record import RunRecord

R = TypeVar("R", bound=Recipe)


class Evaluator(ABC, Generic[R]):
    """The model may be another task's, whose embeddings are then scored."""

    output: ClassVar[str]
    """That of the model which is scored."""
    flip_test: bool = False
    """Whether an image's embedding is added to that of its mirror image."""

    def __init__(self, source: ModelSource) -> None:
        if self.output not in source.metadata.outputs:
            raise BadInputError(
                f"{source.name} gives no {self.output}, so it cannot be scored with task={source.settings.task}."
            )
        self.source, self.recipe = source, cast(R, source.settings)

    @abstractmethod
    def score(self, runner: Runner, images: Dataset, title: str) -> Scores: ...

    @property
    def metrics(self) -> Metrics:
        return task_spec(self.recipe.task).metrics

    @property
    def data(self) -> TaskData[R]:
        return task_data(self.recipe, self.source.metadata.preprocessing.size, self.source.lineage)

    def validation_sets(self) -> Mapping[str, Dataset]:
        """Those that `data.val` names or holds out."""
        source, recipe = self.source, self.recipe
        if recipe.data.val in ("auto", 0) or (isinstance(recipe.data.val, float) and recipe.data.train is None):
            raise BadInputError(f"{source.name} has no validation data of its own. Name some: parfocal eval MODEL DATA")
        if not isinstance(recipe.data.val, float):
            return self.given_sets()
        if not (held_out := self.data.open().val):
            raise BadInputError(f"No image of {recipe.data.train} was held out. Name some: parfocal eval MODEL DATA")
        _check_held_out(source, sampled(held_out, recipe.evaluate.samples, recipe.seed))
        return {name: self.matched(images) for name, images in held_out.items()}

    def given_sets(self) -> Mapping[str, Dataset]:
        opened = self.reader().validation()
        return {name: _unseen(self.source, self.matched(images)) for name, images in opened.items()}

    def reader(self) -> Reader:
        return self.data.reader()

    def matched(self, images: Dataset) -> Dataset:
        """With its labels in the order of the model's outputs."""
        return images

    def scores(self, runner: Runner, sets: Mapping[str, Dataset]) -> dict[str, Scores]:
        return {name: self.score(runner, images, "evaluating") for name, images in sets.items()}

    def temperature(self, outputs: Tensor, images: Dataset, record: RunRecord) -> float | None:
        """What to divide the head by, if its outputs become scores. The `images` are held out, and may be none."""
        return None

    def table(self, scores: Scores) -> Sequence[Sequence[str]]:
        """What `eval` prints above its summary, with a heading."""
        return ()

    def remark(self, scores: Scores) -> str:
        """What it prints below."""
        return ""


def evaluator_of(source: ModelSource) -> Evaluator[Any]:
    return task_spec(source.settings.task).evaluator(source)


def _unseen(source: ModelSource, images: Dataset) -> Dataset:
    """What the run itself scored of these images, or else those that it has not trained on."""
    data, run, lineage = source.settings.data, source.run, source.lineage
    if run is None or data.group is False:
        return images
    if (kept := lineage.kept(images)) is not images:
        return kept
    if (seen := seen_by(run)) is None or (lineage.is_of_first_release and images.fingerprint() in _fingerprints(run)):
        return images
    digests = digests_of(images) if len(seen.digests) else np.zeros(len(images), np.uint64)
    if covers_all(repeats := seen.among(images, digests), digests):
        log.warning(f"{source.name} was trained on {images.origin}, so these scores say little of new images.")
    elif repeats.any():
        log.warning(f"{source.name} was trained on {repeats.sum():,} of these images, so it is scored without them.")
        return images.subset(np.flatnonzero(~repeats))
    return images


def _fingerprints(run: RunFolder) -> list[str]:
    return [split.fingerprint for name, split in run.read_record().data.items() if name.startswith(VAL)]


def _check_held_out(source: ModelSource, opened: Mapping[str, Dataset]) -> None:
    data = source.settings.data
    if isinstance(data.val, float) and source.run is not None:
        held_out = RunRecord.read(source.run.record).data.get(HELD_OUT)
        if held_out is None or held_out.fingerprint != opened["val"].fingerprint():
            raise BadInputError(
                f"These are not the images that {source.name} held out, so it may have trained on them: the files "
                f"in {data.train}, data.val or data.group have changed. Name other images: parfocal eval MODEL DATA"
            )

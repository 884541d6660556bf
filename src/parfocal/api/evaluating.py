"""`eval`."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from parfocal.api.results import EvalResult
from parfocal.core.contracts import Scores
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.files import user_path
from parfocal.core.messages import log
from parfocal.core.patterns import is_inside
from parfocal.data.dataset import Dataset
from parfocal.data.identities import open_identity_splits, open_pairs
from parfocal.data.sources import find_splits
from parfocal.data.splits import Splits, open_splits, open_validation
from parfocal.deploy.opening import ModelSource, find_model
from parfocal.deploy.running import execution_of, model_runner
from parfocal.engine.builders.dino import open_knn_splits
from parfocal.engine.record import RunRecord
from parfocal.engine.selection import joined_metrics
from parfocal.execution.inference import BatchRunner
from parfocal.execution.launching import run_job
from parfocal.execution.team import Team
from parfocal.recipe.data import SYNTHETIC
from parfocal.recipe.draft import Draft, Overrides
from parfocal.tasks.classify.metrics import ClassifierScoring
from parfocal.tasks.dino.scoring import FeatureScoring
from parfocal.tasks.recognize.scoring import PairScoring, note_sorted_pairs


def eval(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
    *,
    trust_code: bool = False,
) -> EvalResult:
    """Score a run folder, an exported `.onnx` file or a hub model on labelled images.

    Without `data`, a run is scored on its own validation data. Labels are matched to the model's classes by name.
    A recognition model is scored on pairs, and a backbone by k-NN and a linear probe. The override `task=recognize` or
    `task=dino` scores the embeddings of any model in those ways.
    """
    source = find_model(model, overrides, trust_code=trust_code)
    if data is not None:
        source = _on_data(source, SYNTHETIC if data == SYNTHETIC else str(user_path(data).absolute()))
    if source.settings.task == "classify" and not source.description.classes:
        raise BadInputError(f"{source.name} has no classes, so it cannot be scored as a classifier.")
    job = _JOBS[source.settings.task](source)
    return run_job(job, execution_of(source), lambda _: job.datasets())


@dataclass(frozen=True)
class _EvaluationJob:
    source: ModelSource

    def datasets(self) -> dict[str, Dataset]:
        source, data = self.source, self.source.settings.data
        size = source.description.preprocessing.size
        _check_has_data(source)
        opened = (
            open_splits(data, source.settings.seed, size).val
            if isinstance(data.val, float)
            else open_validation(data, size)
        )
        if not opened:
            raise BadInputError(f"No image of {data.train} was held out. Name some data: parfocal eval MODEL DATA")
        _check_held_out(source, opened)
        namings = [source.description.classes, *source.other_class_names]
        return {
            name: images.relabelled(max(namings, key=lambda names: len({*names} & {*images.classes})), source.name)
            for name, images in opened.items()
        }

    def __call__(self, team: Team) -> EvalResult:
        datasets, described = self.datasets(), self.source.description
        runner = model_runner(self.source, "logits", team)
        scoring = ClassifierScoring(described.classes, self.source.settings.evaluate.top_k, described.activation)
        return _result({name: scoring(runner, images, "evaluating") for name, images in datasets.items()}, runner)


@dataclass(frozen=True)
class _ProbingJob:
    source: ModelSource

    def datasets(self) -> tuple[Splits, dict[str, FeatureScoring]]:
        settings = self.source.settings
        if settings.data.val in ("auto", 0):
            raise BadInputError(
                f"k-NN accuracy needs labels, and {self.source.name} has no labelled validation data of its own. "
                "Name images in class folders: parfocal eval MODEL DATA"
            )
        return open_knn_splits(settings, self.source.description.preprocessing.size)

    def __call__(self, team: Team) -> EvalResult:
        (splits, scorings), runner = self.datasets(), model_runner(self.source, "embeddings", team)
        scores = {}
        for name, scoring in scorings.items():
            if scoring.gallery is None:
                log.info(
                    f"A linear probe for {name} needs other images to be fitted on. Name them in dino.knn.gallery."
                )
            scores[name] = replace(scoring, probe_seed=self.source.settings.seed)(
                runner, splits.val[name], "evaluating"
            )
        return _result(scores, runner)


@dataclass(frozen=True)
class _VerificationJob:
    source: ModelSource

    def datasets(self) -> Mapping[str, Dataset]:
        source, size = self.source, self.source.description.preprocessing.size
        _check_has_data(source)
        if isinstance(source.settings.data.val, float):
            _check_held_out(source, held_out := open_identity_splits(source.settings, size).val)
            return held_out
        opened = open_pairs(source.settings, size)
        for images in opened.values():
            note_sorted_pairs(images)
        return opened

    def __call__(self, team: Team) -> EvalResult:
        datasets, runner = self.datasets(), model_runner(self.source, "embeddings", team)
        scoring = PairScoring(self.source.settings.recognize.verification.far, self.source.flip_test)
        return _result({name: scoring(runner, images, "evaluating") for name, images in datasets.items()}, runner)


_JOBS: dict[str, type[_EvaluationJob | _VerificationJob | _ProbingJob]] = {
    "classify": _EvaluationJob,
    "recognize": _VerificationJob,
    "dino": _ProbingJob,
}


def _on_data(source: ModelSource, where: str) -> ModelSource:
    """The run's roots and gallery belong to its own data, so other data gets only those that the user gives now."""
    settings = source.settings
    train, val = find_splits(Path(where))
    if str(val or train) == settings.data.val:
        return source
    if str(val or train) == settings.data.train and settings.task != "dino":
        log.warning(f"{source.name} was trained on {where}, so these scores say little of new images.")
    draft = Draft(settings.as_tree())
    paths: dict[str, object] = {"data.root": None, "data.train": str(train) if val is not None else None}
    paths |= {"dino": {"dino.knn.gallery": None}, "recognize": {"recognize.verification.root": None}}.get(
        settings.task, {}
    )
    draft.override(
        {key: value for key, value in paths.items() if not any(is_inside(key, given) for given in source.given)}
    )
    draft.override({"data.val": {"val": where}})
    return replace(source, settings=draft.validated())


def _check_has_data(source: ModelSource) -> None:
    data = source.settings.data
    if data.val in ("auto", 0) or (isinstance(data.val, float) and data.train is None):
        raise BadInputError(f"{source.name} has no validation data of its own. Name some: parfocal eval MODEL DATA")


def _check_held_out(source: ModelSource, opened: Mapping[str, Dataset]) -> None:
    data = source.settings.data
    if isinstance(data.val, float) and source.run is not None:
        held_out = RunRecord.read(source.run.record).data.get("data.val.val")
        if held_out is None or held_out.fingerprint != opened["val"].fingerprint():
            raise BadInputError(
                f"These are not the images that {source.name} held out, so it may have trained on them: the files "
                f"in {data.train}, the seed or data.val have changed. Name other images: parfocal eval MODEL DATA"
            )


def _result(scores: dict[str, Scores], runner: BatchRunner) -> EvalResult:
    if skipped := runner.skipped():
        log.warning(f"{len(skipped):,} unreadable images were left out: {some_of(skipped)}.")
    first = next(iter(scores.values()))
    loss = first.loss if first.loss is not None and math.isfinite(first.loss) else None
    details = dict(first.details)
    return EvalResult(joined_metrics(scores), first.samples, skipped, loss, details.pop("per_class", {}), details)

"""`eval`."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

from parfocal.api.results import EvalResult
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log
from parfocal.data.dataset import Dataset
from parfocal.data.splits import open_splits, open_validation
from parfocal.deploy.opening import ModelSource, find_model
from parfocal.deploy.running import execution_of, model_runner
from parfocal.engine.selection import joined_metrics
from parfocal.execution.launching import run_job
from parfocal.execution.team import Team
from parfocal.recipe.data import SYNTHETIC
from parfocal.recipe.draft import Overrides
from parfocal.tasks.classify.metrics import ClassifierScoring


def eval(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
    *,
    trust_code: bool = False,
) -> EvalResult:
    """Score a run folder, an exported `.onnx` file or a hub model on labelled images.

    Without `data`, a run is scored on its own validation data. Labels are matched to the model's classes by name.
    """
    source = find_model(model, overrides, trust_code=trust_code)
    if data is not None:
        where = SYNTHETIC if data == SYNTHETIC else str(Path(data).expanduser().absolute())
        source = replace(source, settings=source.settings.changed(data={"val": {"val": where}}))
    job = _EvaluationJob(source)
    return run_job(job, execution_of(source), lambda _: job.datasets())


@dataclass(frozen=True)
class _EvaluationJob:
    source: ModelSource

    def datasets(self) -> dict[str, Dataset]:
        source, data = self.source, self.source.settings.data
        size = source.description.preprocessing.size
        if data.val in ("auto", 0) or (isinstance(data.val, float) and data.train is None):
            raise BadInputError(f"{source.name} has no validation data of its own. Name some: parfocal eval MODEL DATA")
        opened = (
            open_splits(data, source.settings.seed, size).val
            if isinstance(data.val, float)
            else open_validation(data, size)
        )
        if not opened:
            raise BadInputError(f"No image of {data.train} was held out. Name some data: parfocal eval MODEL DATA")
        namings = [source.description.classes, *source.other_class_names]
        return {
            name: images.relabelled(max(namings, key=lambda names: len({*names} & {*images.classes})), source.name)
            for name, images in opened.items()
        }

    def __call__(self, team: Team) -> EvalResult:
        datasets, described = self.datasets(), self.source.description
        runner = model_runner(self.source, "logits", team)
        scoring = ClassifierScoring(described.classes, self.source.settings.evaluate.top_k, described.activation)
        scores = {name: scoring(runner, images, "evaluating") for name, images in datasets.items()}
        if skipped := sorted(set().union(*team.gather(runner.feed.skipped))):
            log.warning(f"{len(skipped):,} unreadable images were left out: {some_of(skipped)}.")
        first = next(iter(scores.values()))
        loss = first.loss if first.loss is not None and math.isfinite(first.loss) else None
        return EvalResult(joined_metrics(scores), first.samples, skipped, loss, first.details["per_class"])

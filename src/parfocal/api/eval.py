"""`eval`."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from parfocal.api.models import model_from
from parfocal.api.provide import named, provide
from parfocal.api.results import EvalResult
from parfocal.config.draft import Draft, Overrides
from parfocal.config.paths import root_keys
from parfocal.config.sections.data import SYNTHETIC
from parfocal.core.errors import some_of
from parfocal.core.in_memory import is_in_memory
from parfocal.core.io.files import user_path
from parfocal.core.messages import log, quiet
from parfocal.core.patterns import is_inside
from parfocal.data.readers import find_splits
from parfocal.data.splits.reader import scored_path
from parfocal.distributed.launcher import run_job
from parfocal.distributed.process_group import ProcessGroup
from parfocal.inference.evaluator import Evaluator, evaluator_of
from parfocal.inference.runner import execution_of, model_runner
from parfocal.inference.source import ModelSource
from parfocal.training.best_model import joined_metrics


def eval(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str] | Dataset[Any] | None = None,
    overrides: Overrides = (),
    *,
    trust_code: bool = False,
) -> EvalResult:
    """Score a run folder, an exported `.onnx` file or a hub model on labelled images.

    Without `data`, a run is scored on its own validation data. Labels are matched to the model's classes by name.
    A recognition model is scored on pairs, and a backbone by k-NN and a linear probe. The override `task=recognize` or
    `task=dino` scores the embeddings of any model in those ways.
    """
    source = model_from(model, named(overrides), trust_code=trust_code)
    if isinstance(data, str | os.PathLike):
        source = _on_data(source, str(data if data == SYNTHETIC or is_in_memory(data) else user_path(data).absolute()))
    elif data is not None:
        source = _on_data(source, provide(data))
    evaluator = evaluator_of(source)
    return run_job(partial(_evaluate, evaluator), execution_of(source), lambda _: evaluator.validation_sets())


def _evaluate(evaluator: Evaluator[Any], process_group: ProcessGroup) -> EvalResult:
    runner = model_runner(evaluator.source, evaluator.output, process_group)
    scores = evaluator.scores(runner, evaluator.validation_sets())
    if skipped := runner.skipped():
        log.warning(f"{len(skipped):,} unreadable images were left out: {some_of(skipped)}.")
    first = next(iter(scores.values()))
    details = dict(first.details)
    return EvalResult(
        joined_metrics(scores),
        first.samples,
        skipped,
        first.finite_loss,
        details.pop("per_class", {}),
        details,
        evaluator.metrics,
        evaluator.table(first),
        evaluator.remark(first),
    )


def _on_data(source: ModelSource, where: str) -> ModelSource:
    """The run's roots and gallery belong to its own data, so other data gets only those that the user gives now."""
    settings = source.settings
    data = settings.data if "data.root" in source.given else settings.data.model_copy(update={"root": None})
    with quiet():
        train, val, test = find_splits(Path(where), data, needs_labels=False)
    scored = scored_path(where, "val", data)
    if str(scored) == settings.data.val:
        return source
    draft = Draft(settings.as_tree())
    paths: dict[str, object] = dict.fromkeys(root_keys(settings.task))
    paths["data.train"] = str(train) if val or test else None
    draft.override(
        {key: value for key, value in paths.items() if not any(is_inside(key, given) for given in source.given)}
    )
    draft.override({"data.val": {"val": where}, "data.test": False})
    return replace(source, settings=draft.validated())

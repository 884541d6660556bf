"""All that makes a task. Each part has a base class in the layer that uses it, with the usual behaviour."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parfocal.config.recipe import Recipe
    from parfocal.core.metrics import Metrics
    from parfocal.data.splits.task_data import TaskData
    from parfocal.inference.evaluator import Evaluator
    from parfocal.models.metadata import ModelMetadata
    from parfocal.reports.task_report import TaskReport
    from parfocal.semi_supervised.teacher import Teacher
    from parfocal.training.setup.request import BuildRequest, BuiltTask


@dataclass(frozen=True)
class TaskSpec:
    title: str
    """What to call its model, as in "an image classifier"."""
    recipe: type[Recipe]
    """With a section of the task's name, and the task's defaults for the others."""
    data: type[TaskData[Any]]
    """How its images are read and split."""
    build: Callable[[BuildRequest[Any]], BuiltTask]
    """From a recipe to the network and the `Task` that trains it."""
    metadata: type[ModelMetadata]
    """What its trained model needs beside the weights, what that model gives, and its predictor."""
    metrics: Metrics
    evaluator: type[Evaluator[Any]]
    report: type[TaskReport]
    claim: Callable[[Recipe], str | None] | None = None
    """For a recipe that names no task: why its data is for this one, if it is."""
    trial: Callable[[Path], tuple[str, dict[str, Any]]] | None = None
    """For `doctor`: a source and the overrides of a small run that downloads nothing. It may write into the folder."""
    use: str = "predict {run} IMAGE_OR_FOLDER"
    """The command that a finished run suggests."""
    teacher: type[Teacher] | None = None
    """For a task that reads `data.unlabelled`: how its model labels images."""

"""`run.json`: what a run is, where it stands, and what it was made with."""

import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.files import read_text, read_versioned_json, write_json
from parfocal.core.metrics import Metric, Metrics, metric_named
from parfocal.core.system.processes import usable_cores
from parfocal.data.audit.wrong_labels import Suspect
from parfocal.data.dataset import Dataset
from parfocal.data.splits.assignment import TEST, TRAIN, VAL
from parfocal.data.splits.sets import Splits
from parfocal.data.splits.unlabelled import UNLABELLED
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.distributed.process_group import ProcessGroup
from parfocal.layout.devices import device_name
from parfocal.tasks import DEFAULT_TASK, task_spec
from parfocal.training.estimate.learning_curve import LearningCurve
from parfocal.training.estimate.measurement import Estimate, Measurement
from parfocal.training.runs.search_record import SearchRecord
from parfocal.training.runs.teaching_record import TeachingRecord
from parfocal.version import __version__

RUN_VERSION = 2
"""A run of version 1 has no `splits.npz`: its seed drew its hold-out. It stays at that version when it is resumed."""
Status = Literal["running", "interrupted", "failed", "stopped", "finished"]


class BestModel(BaseModel):
    """Which weights `model.safetensors` holds, and how they scored."""

    step: int
    weights: str
    chosen_by: str | None = None
    """The validation metric that they were best at; None for the last weights of a run without validation."""
    metrics: dict[str, float] = Field(default_factory=dict)
    loss: float | None = None
    per_class: dict[str, dict[str, float]] = Field(default_factory=dict)
    threshold: float | None = None


class TestScores(BaseModel):
    """The scores of some weights on the test split."""

    step: int
    weights: str
    metrics: dict[str, float]
    measurement: Measurement | None
    """Of the run's metric. None if the test images repeat those that made the model."""


class SplitRecord(BaseModel):
    samples: int
    fingerprint: str


class RunRecord(BaseModel):
    version: int = RUN_VERSION
    status: Status = "running"
    steps: int = 0
    total_steps: int
    model: BestModel | None = None
    estimate: Estimate | None = None
    no_estimate: str = ""
    """Why there is none."""
    test: TestScores | None = None
    search: SearchRecord | None = None
    teaching: TeachingRecord | None = None
    head: dict[str, float] = Field(default_factory=dict)
    """What cross-validating the fitted head found, beside its scores."""
    head_per_class: dict[str, dict[str, float]] = Field(default_factory=dict)
    learning_curve: LearningCurve | None = None
    suspects: list[Suspect] | None = None
    """Among the training images, by the features that the head was fitted on."""
    metrics: dict[str, Metric] = Field(default_factory=dict)
    """What the trained task says of its metrics, beyond its `TaskSpec`."""
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    data: dict[str, SplitRecord]
    teacher: str | None = None
    """The fingerprint of the model that the run learns from. Runs of the first release have none."""
    skipped: list[str] = Field(default_factory=list)
    environment: dict[str, Any]
    requested: dict[str, Any]
    """The recipe before its `auto`s were resolved, so that a resume can tell the same request from another."""

    @property
    def task(self) -> str:
        return str(self.requested.get("task", DEFAULT_TASK))

    @property
    def all_metrics(self) -> Metrics:
        return {**task_spec(self.task).metrics, **self.metrics}

    @property
    def metric(self) -> Metric:
        """The one that the estimate is of."""
        return metric_named(self.all_metrics, self.estimate.metric if self.estimate else "")

    @property
    def current_test(self) -> TestScores | None:
        """A run that went on may have another model by now."""
        model, test = self.model, self.test
        return test if model and test and (test.step, test.weights) == (model.step, model.weights) else None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_versioned_json(read_text(path), path, RUN_VERSION))
        except ValidationError as error:
            raise BadInputError(f"{path} is damaged: {first_line(error)}") from error

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump())


def named_sets(splits: Splits) -> dict[str, Dataset]:
    named = {TRAIN: splits.train} | {VAL + name: images for name, images in splits.val.items()}
    named |= {} if splits.test is None else {TEST: splits.test}
    named |= {} if splits.unlabelled is None else {UNLABELLED: splits.unlabelled}
    return named | {f"the gallery of {name}": images for name, images in splits.galleries.items()}


def describe_splits(splits: Splits) -> dict[str, SplitRecord]:
    sets = named_sets(splits)
    return {key: SplitRecord(samples=len(images), fingerprint=images.fingerprint()) for key, images in sets.items()}


def describe_environment(process_group: ProcessGroup) -> dict[str, Any]:
    packages = {name: metadata.version(name) for name in ("torch", "torchvision", "timm", "numpy", "pillow")}
    return {
        "packages": {"parfocal": __version__, "python": platform.python_version(), **packages},
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "cores": usable_cores(),
            "device": device_name(process_group.device),
            "processes": process_group.size,
        },
        "git": _git_state(),
    }


def git(*arguments: str) -> str | None:
    """What git says in the user's working folder, if that is a repository."""
    try:
        done = subprocess.run(["git", "--no-optional-locks", *arguments], capture_output=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="surrogateescape")


def _git_state() -> dict[str, object] | None:
    commit = git("rev-parse", "HEAD")
    return None if commit is None else {"commit": commit.strip(), "dirty": bool(git("status", "--porcelain", "-uno"))}

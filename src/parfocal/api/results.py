"""What the commands return. With `--json`, the command line prints the same fields."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parfocal.core.metrics import Metrics
from parfocal.training.estimate.measurement import Estimate
from parfocal.training.runs.teaching_record import TeachingRecord

if TYPE_CHECKING:
    from parfocal.alignment.job import AlignResult
    from parfocal.exports.int8.job import QuantizeResult


@dataclass(frozen=True)
class TrainResult:
    run: Path
    steps: int
    metrics: dict[str, float]
    """Those of `model.safetensors` on the validation data, which picked it. Further sets appear as `set/metric`."""
    skipped: list[str]
    """Images that could not be read."""
    status: str
    """`finished`, or `stopped` by `train.stop_at`."""
    best_step: int
    weights: str
    """Whether `model.safetensors` holds the `raw` weights, the `ema`, the `teacher` or the `untaught` student."""
    estimate: Estimate | None = field(default=None, kw_only=True)
    """What to expect on new data. None if no image is left that could tell."""
    no_estimate: str = field(default="", kw_only=True)
    """Why there is none."""
    test: dict[str, float] | None = field(default=None, kw_only=True)
    """The metrics on the test split, if the run has one and has finished."""
    teaching: TeachingRecord | None = field(default=None, kw_only=True)
    """With `data.unlabelled`: the teacher, the student and the student alone, and the images to label next."""
    exports: list["ExportResult"] = field(default_factory=list, kw_only=True)
    """Those that the recipe's `export` asks for."""
    report: Path | None = field(default=None, kw_only=True)
    """None if `log.report` is off, or it could not be written."""
    metric_info: Metrics = field(default_factory=dict, kw_only=True, repr=False)
    """The direction and unit of each metric."""
    metric: str = field(default="", kw_only=True)
    """The name of the one that picked the model."""
    task: str = field(default="", kw_only=True)


@dataclass(frozen=True)
class DryRunResult:
    recipe: dict[str, Any]
    steps: int
    parameters: int
    macs: int
    """Multiply-adds of one image's forward pass."""
    classes: int
    class_names: list[str]
    samples: dict[str, int]
    layout: str


@dataclass(frozen=True)
class EvalResult:
    metrics: dict[str, float]
    samples: int
    """Images scored in the first set."""
    skipped: list[str]
    loss: float | None
    per_class: dict[str, dict[str, float]]
    details: dict[str, Any]
    """For pairs: their number, the folds' `deviation`, the best `threshold` as a cosine, and the `roc`."""
    metric_info: Metrics = field(repr=False)
    table: Sequence[Sequence[str]] = field(repr=False)
    remark: str = field(repr=False)
    """With `table`, the task's own part of the text for people."""


@dataclass(frozen=True)
class ExportResult:
    path: Path
    opset: int | None
    """Of an ONNX file."""
    max_abs_error: float
    """Against PyTorch, over both outputs at batch 1, 2 and 7."""
    target: str = "onnxruntime"
    verified_in: str | None = "onnxruntime"
    """The runtime that ran the file."""


@dataclass(frozen=True)
class DemoResult(TrainResult):
    export: ExportResult
    sample: Path
    """A held-out image to try `predict` on."""
    alignment: "AlignResult" = field(kw_only=True)
    """Of two processes."""
    quantization: "QuantizeResult" = field(kw_only=True)

    @property
    def has_failed(self) -> bool:
        return not self.alignment.aligned

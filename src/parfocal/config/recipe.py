"""The recipe, and its sections that belong to no one part of the engine."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, create_model, model_validator

from parfocal.config.sections.augment import Augment
from parfocal.config.sections.data import Data
from parfocal.config.sections.execution import Execution
from parfocal.config.sections.fields import (
    Auto,
    ClockTime,
    Code,
    Count,
    Duration,
    FileSize,
    Interval,
    Natural,
    NonNegative,
    Patterns,
    Positive,
    Section,
    Several,
    Text,
    autos,
)
from parfocal.config.sections.optimization import Ema, Optimizer, Schedule, WeightDecaySchedule
from parfocal.config.sections.quantization import Quantization
from parfocal.config.sections.unlabelled import Unlabelled
from parfocal.config.task_keys import without_other_sections
from parfocal.core.callables import names_code
from parfocal.tasks import DEFAULT_TASK, task_spec, usable_tasks

RECIPE_VERSION = 1
LENGTH_KEYS = ("epochs", "steps", "budget")
"""Of `train`. Each stands in the place of the others."""


class Init(Section):
    match: Patterns
    """The parameters that the rule covers."""
    mean: float = 0.0
    """They are drawn from a normal distribution with this mean."""
    std: NonNegative
    """And this deviation."""


class Model(Section):
    name: Text = "auto"
    """Any timm model, one of our own (`iresnet50`, …), or `package.module:callable`. `auto` is the network that
    `pretrained` names. Otherwise `classify` and `regress` choose it on the training images, and for the other tasks
    it is `resnet18`, or `vit_small_patch16_224` for DINO."""
    pretrained: bool | Text = "auto"
    """`auto` (if the model has weights, except for DINO), true, false, a weights file, a run folder, a URL, or
    `hf-hub:OWNER/NAME`."""
    prefix: str = ""
    """Load only the weights whose names start with this, and take it off."""
    new_head: Auto | bool = "auto"
    """Start the head anew. `auto` keeps a pretrained head only if its classes fit the data."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments of the constructor, which also gets the class count, and the size where it needs one."""
    init: Several[Init] = ()
    """First values by name, in the place of the network's own. Starting weights are loaded over them."""
    freeze: Patterns = ()
    """Parameters that are not trained; `backbone` is all but a classifier's head. A frozen BatchNorm keeps its
    statistics too."""
    max_latency: ClockTime | None = None
    """The most that the exported file may take for one image on this machine's CPU, such as `10 ms`."""
    max_size: FileSize | None = None
    """The largest that the exported float file may be, such as `5 MB`."""


class EarlyStopping(Section):
    SHORT_FORMS = ({"type": "number"}, {"type": "null"})

    patience: Count | None = None
    """Stop after this many evaluations in a row without a gain. A bare number for `early_stopping` sets it."""
    min_gain: NonNegative = 0.0
    """What a gain must exceed."""

    @model_validator(mode="before")
    @classmethod
    def _from_patience(cls, value: Any) -> Any:
        return {"patience": value} if value is None or type(value) is int else value


class Train(Section):
    epochs: Positive | None = None
    """The length of the run in epochs, which may be a fraction. Default: 10, or 100 for DINO. Fine-tuning gets at
    least 50 steps, and a frozen backbone that `model.name=auto` has chosen gets none."""
    steps: Natural | None = None
    """Or its length in steps. An override of one of the three replaces the others."""
    budget: ClockTime | None = None
    """Or the time that the whole command may take, such as `5 min`. It is turned once into a network, a size and
    `steps`."""
    batch_size: Auto | Count = "auto"
    """Samples per optimizer step, over all devices and micro-batches. `auto` is 64, or 32 to fine-tune on up to 5,000
    images."""
    norm_batch: Auto | Count = "auto"
    """Samples that share BatchNorm statistics. `auto` is the whole batch; of one above 256, its largest divisor from 8
    to 256."""
    masks: Auto | Literal["table", "hash"] = "auto"
    """Where dropout's masks come from: stretches of one `table` of coins, or a `hash` for each value, which is slower.
    `auto` is `table`, and `hash` in a run that began with 0.1.0."""
    epoch_size: Positive | None = None
    """What counts as an epoch: up to 1, a fraction of the data; above, a number of samples. Default: all of it."""
    epoch_rounding: Literal["ceil", "floor"] = "ceil"
    """How an epoch is rounded to whole steps: `ceil` or `floor`. No sample is dropped either way."""
    stop_at: Duration | None = None
    """End the run here without changing its schedules. `--resume` can go on from there."""
    early_stopping: EarlyStopping = EarlyStopping()

    @property
    def batch(self) -> int:
        """`batch_size` as a number."""
        return 64 if self.batch_size == "auto" else self.batch_size

    @property
    def is_of_first_release(self) -> bool:
        """Of a resolved recipe: whether its run began with 0.1.0, which alone leaves `masks` open."""
        return self.masks == "auto"

    @property
    def has_length(self) -> bool:
        return any(getattr(self, key) is not None for key in LENGTH_KEYS)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(given := [key for key in LENGTH_KEYS if getattr(self, key) is not None]) > 1:
            raise ValueError(f"give `{given[0]}` or `{given[1]}`, not both")
        if self.norm_batch != "auto" and self.batch % self.norm_batch:
            nearest = max(1, round(self.batch / self.norm_batch)) * self.norm_batch
            raise ValueError(
                f"norm_batch ({self.norm_batch}) must divide batch_size ({self.batch}); "
                f"try train.batch_size={nearest} or train.norm_batch=auto"
            )
        return self


class Evaluate(Section):
    every: Duration = "1 epoch"
    """The time between evaluations; 0 evaluates only at the end."""
    at_start: Auto | bool = "auto"
    """Evaluate before step 0. `auto`: if the head was fitted or calibrated, and for recognition and DINO."""
    samples: Positive | None = None
    """While training, score only this many images of each set, or up to 1 this fraction: always the same."""
    top_k: Several[Count] = (1, 5)
    """The top-k accuracies to report. Top-1 always is."""
    metric: Text = "top1"
    """The metric that picks the best weights: any that the task reports."""
    calibrate: Auto | bool = "auto"
    """After training, make a classifier's scores match its accuracy, and store what tells an unknown image. `auto` is
    true for a new run."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Cross-validate: train once more for each of so many grouped, stratified folds, without it, and score on it.
    That gives the estimate, and the run's own model learns from all images."""
    fold: Count | None = None
    """Be the run that leaves out this one of the folds, from 1. `folds` sets it for the runs that it starts."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.fold or 0) > (self.folds or 0):
            raise ValueError(f"fold is {self.fold}, so `folds` must be at least that")
        return self


class Checkpoint(Section):
    every: Interval = "10 min"
    """The time between checkpoints: steps, `2 epochs` or `10 min`. There is always one at the end."""
    keep: Count | Literal["all"] = 2
    """How many of the newest to keep, or `all`."""


REPORTED_IMAGES = 2000
"""The most that a report runs the model on, unless it is told otherwise."""


class Log(Section):
    every: Duration = 10
    """The time between lines of `metrics.jsonl`, each with the means since the last. Step 1 is logged too."""
    tensorboard: bool = True
    """Write TensorBoard events too."""
    mlflow: bool | Text = False
    """Log to MLflow too, in the experiment of this name; `true` is `parfocal`. `MLFLOW_TRACKING_URI` says where."""
    wandb: bool | Text = False
    """Log to Weights & Biases too, in the project of this name; `true` is `parfocal`."""
    report: bool = True
    """Write `report.html` when the run ends, and again after `parfocal quantize`."""
    git_diff: bool = False
    """Save the working folder's uncommitted changes in the run, as `git.diff`."""


class Export(Section):
    formats: Several[Literal["onnx", "pt2"]] = ()
    """Export the run's model in these formats when training ends: `onnx`, `pt2`."""
    opset: Annotated[int, Field(ge=11)] | None = None
    """The ONNX opset. Default: that of `parfocal export`."""


class Recipe(Section):
    """A Parfocal recipe. Every key has a default."""

    # Each task derives its own from this, with a section of its name.
    DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    """The task's, for the shared sections."""
    DEFAULT_NETWORK: ClassVar[str] = "resnet18"
    DEFAULT_EPOCHS: ClassVar[int] = 10
    STARTS_PRETRAINED: ClassVar[bool] = True
    READS: ClassVar[Collection[str]] = ()
    """Those of `task_keys.OPTIONAL_KEYS` that act on the task. The others are refused."""
    INSTEAD: ClassVar[Mapping[str, str]] = {}
    """For a key that is refused, the one to use."""
    DATA_ROOTS: ClassVar[Sequence[str]] = ()
    """The task's keys that hold a path that goes with one data set."""
    MODEL_PATHS: ClassVar[Sequence[str]] = ()
    """Its keys that hold the path of a model."""
    SECTION_ACTS_ON_TRAINED: ClassVar[bool] = False
    """Whether its section bears on `eval` and `predict` too."""

    version: Annotated[int, Field(ge=1, le=RECIPE_VERSION)] = RECIPE_VERSION
    """The recipe format."""
    task: Text = DEFAULT_TASK
    """`classify`, `regress`, `recognize`, `dino`, or one that a package adds. Each has its own section, and may change
    other defaults. Left out, it is `regress` where the labels are fractions."""
    custom_task: Several[Code] = ()
    """Your own tasks, as `package.module:callable`. Each gets the task so far, and returns the one to train."""
    seed: Natural = 0
    """Every random choice follows from it."""
    model: Model = Model()
    data: Data = Data()
    unlabelled: Unlabelled = Unlabelled()
    augment: Augment = Augment()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    weight_decay_schedule: WeightDecaySchedule = WeightDecaySchedule()
    ema: Ema = Ema()
    evaluate: Evaluate = Evaluate()
    checkpoint: Checkpoint = Checkpoint()
    log: Log = Log()
    export: Export = Export()
    execution: Execution = Execution()
    quantization: Quantization | None = None
    """Absent for a float model. In `train`, it means quantization-aware training."""

    @model_validator(mode="after")
    def _budget_can_be_kept(self) -> Self:
        if self.train.budget and (self.evaluate.folds or self.quantization is not None):
            other = "evaluate.folds" if self.evaluate.folds else "quantization-aware training"
            raise ValueError(f"train.budget cannot plan for {other}. Set train.epochs in its place")
        return self

    @staticmethod
    def of(tree: Mapping[str, Any]) -> "Recipe":
        """As its task's class. Another task's section may be there, if it sets nothing."""
        kind = recipe_class(tree.get("task"))
        return kind.model_validate(without_other_sections(tree, kind))

    def changed(self, **sections: Mapping[str, Any]) -> Self:
        """A validated copy with some keys of some sections replaced."""
        tree = self.as_tree()
        return self.model_validate(tree | {name: tree.get(name, {}) | keys for name, keys in sections.items()})

    def with_task_autos(self) -> Self:
        """With each `auto` replaced that the task decides in its own way, before any image is read."""
        return self.changed(data=autos(self.data, multi_label=False))

    def teachers(self) -> Sequence[str]:
        """The models that the run learns from, beside its starting weights."""
        return ()

    def source_models(self) -> list[str]:
        """All that the run starts or learns from, and that may have seen some of its images."""
        named = self.model.pretrained, *self.teachers(), self.unlabelled.teachers_weights
        return [name for name in named if isinstance(name, str)]

    def as_tree(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"quantization"} if self.quantization is None else None)

    def named_code(self) -> dict[str, str]:
        """Each key that names a `package.module:callable`, with its value."""
        named = {
            "model.name": self.model.name,
            **{f"custom_task.{place}": name for place, name in enumerate(self.custom_task)},
            **{f"augment.custom.{place}.name": custom.name for place, custom in enumerate(self.augment.custom)},
            "optimizer.name": self.optimizer.name,
            **self.unlabelled.named_code(),
        }
        return {key: value for key, value in named.items() if names_code(value)}


def recipe_class(task: object) -> type[Recipe]:
    return task_spec(DEFAULT_TASK if task is None else str(task)).recipe


@cache
def whole_schema() -> type[Recipe]:
    """With the sections of all tasks, for editors, the manual and suggestions."""
    fields = {name: recipe_class(name).model_fields.get(name) for name in usable_tasks()}
    sections: dict[str, Any] = {name: (field.annotation, field) for name, field in fields.items() if field}
    sections["task"] = Literal[tuple(fields)], Recipe.model_fields["task"]
    return create_model("Recipe", __base__=Recipe, __doc__=Recipe.__doc__, **sections)

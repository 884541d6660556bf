"""What a task, the executor and the loop know of each other.

A task owns the mathematics and never asks how it is laid out. The executor owns the layout and names no task.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Generic, Literal, Protocol, Self

import torch
from PIL.Image import Image
from torch import Tensor, nn
from typing_extensions import TypeVar

from parfocal.core.metrics import Metrics
from parfocal.core.system.transfers import upload

Tensors = Tensor | Mapping[str, Tensor]
"""What a pass takes or gives: one tensor, or several by name. Each has a row for each view of each sample."""

T = TypeVar("T")
Input = TypeVar("Input", bound=Tensors, default=Any)
Output = TypeVar("Output", bound=Tensors, default=Any)

TRAINED = "raw"
"""The name of the weights that the optimizer moves, beside those of the EMA models."""
CENTERS = "class_centers"
"""The name of a task's `centers` among the trained weights."""


def call_network(network: Callable[..., Any], inputs: Tensors) -> Any:
    return network(**inputs) if isinstance(inputs, Mapping) else network(inputs)


def all_tensors(tensors: Tensors) -> list[Tensor]:
    return list(tensors.values()) if isinstance(tensors, Mapping) else [tensors]


def first_tensor(tensors: Tensors) -> Tensor:
    """The images among a pass's inputs, and what evaluation reads of its outputs."""
    return all_tensors(tensors)[0]


def map_tensors(change: Callable[[Tensor], Tensor], tensors: Tensors) -> Tensors:
    return (
        {name: change(tensor) for name, tensor in tensors.items()} if isinstance(tensors, Mapping) else change(tensors)
    )


def floats_as(dtype: torch.dtype, tensors: Tensors) -> Tensors:
    """Masks and indices keep their types."""
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tensors)


@dataclass(frozen=True)
class Batch:
    """Consecutive samples of one step, or of one pass over a data set."""

    images: tuple[Tensor, ...]
    """uint8, (samples, channels, height, width), one tensor per view. Empty on later pipeline stages."""
    labels: Tensor
    """In training, the samples' rows of `Task.train_targets`, of any type and shape. Else their classes."""
    indices: Tensor
    """int64, (samples,): which images of the data set these are. Stays on the CPU."""
    step: int = 0
    first_row: int = 0
    """The place of the first sample among the `batch_size` samples of the step."""
    skipped: tuple[str, ...] = ()
    """Images that could not be read."""

    def __len__(self) -> int:
        return len(self.labels)

    def local(self, rows: range) -> slice:
        """Where the step's `rows` lie in this batch's tensors."""
        return slice(rows.start - self.first_row, rows.stop - self.first_row)

    def pin_memory(self) -> Self:
        return replace(self, images=tuple(view.pin_memory() for view in self.images), labels=self.labels.pin_memory())

    def to(self, device: torch.device) -> Self:
        images = tuple(upload(view, device) for view in self.images)
        return replace(self, images=images, labels=upload(self.labels, device))


@dataclass(frozen=True)
class Pass:
    """One call of a network in a step. Its input stacks `views` views of the samples, view after view."""

    weights: str = TRAINED
    views: int = 1
    first_view: int = 0

    @property
    def is_trained(self) -> bool:
        return self.weights == TRAINED


@dataclass(frozen=True)
class EmaModel:
    """A copy of the trained network that moves toward it after each step: a weight average, or a teacher."""

    decay: Callable[[int], float]
    """The share of its own weights that the EMA model keeps at a step."""
    buffers: Literal["average", "copy", "own"] = "average"
    """`own`: its BatchNorm statistics come from its own passes."""
    training_modules: Sequence[str] = ()
    """In a step's passes an EMA model is in evaluation mode, but for these modules themselves."""


@dataclass(frozen=True)
class ClassCenters:
    """A softmax over `scale` × the cosines of the first pass's output with one trained row for each class.

    The rows are too many for a module, so the executor holds them, split by class. It adds two entries to the outputs
    that `Task.loss` gets: each sample's cross-entropy, which must enter the loss with weight 1, and whether its own
    class was the nearest.
    """

    classes: int
    width: int
    scale: float
    margin: Callable[[Tensor], Tensor]
    """What becomes of the cosine with the true class."""
    initial: Callable[[range], Tensor]
    """The first values of these classes' rows."""
    sample: Callable[[int, Tensor, range], Tensor]
    """(step, the whole step's labels, some classes): those of them that are in this step's softmax, in order."""
    sample_ratio: float
    dense_update: bool
    """Whether the optimizer also steps the rows that were not sampled."""
    clipped: bool


@dataclass(frozen=True)
class Loss:
    """Sums over samples, so that they add up over micro-batches and processes. The executor divides once."""

    total: Tensor
    statistics: Mapping[str, Tensor] = field(default_factory=dict)
    """Always divided by the batch size."""
    count: Tensor | float | None = None
    """How many terms `total` sums, if not one for each sample. Give it in every call or in none.

    The step's loss is the sum of its totals over the sum of its counts. Where that is 0, so are loss and gradient.
    """


@dataclass(frozen=True)
class Scores:
    """The result of evaluating one set of weights on one data set."""

    metrics: dict[str, float]
    samples: int
    loss: float | None = None
    details: dict[str, Any] = field(default_factory=dict)
    outcomes: "Outcomes | None" = field(default=None, compare=False, repr=False)

    @property
    def finite_loss(self) -> float | None:
        return self.loss if self.loss is not None and math.isfinite(self.loss) else None


@dataclass(frozen=True)
class Outcomes:
    """Scores image by image, from which a run tells how far they can be believed."""

    indices: Tensor
    """Of the images that were scored."""
    rescore: Callable[[Tensor], Scores]
    """From a flag for each of them to the scores of those that have it."""
    correctness: Tensor | None = None
    """Where the metrics are shares: how right the model is about each image, from 0 to 1."""


class Images(Protocol):
    """An indexed set of images."""

    def __len__(self) -> int: ...
    def name(self, index: int) -> str: ...
    def label(self, index: int) -> int: ...
    def open(self, index: int) -> Image: ...


class Runner(Protocol):
    """Runs a network in evaluation mode, wherever it lives: on any layout, or in an ONNX file."""

    def outputs(self, images: Images, title: str) -> Iterator[tuple[Tensor, Batch]]:
        """Float outputs with their batch, on the CPU. Each readable image appears once, on exactly one process."""

    def gather(self, value: T) -> list[T]:
        """Every process's value, in the order of their ranks."""


class Task(ABC, Generic[Input, Output]):
    """The mathematics of training.

    A pass's input is a tensor, or a mapping of the network's keyword arguments with the images first. Its output is
    a tensor, or a mapping of names to tensors. Evaluation passes the images alone, and reads the first output.
    """

    network: nn.Module
    """The trained network. The executor takes it over, and may cut or shard it in place."""
    ema_models: Mapping[str, EmaModel]
    passes: Sequence[Pass] = (Pass(),)
    candidates: Sequence[str]
    """The weights that may be deployed. Without validation the last of them is."""
    metric: str
    """The name of the metric that picks the best weights."""
    metric_info: Metrics = MappingProxyType({})
    """The direction and unit of each metric that `evaluate` gives, unless it is a share where higher is better."""
    train_targets: Tensor | None = None
    """A row for each training image, of any type and shape, for batches to carry as their labels. None: the classes."""
    state: Mapping[str, Tensor] = MappingProxyType({})
    """What the loss depends on beside the networks. The executor moves it to the device, advances it and saves it."""
    centers: ClassCenters | None = None
    joined_modules: Sequence[tuple[str, str]] = ()
    """Pairs of modules of which one reads the other's weights, so that they must be gathered together."""
    fixed_networks: Sequence[nn.Module] = ()
    """Those that `loss` calls and nothing trains, such as a teacher. They compute in bf16 where the run does."""
    loss_reads_images: bool = False
    """Whether `loss` needs the batch's images, which the last stage of a pipeline then loads too."""
    repeats_inputs: bool = False
    """Whether an image always gives one of a few inputs, so that what a frozen part makes of them is worth keeping."""
    sample_group: int = 1
    """`inputs` and `loss` read samples outside their rows, but only within aligned groups of this size."""

    @abstractmethod
    def example_inputs(self, samples: int) -> Sequence[Input]:
        """Zeros with the names, shapes and types that `inputs` gives."""

    @abstractmethod
    def inputs(self, batch: Batch, rows: range) -> Sequence[Input]:
        """The input of each pass, for these rows of the step. Decisions follow from `batch.step` alone."""

    @abstractmethod
    def loss(self, outputs: Sequence[Output], batch: Batch, rows: range) -> Loss:
        """The loss of these rows from the output of each pass. It changes no state."""

    @abstractmethod
    def evaluate(self, runner: Runner, images: Images, title: str) -> Scores:
        """Score the runner's weights. Every process calls this, and gets the same answer."""

    def prepare(self, runner_for: Callable[[nn.Module], Runner]) -> bool:
        """Work on `network` before step 0, and say whether there was any. Never called on a resume."""
        return False

    def cross_validate(
        self, runner_for: Callable[[nn.Module], Runner], held_out: Images | None
    ) -> tuple[Scores, Tensor] | None:
        """After `prepare`, if that is cheap to repeat: its scores on images left out in turn, and each one's group."""
        return None

    def head_features(self) -> tuple[Images, Tensor] | None:
        """After `prepare`, and once: the training images that it fitted a head on, with their embeddings."""
        return None

    def adjust(self, network: nn.Module, step: int) -> None:
        """Before each step: set what schedules decide about `network`, which is the trained one or a copy."""
        return

    def frozen(self, step: int) -> Sequence[str]:
        """The parameters whose gradients are dropped in this step."""
        return ()

    def next_state(self, means: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """`state` after an applied step, from the loss's statistics as means over the whole batch."""
        return {}

    def figures(self, means: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The scalars to log, from those same means and `loss`."""
        return means

    def warnings(self, step: int, figures: Mapping[str, float]) -> Sequence[str]:
        """What the user should hear of the logged figures."""
        return ()

    def is_deployed(self, name: str) -> bool:
        """Whether this tensor of the network belongs in the model that leaves the run."""
        return True

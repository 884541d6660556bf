"""Everything that a recipe computes, built and checked, before any of it is laid out or written."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch

from parfocal.config.recipe import Recipe
from parfocal.config.sections.fields import decided
from parfocal.core.callables import import_callable
from parfocal.core.contracts import CENTERS, Batch, Task, first_tensor
from parfocal.core.errors import BadInputError, first_line
from parfocal.data.batches import Balance, Order, TrainingBatches
from parfocal.data.caches.disk import Cached
from parfocal.data.caches.memory import cached_in_memory
from parfocal.data.dataset import Dataset
from parfocal.data.decode.unreadable import check_readable
from parfocal.data.loader import Loader
from parfocal.data.splits.assignment import Lineage, Seen
from parfocal.data.splits.sets import Splits
from parfocal.data.stores import Arrays, OnDisk
from parfocal.data.transforms.batched import BatchedAugmentation
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.distributed.process_group import ProcessGroup
from parfocal.layout.arrangement import Layout, Machine, arrange
from parfocal.layout.cpu_precision import gains_from_bf16
from parfocal.layout.devices import choose_precision, device_memory
from parfocal.models.adapters import check_tiles
from parfocal.models.analysis.profile import NetworkProfile, profile_task
from parfocal.models.weights.pretrained import Pretrained
from parfocal.optim.groups import Scales, parameter_scales
from parfocal.optim.optimizers import Optimization
from parfocal.optim.schedules import TimedSchedule
from parfocal.tasks import task_spec
from parfocal.training.runs.lineage import seen_by_sources
from parfocal.training.runs.pseudo_labels import PseudoLabels
from parfocal.training.setup.defaults import resolve_inputs
from parfocal.training.setup.qat import range_scales, with_quantization
from parfocal.training.setup.request import BuildRequest, BuiltTask
from parfocal.training.setup.tones import with_tones

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Assembly(BuiltTask):
    profile: NetworkProfile
    optimization: Optimization

    def layout(self, process_group: ProcessGroup) -> Layout:
        precision = choose_precision(self.recipe.execution.precision, process_group.device)
        is_open = self.recipe.execution.precision == "auto" and process_group.device.type == "cpu"
        # Hosts may differ, and all must compute alike.
        if is_open and process_group.size == process_group.host_size:
            precision = "bf16" if gains_from_bf16(self.recipe, self.task.network, self.profile) else precision
        machine = Machine(process_group.size, process_group.host_size, precision, device_memory(process_group.device))
        return arrange(self.recipe.execution, self.recipe.train, self.task, self.profile, machine, self.optimization)

    def with_steps(self, steps: int) -> "Assembly":
        recipe = self.recipe.changed(train={"epochs": None, "steps": steps})
        longer = replace(self, recipe=recipe, clock=replace(self.clock, total=steps))
        return replace(longer, optimization=_optimization(longer))

    def fill_caches(self) -> None:
        for fill in self.splits.fill_caches:
            fill()

    def load(self, loader: Loader, rows: range, steps: range) -> Generator[Batch]:
        recipe, images, data = self.recipe, self._training_images, self.recipe.data
        order = Order(len(images), recipe.seed, recipe.augment.repeats, data.shuffle, Balance.of(images, data.balance))
        # A user's data set may draw from generators that the batched way does not seed.
        store = (self.images or self.splits.train).store
        may_batch = isinstance(store, OnDisk | Arrays | Cached) and not recipe.train.is_of_first_release
        batched = BatchedAugmentation.of(self.transform) if may_batch else None
        targets = self.task.train_targets
        return loader.load(
            TrainingBatches(images, self.transform, order, recipe.train.batch, rows, targets, batched), steps
        )

    def cached_in_memory(self, images: T) -> T:
        """The same images, for reading again and again."""
        return cached_in_memory(
            images, min(min(first_tensor(one).shape[2:], default=0) for one in self.task.example_inputs(1))
        )

    @cached_property
    def _training_images(self) -> Dataset:
        return self.cached_in_memory(self.images or self.splits.train)


def assemble(
    recipe: Recipe,
    *,
    trust_code: bool = False,
    download: bool = True,
    process_group: ProcessGroup | None = None,
    deadline: float | None = None,
    seen: tuple[Seen, ...] | None = None,
    pseudo_labels: PseudoLabels | None = None,
) -> Assembly:
    """For a new run. Without `download`, weights that are not on this machine are left unloaded.

    The main process of a `process_group` measures what is left to the training images, and all take its answer.
    The images that are `seen` are not scored. By default they are those of the recipe's own source models.
    """
    resolved, pretrained = resolve_inputs(recipe, trust_code=trust_code, download=download)
    assembly = assemble_resolved(
        resolved,
        pretrained,
        lineage=Lineage(seen=seen_by_sources(resolved) if seen is None else seen),
        download=download,
        trust_code=trust_code,
        asked=recipe,
        process_group=process_group,
        deadline=deadline,
        pseudo_labels=pseudo_labels,
    )
    check_tiles(assembly.recipe.model.args, decided(assembly.recipe.train.norm_batch))
    splits = assembly.splits
    for images in filter(None, (splits.train, *splits.val.values(), splits.test, splits.unlabelled)):
        check_readable(images)
    return assembly


def assemble_resolved(
    recipe: Recipe,
    pretrained: Pretrained | None = None,
    *,
    lineage: Lineage | None = None,
    download: bool = True,
    device: torch.device | None = None,
    trust_code: bool = False,
    asked: Recipe | None = None,
    process_group: ProcessGroup | None = None,
    splits: Splits | None = None,
    deadline: float | None = None,
    pseudo_labels: PseudoLabels | None = None,
) -> Assembly:
    """A resume comes straight here, with no starting weights: they may be long gone."""
    preprocessing = Preprocessing.from_recipe(recipe.data)
    request = BuildRequest(
        recipe, preprocessing, pretrained, download, device, trust_code, asked, process_group, lineage or Lineage()
    )
    request = with_tones(replace(request, splits=splits, deadline=deadline, pseudo_labels=pseudo_labels))
    built = with_quantization(task_spec(recipe.task).build(request), request)
    for name in recipe.custom_task:
        built = replace(built, task=_custom_task(name, built.task))
    recipe, task = built.recipe, built.task
    if recipe.train.early_stopping.patience and not built.splits.val:
        raise BadInputError("train.early_stopping needs validation data. Set data.val.")
    profile = profile_task(task, min(2, decided(recipe.train.norm_batch)), device)
    return Assembly(**vars(built), profile=profile, optimization=_optimization(built))


def _optimization(built: BuiltTask) -> Optimization:
    recipe, task = built.recipe, built.task
    return Optimization(
        recipe.optimizer,
        parameter_scales(task.network, recipe.optimizer, wildcards=not recipe.train.is_of_first_release)
        | range_scales(built)
        | ({CENTERS: Scales(1.0, 1.0)} if task.centers else {}),
        TimedSchedule(recipe.schedule, built.clock),
        TimedSchedule(recipe.weight_decay_schedule, built.clock, "weight_decay_schedule"),
    )


def _custom_task(name: str, task: Task) -> Task:
    make = import_callable(name, "custom_task")
    try:
        own = make(task)
    except Exception as error:
        raise BadInputError(f"custom_task: {name}(task) fails: {type(error).__name__}: {first_line(error)}") from error
    if not isinstance(own, Task):
        raise BadInputError(
            f"custom_task: {name} returned a {type(own).__name__}. Derive it from parfocal.WrappedTask."
        )
    return own

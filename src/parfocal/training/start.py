"""The task's work before step 0, and what it shows of the data."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import nn

from parfocal.config.sections.augment import Augment
from parfocal.data.audit.ridge import concatenated
from parfocal.data.audit.wrong_labels import Suspect, can_be_judged
from parfocal.data.dataset import Dataset, Values
from parfocal.data.splits.assignment import HELD_OUT
from parfocal.data.splits.task_data import task_data
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.distributed.process_group import ProcessGroup
from parfocal.execution.runner import BatchRunner, EvalLoader
from parfocal.kernels.inference import sped_up
from parfocal.models.memory_format import to_contiguous
from parfocal.models.out_of_distribution import Familiar
from parfocal.training.estimate.learning_curve import LearningCurve
from parfocal.training.estimate.measurement import Measurement
from parfocal.training.setup.assembly import Assembly
from parfocal.training.setup.qat import calibrated_state

_MOST_SUSPECTS = 200


@dataclass
class Start:
    was_prepared: bool = False
    head: Measurement | None = None
    """The fitted head's scores, cross-validated."""
    head_details: dict[str, float] = field(default_factory=dict)
    head_per_class: dict[str, dict[str, float]] = field(default_factory=dict)
    suspects: list[Suspect] | None = None
    learning_curve: LearningCurve | None = None
    familiar: Familiar | None = None
    """For the weights of step 0, which then need no pass of their own over the images."""


def prepare(assembly: Assembly, eval_loader: EvalLoader, process_group: ProcessGroup) -> Start:
    """On the whole network in fp32, with the images shared among all processes."""
    unaugmented = Augmentation(
        Augment(crop="center", flip=0), eval_loader.preprocessing, assembly.recipe.data.scaled_decode
    )
    eval_loader = replace(eval_loader, transform=unaugmented)

    def runner_for(network: nn.Module) -> BatchRunner:
        shape, device = eval_loader.preprocessing.shape, process_group.device
        fast_paths.enter_context(sped_up(network.to(device), shape, assembly.recipe.execution, device))
        return BatchRunner.of_whole(network, eval_loader, process_group)

    start = Start(assembly.needs_calibration)
    with ExitStack() as fast_paths:
        # A teacher's labels can neither score a head nor be suspect.
        if (was_prepared := assembly.task.prepare(runner_for)) and assembly.splits.unlabelled is None:
            _cross_validate(start, assembly, runner_for)
    if was_prepared:
        start.was_prepared = True
        found = assembly.task.head_features()
        if found and process_group.is_main and isinstance(found[0], Dataset) and assembly.splits.unlabelled is None:
            _study(start, assembly, found[0], found[1].numpy())
    to_contiguous(assembly.task.network.cpu())
    if assembly.needs_calibration:
        assembly.task.network.load_state_dict(
            process_group.from_main(lambda: calibrated_state(assembly, process_group.device))
        )
    return start


def _cross_validate(start: Start, assembly: Assembly, runner_for: Callable[[nn.Module], BatchRunner]) -> None:
    """Not where the user's own validation images say what new data is, or the features know the labels already."""
    recipe, splits = assembly.recipe, assembly.splits
    is_fresh = splits.assignment is not None and splits.assignment.is_fresh and not splits.leak(HELD_OUT)
    if not (is_fresh and isinstance(recipe.data.val, float)) or recipe.evaluate.folds or recipe.quantization:
        return
    if found := assembly.task.cross_validate(runner_for, splits.val.get("val")):
        head = Measurement.of(found[0], assembly.task.metric, assembly.metric, found[1].numpy())
        start.head = head.with_more_errors(assembly.search.luck) if head and assembly.search else head
        start.head_details = {name: value for name, value in found[0].details.items() if isinstance(value, float)}
        start.head_per_class = found[0].details.get("per_class", {})


def _study(start: Start, assembly: Assembly, images: Dataset, features: Values) -> None:
    recipe, groups = assembly.recipe, images.group_numbers()
    if recipe.evaluate.calibrate is True:
        start.familiar = Familiar.of(features, groups)
    if recipe.log.report and assembly.probe and assembly.splits.assignment and assembly.splits.assignment.is_fresh:
        start.learning_curve = LearningCurve.of(assembly.probe, images, torch.from_numpy(features), recipe.seed)
    if recipe.log.report and can_be_judged([images]):
        rows = assembly.splits.train.rows
        suspects = task_data(recipe).suspects([images], concatenated([features]), groups)[:_MOST_SUSPECTS]
        start.suspects = [replace(one, index=int(np.argmax(rows == images.rows[one.index]))) for one in suspects]

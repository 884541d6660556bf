"""`plan`."""

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from parfocal.api.recipes import recipe_from
from parfocal.config.draft import Overrides
from parfocal.config.loader import Source
from parfocal.config.recipe import Recipe
from parfocal.config.sections.data import SYNTHETIC
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.data.splits.task_data import task_data
from parfocal.layout.arrangement import Machine
from parfocal.planner.memory import Prediction
from parfocal.planner.search import Planner
from parfocal.training.setup.assembly import Assembly, assemble_resolved
from parfocal.training.setup.defaults import resolve_inputs

_SIZE = re.compile(r"(\d+\.?\d*) *([MGT])(i?)B?", re.IGNORECASE)


@dataclass(frozen=True)
class PlanResult:
    fits: bool
    """Whether the proposal fits. If not, it is the layout that needs the least."""
    execution: dict[str, Any]
    proposed: Prediction
    current: Prediction | None
    """For the recipe's own `execution` on these devices; None if it cannot be laid out on them."""
    current_fits: bool
    devices: int
    memory: int

    @property
    def has_failed(self) -> bool:
        return not self.fits


def plan(
    source: Source,
    overrides: Overrides = (),
    *,
    devices: int,
    memory: str | int,
    devices_per_host: int = 8,
    trust_code: bool = False,
) -> PlanResult:
    """Predict each device's peak memory and traffic, and propose the simplest `execution` that fits. Needs no GPU.

    `memory` is that of one device: a text such as `80GB`, or a number of bytes.
    """
    if devices < 1 or devices_per_host < 1:
        raise BadInputError("--devices and --devices-per-host should be at least 1.")
    size, recipe = _bytes(memory), recipe_from(source, overrides, trust_code=trust_code)
    if recipe.data.train is None:
        classes = task_data(recipe).classes_to_assume()
        log.info(f"The recipe names no data, so made-up images with {classes:,} labels stand in.")
        recipe = recipe.changed(data={"train": SYNTHETIC, "synthetic": {"classes": classes}, "val": 0})
    precision = recipe.execution.precision
    if precision == "auto":
        precision = "fp32" if recipe.execution.device == "cpu" else "bf16"
    machine = Machine(devices, min(devices, devices_per_host), precision, size)
    planner = Planner(_without_weights(recipe, trust_code), machine)
    proposal = planner.propose()
    try:
        current = planner.predict(planner.arranged())
    except BadInputError as error:
        log.warning(f"The recipe's own layout does not work on {devices} devices: {error}")
        current = None
    execution = proposal.execution | {"processes": machine.host_processes}
    current_fits = current is not None and planner.fits(current)
    return PlanResult(
        planner.fits(proposal.prediction), execution, proposal.prediction, current, current_fits, devices, size
    )


def _without_weights(recipe: Recipe, trust_code: bool) -> Assembly:
    """On the meta device, where a network of any size costs nothing, unless its constructor needs real numbers."""
    resolved, _ = resolve_inputs(recipe, trust_code=trust_code)
    build = partial(assemble_resolved, resolved, asked=recipe, download=False, trust_code=trust_code)
    try:
        return build(device=torch.device("meta"))
    except (BadInputError, RuntimeError):
        return build()


def _bytes(memory: str | int) -> int:
    if isinstance(memory, int) and memory > 0:
        return memory
    if (found := _SIZE.fullmatch(str(memory).strip())) is None or not float(found[1]):
        raise BadInputError(f"--memory should be one device's memory with its unit, such as 80GB, not {memory!r}.")
    return round(float(found[1]) * math.pow(1024 if found[3] else 1000, " KMGT".index(found[2].upper())))

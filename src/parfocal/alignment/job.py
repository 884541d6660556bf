"""One process's part in `parfocal align`."""

import copy
import math
from dataclasses import dataclass, replace
from itertools import pairwise

from parfocal.alignment.comparison import Difference
from parfocal.alignment.perturbation import exercised, in_fp64, unkeyed_draws
from parfocal.alignment.trial import Findings, Trial
from parfocal.config.recipe import Recipe
from parfocal.core.messages import log, quiet
from parfocal.distributed.process_group import ProcessGroup
from parfocal.layout.devices import device_name, find_device
from parfocal.layout.precision import Precision
from parfocal.training.setup.assembly import assemble

_TENSORS_LISTED = 8
_PROBED_SAMPLES = 11
"""A number that divides no layer's width, or a draw of that width could pass for one with a row per sample."""
_KINK_ERROR = 1e-2
_TIMES_OWN_ROUNDING = {"fp32": 30, "fp16": 3, "bf16": 3}


@dataclass(frozen=True)
class AlignResult:
    aligned: bool
    worst: Difference
    limit: float
    precision: str
    """The precision of the comparison that gave the verdict."""
    layout: str
    updates: int
    worst_by_kind: dict[str, float]
    worst_tensors: list[Difference]
    first_departure: str | None
    precision_cost: Difference | None
    """The gradient that half precision moves furthest from fp32. It has no say in the verdict."""
    rounding: dict[str, float]
    """The worst error of each precision that was over its limit, where a wider one showed that to be rounding."""
    perturbed: list[str]
    not_exercised: list[str]
    unkeyed_draws: list[str]

    @property
    def has_failed(self) -> bool:
        return not self.aligned


@dataclass(frozen=True)
class AlignmentJob:
    recipe: Recipe
    updates: int = 3
    reference_device: str | None = None
    trust_code: bool = False

    def check(self, process_group: ProcessGroup) -> None:
        find_device(self.reference_device or "cpu")
        assemble(self.recipe, trust_code=self.trust_code).layout(process_group)

    def __call__(self, process_group: ProcessGroup) -> AlignResult:
        device = process_group.device if self.reference_device is None else find_device(self.reference_device)
        recipe = self.recipe
        if recipe.execution.precision == "auto" and device.type != process_group.device.type:
            recipe = recipe.changed(execution={"precision": "fp32"})  # no half precision suits both
        assembly, perturbed = exercised(assemble(recipe, trust_code=self.trust_code))
        layout, task = assembly.layout(process_group), assembly.task
        assembly.fill_caches()
        log.info(
            f"Comparing {device_name(process_group.device)}: {layout}\n     with a plain loop on {device_name(device)}."
        )
        trainable = [name for name, weight in task.network.named_parameters() if weight.requires_grad]
        unkeyed = process_group.from_main(
            lambda: unkeyed_draws(
                copy.deepcopy(task.network), assembly.profile.random_layers, task.example_inputs(_PROBED_SAMPLES)[0]
            )
        )
        trials = [Trial(assembly, layout, process_group, device, layout.precision.name).run(self.updates)]
        widest = "fp32" if "mps" in (process_group.device.type, device.type) else "fp64"
        while (
            process_group.from_main(lambda: _may_be_rounding(trials[-1]))
            and trials[-1].precision != widest
            and not unkeyed
        ):
            last = trials[-1]
            wider = "fp64" if last.precision == "fp32" else "fp32"
            log.info(f"{last.precision} differs by {_worst(last).error:.1e}. Repeating in {wider}, with less rounding.")
            with quiet():
                assembly, _ = exercised(assemble(recipe, trust_code=self.trust_code))
            assembly.fill_caches()
            if wider == "fp64":
                in_fp64(assembly.task)
            trials.append(
                Trial(assembly, replace(layout, precision=Precision()), process_group, device, wider).run(self.updates)
            )
        decisive = process_group.from_main(lambda: _decisive(trials))
        findings = trials[decisive]
        return process_group.from_main(
            lambda: AlignResult(
                aligned=findings.agrees,
                worst=_worst(findings),
                limit=findings.limit,
                precision=findings.precision,
                layout=str(layout),
                updates=findings.steps,
                worst_by_kind=_worst_by_kind(findings),
                worst_tensors=_worst_tensors(findings),
                first_departure=findings.first_departure,
                precision_cost=trials[0].precision_cost,
                rounding={one.precision: _worst(one).error for one in trials[:decisive]},
                perturbed=perturbed,
                not_exercised=[name for name in trainable if name not in findings.exercised],
                unkeyed_draws=unkeyed,
            )
        )


def _may_be_rounding(findings: Findings) -> bool:
    """Rounding is amplified by a network, and not by an optimizer that was given the very same gradients."""
    departed = {one.kind for one in findings.differences if not one.error <= findings.limit}
    return bool(departed) and departed.isdisjoint({"update", "optimizer state"})


def _decisive(trials: list[Findings]) -> int:
    """The first trial that differs by more than rounding explains, else the widest."""
    for place, (one, wider) in enumerate(pairwise(trials)):
        own_rounding = (wider if one.precision == "fp32" else one).own_rounding
        if not one.steady_error <= max(_KINK_ERROR, one.limit, _TIMES_OWN_ROUNDING[one.precision] * own_rounding):
            return place
    return len(trials) - 1 if trials[-1].agrees else max(0, len(trials) - 2)


def _worst_tensors(findings: Findings) -> list[Difference]:
    worst: dict[tuple[str, str], Difference] = {}
    for difference in sorted(findings.differences, key=lambda one: -one.error):
        worst.setdefault((difference.kind, difference.name), difference)
    return list(worst.values())[:_TENSORS_LISTED]


def _worst(findings: Findings) -> Difference:
    if not findings.exercised:
        return Difference("no step with a finite, non-zero gradient", "update", math.inf, 0)
    return _worst_tensors(findings)[0]


def _worst_by_kind(findings: Findings) -> dict[str, float]:
    worst: dict[str, float] = {}
    for difference in findings.differences:
        worst[difference.kind] = max(worst.get(difference.kind, 0.0), difference.error)
    return worst

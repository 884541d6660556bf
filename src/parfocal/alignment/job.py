"""One process's part in `parfocal align`."""

import copy
import math
from dataclasses import dataclass

from parfocal.alignment.comparing import Difference
from parfocal.alignment.exercising import exercised, in_fp64, unkeyed_draws
from parfocal.alignment.trial import Findings, Trial
from parfocal.core.messages import log, quiet
from parfocal.engine.assembly import assemble
from parfocal.execution.devices import device_name, find_device
from parfocal.execution.team import Team
from parfocal.recipe.schema import Recipe

_TENSORS_LISTED = 8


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
    fp32_error: float | None
    """Where fp32 was over its limit and the verdict was left to fp64: fp32's worst error."""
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

    def check(self, team: Team) -> None:
        find_device(self.reference_device or "cpu")
        assemble(self.recipe, trust_code=self.trust_code).layout(team)

    def __call__(self, team: Team) -> AlignResult:
        device = team.device if self.reference_device is None else find_device(self.reference_device)
        assembly, perturbed = exercised(assemble(self.recipe, trust_code=self.trust_code))
        layout, task = assembly.layout(team), assembly.task
        log.info(f"Comparing {device_name(team.device)}: {layout}\n     with a plain loop on {device_name(device)}.")
        trainable = [name for name, weight in task.network.named_parameters() if weight.requires_grad]
        unkeyed = team.from_main(
            lambda: unkeyed_draws(copy.deepcopy(task.network), assembly.survey.random_layers, task.example_inputs(2)[0])
        )
        findings = first = Trial(assembly, layout, team, device, layout.precision.name).run(self.updates)
        has_doubles = "mps" not in (team.device.type, device.type)
        if team.from_main(lambda: not first.agrees) and first.precision == "fp32" and has_doubles and not unkeyed:
            # One value on the other side of a ReLU's kink, or a network that amplifies rounding, is no fault.
            log.info(f"fp32 differs by {_worst(first).error:.1e}. Repeating in fp64, where only a real fault remains.")
            with quiet():
                assembly, _ = exercised(assemble(self.recipe, trust_code=self.trust_code))
            in_fp64(assembly.task)
            findings = Trial(assembly, layout, team, device, "fp64").run(self.updates)
        return team.from_main(
            lambda: AlignResult(
                aligned=findings.agrees,
                worst=_worst(findings),
                limit=findings.limit,
                precision=findings.precision,
                layout=str(layout),
                updates=findings.updates,
                worst_by_kind=_worst_by_kind(findings),
                worst_tensors=_worst_tensors(findings),
                first_departure=findings.first_departure,
                precision_cost=findings.precision_cost,
                fp32_error=None if findings is first else _worst(first).error,
                perturbed=perturbed,
                not_exercised=[name for name in trainable if name not in findings.exercised],
                unkeyed_draws=unkeyed,
            )
        )


def _worst_tensors(findings: Findings) -> list[Difference]:
    worst: dict[tuple[str, str], Difference] = {}
    for difference in sorted(findings.differences, key=lambda one: -one.error):
        worst.setdefault((difference.kind, difference.name), difference)
    return list(worst.values())[:_TENSORS_LISTED]


def _worst(findings: Findings) -> Difference:
    if not findings.exercised:
        return Difference("no update with a finite, non-zero gradient", "update", math.inf, 0)
    return _worst_tensors(findings)[0]


def _worst_by_kind(findings: Findings) -> dict[str, float]:
    worst: dict[str, float] = {}
    for difference in findings.differences:
        worst[difference.kind] = max(worst.get(difference.kind, 0.0), difference.error)
    return worst

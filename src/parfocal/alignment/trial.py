"""A few steps in a layout, each compared with the reference from the same state."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from parfocal.alignment.activations import Energies, first_to_depart, watching
from parfocal.alignment.comparison import LIMITS, Difference, change_errors, errors
from parfocal.alignment.perturbation import biting_clip
from parfocal.alignment.reference import Gradients, Reference, State, UsersOptimizer, part_of, stepped
from parfocal.core.contracts import CENTERS, TRAINED, Batch
from parfocal.core.errors import RunFailedError
from parfocal.core.progress import Progress
from parfocal.data.loader import Loader
from parfocal.distributed.mesh import Mesh
from parfocal.distributed.process_group import ProcessGroup
from parfocal.execution import state
from parfocal.execution.centers.table import WEIGHT
from parfocal.execution.executor import Executor
from parfocal.layout.arrangement import Layout
from parfocal.layout.devices import using
from parfocal.training.setup.assembly import Assembly

_MOST_OVERFLOWS = 24
"""Enough for a dynamic loss scale to come down from its start."""


@dataclass
class Findings:
    """Complete on the main process only."""

    precision: str
    differences: list[Difference] = field(default_factory=list)
    steps: int = 0
    first_departure: str | None = None
    precision_cost: Difference | None = None
    own_rounding: float = 0.0
    """How far the plain loop's gradients at this precision are from its own in fp32."""
    exercised: set[str] = field(default_factory=set)

    @property
    def limit(self) -> float:
        return LIMITS[self.precision]

    @property
    def agrees(self) -> bool:
        return bool(self.exercised) and all(difference.error <= self.limit for difference in self.differences)

    @property
    def steady_error(self) -> float:
        """The worst error of the best step. A fault shows in each, and a value that crosses a kink only in some."""
        steps = {difference.step for difference in self.differences}
        return min(max(one.error for one in self.differences if one.step == step) for step in steps)


class Trial:
    def __init__(
        self,
        assembly: Assembly,
        layout: Layout,
        process_group: ProcessGroup,
        reference_device: torch.device,
        precision: str,
    ) -> None:
        self._assembly, self._layout, self._process_group, self._device = (
            assembly,
            layout,
            process_group,
            reference_device,
        )
        self.findings = Findings(precision)
        task = assembly.task
        if process_group.is_main:
            reference = partial(Reference, task, assembly.recipe, assembly.profile.random_layers, reference_device)
            self._reference = reference(torch.float64 if precision == "fp64" else layout.precision.dtype)
            self._in_fp32 = self._reference if precision == "fp32" else reference(torch.float32)
        settings = assembly.optimization.settings
        if settings.clip.norm is not None:
            clip = process_group.from_main(lambda: biting_clip(settings.clip, self._first_gradients().by_name))
            settings = settings.model_copy(update={"clip": clip})
        self._optimization = replace(assembly.optimization, settings=settings)
        self._users_optimizer = UsersOptimizer(self._optimization) if settings.is_users else None
        self._executor = Executor(
            task, assembly.profile, self._optimization, Mesh(process_group, layout), assembly.recipe.seed
        )

    def run(self, steps: int) -> Findings:
        findings, load = self.findings, partial(self._assembly.load, Loader(0))
        batches = self._executor.batches(load, range(steps + _MOST_OVERFLOWS))
        with closing(batches), Progress(f"comparing in {findings.precision}", steps) as progress:
            for batch in batches:
                if self._compare_step(batch):
                    findings.steps += 1
                    progress.advance()
                # Steps that fail for good would end in the error of a diverged run, and not in a verdict.
                if findings.steps == steps or self._executor.metric_sums.failing >= 3:
                    break
        return findings

    def _compare_step(self, batch: Batch) -> bool:
        """Whether the step was applied. Every process takes part; only the main one compares."""
        executor = self._executor
        before, loss_scale = self._state(), float(executor.scaler.scale)
        # Hooks would break a compiled graph into pieces, and it is the whole graph that is on trial.
        placed = executor.placed[TRAINED]
        with watching(None if self._layout.settings.compile else placed.network, placed.fused) as energies:
            pending = executor.backward(batch)
        found = {
            name: weight.grad for name, weight in executor.optimizer_step.weights.items() if weight.grad is not None
        }
        gradients = {name: gradient / loss_scale for name, gradient in state.gathered(executor, found).items()}
        if (centers := executor.centers) is not None:
            parts = [centers.table.tensors[WEIGHT][:0], *(part for _, _, part in centers.gradients(of_all=True))]
            gradients |= state.gathered_rows(executor, {CENTERS: torch.cat([part.cpu() for part in parts])})
        if pending.terms_per_sample is not None:
            gradients = {name: gradient / float(pending.terms_per_sample) for name, gradient in gradients.items()}
        executor.apply(pending)
        applied, after, everyones_energies = (
            not executor.metric_sums.take().skipped,
            self._state(),
            self._process_group.gather(energies),
        )
        if applied and self._process_group.is_main:
            whole_batch = self._whole_batch(batch.step)
            expected, expected_energies = self._expected(before, whole_batch, loss_scale)
            self._record(whole_batch, float(pending.means["loss"]), gradients, expected, before, after)
            findings = self.findings
            if findings.first_departure is None and not findings.agrees:
                layer = first_to_depart(everyones_energies, expected_energies, findings.limit)
                findings.first_departure = f"the output of {layer}" if layer else self._first_tensor_to_depart()
            if self._in_fp32 is not self._reference:
                with using(self._device):
                    in_fp32 = self._in_fp32.gradients(before, whole_batch, 1.0).by_name
                findings.own_rounding = max(findings.own_rounding, *errors(expected.by_name, in_fp32).values())
                if findings.precision_cost is None and findings.precision != "fp64":
                    worst, cost = max(errors(gradients, in_fp32).items(), key=lambda entry: entry[1])
                    findings.precision_cost = Difference(worst, "gradient", cost, batch.step)
        return applied

    def _expected(self, before: State, batch: Batch, loss_scale: float) -> tuple[Gradients, Energies]:
        """Under fp16 the plain loop, whose sums are other sums, may overflow at a scale that the layout bears."""
        for halvings in range(_MOST_OVERFLOWS if self.findings.precision == "fp16" else 1):
            try:
                with using(self._device), watching(self._reference.network) as energies:
                    expected = self._reference.gradients(before, batch, loss_scale / 2**halvings)
            except torch.OutOfMemoryError as error:
                raise RunFailedError(
                    "The plain loop does not fit on the device beside the layout. Add --reference-device cpu."
                ) from error
            if all(gradient.isfinite().all() for gradient in expected.by_name.values()):
                break
        return expected, energies

    def _record(
        self, batch: Batch, mean_loss: float, gradients: State, expected: Gradients, before: State, after: State
    ) -> None:
        # The optimizer gets the layout's own gradients: Adam would turn their rounding into errors of its own.
        task, applied = self._assembly.task, self.findings.steps
        wanted = stepped(
            before, gradients, expected.buffers, task, self._optimization, batch, applied, self._users_optimizer
        )
        precision, wide = self._layout.precision, next(iter(expected.by_name.values())).dtype
        is_rounded = (precision.half.weights or precision.always) and not precision.half.master_weights
        weights_as = precision.dtype if is_rounded else wide

        def changes(network: str, names: Iterable[str], stored_as: torch.dtype = wide) -> dict[str, float]:
            own = part_of(wanted, network)
            return change_errors(
                part_of(before, network), part_of(after, network), {n: own[n] for n in names}, stored_as
            )

        buffers = part_of(expected.buffers, TRAINED)
        moments = {name: tensor for name, tensor in part_of(wanted, "optimizer").items() if not name.endswith("/step")}
        network = {name: gradient for name, gradient in gradients.items() if name != CENTERS}
        of_centers = {name: moments.pop(name) for name in list(moments) if name.startswith(f"{CENTERS}/")}
        centers_as = torch.bfloat16 if self._layout.settings.centers.precision == "bf16" else wide
        loss = torch.tensor(mean_loss, dtype=torch.float64)
        by_kind = {
            "loss": errors({"loss": loss}, {"loss": torch.tensor(expected.loss, dtype=torch.float64)}),
            "gradient": errors(gradients, expected.by_name),
            "buffer": changes(TRAINED, buffers),
            "state": changes("task", part_of(expected.buffers, "task")),
            "optimizer state": _by_key(part_of(after, "optimizer"), moments)
            | changes("optimizer", of_centers, centers_as),
            "update": changes(TRAINED, network, weights_as) | changes(TRAINED, gradients.keys() - network, centers_as),
            **{name: changes(name, network | buffers, weights_as) for name in task.ema_models},
        }
        for kind, found in by_kind.items():
            self.findings.differences += [Difference(name, kind, error, batch.step) for name, error in found.items()]
        self.findings.exercised |= {name for name, gradient in expected.by_name.items() if gradient.any()}

    def _first_tensor_to_depart(self) -> str | None:
        """The forward passes agree, so look at what follows: gradients from the output back, then the others."""
        departed = [one for one in self.findings.differences if one.error > self.findings.limit]
        gradients = [one for one in departed if one.kind == "gradient"]
        if not departed or departed[0].kind == "loss":
            return "the loss" if departed else None
        first = gradients[-1] if gradients else departed[0]
        return f"the {first.kind} of {first.name}"

    def _state(self) -> State:
        executor = self._executor
        whole = state.gathered(executor, state.state_tensors(executor))
        if (centers := executor.centers) is not None:
            for key, rows in state.gathered_rows(executor, centers.table.tensors).items():
                name = f"{TRAINED}/{CENTERS}" if key == WEIGHT else f"optimizer/{CENTERS}/{key}"
                whole[name] = rows.to(centers.table.wide)
        return whole

    def _whole_batch(self, step: int) -> Batch:
        return next(self._assembly.load(Loader(0), range(self._layout.batch_size), range(step, step + 1)))

    def _first_gradients(self) -> Gradients:
        task = self._assembly.task
        start = {f"{w}/{name}": t for w in (TRAINED, *task.ema_models) for name, t in task.network.state_dict().items()}
        start |= {f"task/{name}": tensor for name, tensor in task.state.items()}
        if task.centers is not None:
            start[f"{TRAINED}/{CENTERS}"] = task.centers.initial(range(task.centers.classes))
        return self._in_fp32.gradients(start, self._whole_batch(0), 1.0)


def _by_key(actual: State, expected: State) -> dict[str, float]:
    """First and second moments have scales of their own, so neither may set the other's floor."""
    keys = dict.fromkeys(name.rpartition("/")[2] for name in expected)
    groups = ({name: tensor for name, tensor in expected.items() if name.endswith(f"/{key}")} for key in keys)
    return {name: error for group in groups for name, error in errors(actual, group).items()}

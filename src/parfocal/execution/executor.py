"""The one executor: it makes a task's steps on any layout."""

import copy
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parfocal.core.contracts import TRAINED, Batch, Loss, Task, Tensors, all_tensors, first_tensor, map_tensors
from parfocal.core.errors import BadInputError, DivergedError, first_line
from parfocal.core.seeding import borrowed_globals, derive_seed
from parfocal.core.system.transfers import download
from parfocal.distributed.mesh import Mesh
from parfocal.execution.centers.step import SplitCenters
from parfocal.execution.copy_stream import CopyStream
from parfocal.execution.divergence import first_non_finite
from parfocal.execution.micro_batches import Accumulation, Flow, Pipeline, Work
from parfocal.execution.network.fixed_networks import in_precision
from parfocal.execution.network.placement import PlacedNetwork
from parfocal.execution.out_of_memory import memory_explained
from parfocal.execution.runner import BatchRunner, EvalLoader
from parfocal.execution.step_metrics import MetricSums, Reading, StepSums
from parfocal.execution.update.ema import EmaUpdater
from parfocal.execution.update.loss_scaler import LossScaler
from parfocal.execution.update.optimizer_step import OptimizerStep, clip_factor
from parfocal.execution.update.running_means import RunningMeans
from parfocal.execution.update.running_statistics import RunningStatistics
from parfocal.execution.update.user_optimizer_step import UserOptimizerStep
from parfocal.layout.devices import holds_back_steps
from parfocal.layout.partition import Values
from parfocal.models.analysis.profile import NetworkProfile, buffers_kept
from parfocal.models.layers.noise import sample_keys
from parfocal.optim.optimizers import Optimization

FAILURES_TO_DIVERGE = 10
_COUNT = "loss/count"


@dataclass(frozen=True)
class Pending:
    """A step whose gradients are on the parameters, and which has changed nothing yet."""

    batch: Batch
    means: dict[str, Tensor]
    """Of the loss and the task's statistics."""
    terms_per_sample: Tensor | None
    """For a loss with its own count, which is known only after the last pass: the gradients are this much too large."""


class Executor:
    def __init__(self, task: Task, profile: NetworkProfile, optimization: Optimization, mesh: Mesh, seed: int) -> None:
        self.mesh, self._layout, self._task, self._seed = mesh, mesh.layout, task, seed
        copies = {
            name: PlacedNetwork(copy.deepcopy(task.network), profile, mesh, one)
            for name, one in task.ema_models.items()
        }
        trained = PlacedNetwork(task.network, profile, mesh, repeats_inputs=task.repeats_inputs)
        self.placed = {TRAINED: trained, **copies}
        self._has_user_optimizer = optimization.settings.is_users
        kind = UserOptimizerStep if self._has_user_optimizer else OptimizerStep
        self.optimizer_step = kind(optimization, trained.weights, mesh)
        self.scaler = LossScaler(self._layout.precision.name, self._layout.settings.loss_scale, mesh.device)
        self.metric_sums = MetricSums()
        is_stepped_apart = not self.optimizer_step.is_fused or task.centers is not None
        counts_on_host = is_stepped_apart and optimization.settings.name not in ("sgd", "nesterov")
        often_skips = self._layout.precision.name == "fp16"
        must_read = self._has_user_optimizer or (often_skips and counts_on_host) or not holds_back_steps(mesh.device)
        self.reads_each_step = mesh.device.type == "cpu" or must_read
        """Elsewhere a read would stall the device, so the device itself holds back a step that is not finite. It
        cannot hold back an optimizer that counts its steps in Python, which matters where fp16 skips many."""
        self.latest_loss = math.nan
        """Known only where each step is read."""
        self._to_device = CopyStream(mesh.device)
        self._ema_models = [
            EmaUpdater(task.ema_models[n], copies[n], trained, self.optimizer_step.masters) for n in copies
        ]
        self._in_passes = nn.ModuleList(
            self.placed[name].network for name in dict.fromkeys(p.weights for p in task.passes)
        )
        self.task_state = task.state = {name: tensor.to(mesh.device) for name, tensor in task.state.items()}
        self._statistics = RunningStatistics(self._in_passes, mesh)
        self._means, self._sums = RunningMeans(trained.network, mesh), StepSums(mesh)
        wide = torch.promote_types(next(task.network.parameters(), torch.empty(0)).dtype, torch.float32)
        self.centers = SplitCenters(task.centers, optimization, mesh, seed, wide) if task.centers else None
        self._clip = optimization.settings.clip
        self._flow: Flow = Accumulation(trained.entry, mesh)
        if mesh.pipeline is not None:
            self._flow = Pipeline(trained.entry, mesh, [one.is_trained for one in task.passes])
        self._latest: Batch | None = None
        self._counts_given: set[bool] = set()

    def batches(self, load: Callable[[range, range], Generator[Batch]], steps: range) -> Generator[Batch]:
        """This process's batches, from `load(rows, steps)`. Its rows are widened to whole groups of the task."""
        own, group = self._layout.rows(self.mesh.replica), self._task.sample_group
        rows = range(own.start // group * group, -(-own.stop // group) * group)
        if self.mesh.is_first or (self.mesh.is_last and self._task.loss_reads_images):
            return load(rows, steps)
        blank = torch.zeros(len(rows), dtype=torch.int64)
        labels = blank if (targets := self._task.train_targets) is None else targets[blank]
        return (Batch((), labels, blank, step, rows.start) for step in steps)

    def step(self, batch: Batch) -> None:
        self.apply(self.backward(batch))

    def backward(self, batch: Batch) -> Pending:
        on_host, batch = batch, self._with_labels(self._to_device(batch))
        work = Work(partial(self._inputs, batch), partial(self._forward, batch.step), partial(self._loss, batch))
        self._task.adjust(self.placed[TRAINED].network, batch.step)
        # DDP regroups its buckets after its first pass, which changes the order in which three or more replicas
        # are summed. A pass that is thrown away makes a resumed run round as the undisturbed one does.
        settles_buckets = self._latest is None and self._layout.replicas > 2 and self._layout.shards == 1
        if self._latest is None:
            with buffers_kept(self._in_passes), borrowed_globals():
                self._flow.prepare(work)
        self._latest = on_host
        for _ in range(1 + settles_buckets):
            self.optimizer_step.discard_gradients()
            self._sums.clear()
            if self.centers is not None:
                self.centers.begin(on_host)
            with (
                memory_explained(self._layout),
                self._seeded("unkeyed", batch.step, self.mesh.process_group.rank),
                self._statistics.collecting(),
                self._means.collecting(),
                in_precision(self._task.fixed_networks, self.mesh),
            ):
                self._flow.run(work)
        self.placed[TRAINED].finish_reduction()
        sums, size = self._sums.reduced(), self._layout.batch_size
        names = [name for name in sums if name != _COUNT]
        means = dict(zip(names, torch._foreach_div([sums[name] for name in names], size), strict=True))
        if _COUNT not in sums:
            return Pending(batch, means, None)
        count = sums[_COUNT].masked_fill(sums[_COUNT] == 0, torch.inf)  # which makes the loss and the gradient 0
        return Pending(batch, means | {"loss": sums["loss"] / count}, count / size)

    def apply(self, pending: Pending) -> None:
        step, means = pending.batch.step, pending.means
        frozen = self._task.frozen(step)
        self.optimizer_step.discard_gradients(frozen)
        norm, factors, centers_factor = self._measure(pending.terms_per_sample)
        finite = norm + means["loss"].abs() < torch.inf
        metrics = {**self._task.figures(means), "grad_norm": norm}
        self.metric_sums.add(metrics, finite, self.scaler.excuses(means["loss"]))
        applies = bool(finite) if self.reads_each_step else True
        if self.reads_each_step:
            self.latest_loss = float(means["loss"])
        if applies:
            unread = None if self.reads_each_step else finite
            if self.centers is not None:
                self.centers.step(step, self.optimizer_step.steps_taken, centers_factor, unread)
            # Alike on all replicas, or an optimizer that draws would take them apart.
            with self._seeded("optimizer", step) if self._has_user_optimizer else nullcontext():
                self.optimizer_step.step(step, factors, unread, frozen)
            for name, value in self._task.next_state(means).items():
                self.task_state[name].copy_(value.where(finite, self.task_state[name]))
            self._statistics.commit(finite)
            self._means.commit(finite)
            for ema_model in self._ema_models:
                ema_model.move(step, unread)
        self.optimizer_step.discard_gradients()
        if not applies:
            self.check_health()
        self.scaler.record(finite)

    def read(self) -> Reading:
        """What the steps since the last call have reported. This waits for the device."""
        return self.ask()()

    def ask(self) -> Callable[[], Reading]:
        """The same, to be called once the next step is queued, so that the device has work while the host waits."""
        sums, scale = self.metric_sums.ask(), download(torch.as_tensor(self.scaler.scale))

        def reading() -> Reading:
            if (found := sums()).failing >= FAILURES_TO_DIVERGE:
                self.check_health()
            return replace(found, loss_scale=float(scale()))

        return reading

    def is_healthy(self) -> bool:
        return not self.metric_sums.failing

    def check_health(self, failures_allowed: int = FAILURES_TO_DIVERGE - 1) -> None:
        if (failures := self.metric_sums.failing) > failures_allowed and (batch := self._latest) is not None:
            where = first_non_finite(
                self._task.network,
                self.optimizer_step.weights,
                self.mesh.process_group,
                lambda: self.backward(batch).means["loss"],
            )
            fix = "Lower optimizer.lr, lengthen schedule.warmup or set optimizer.clip"
            if self._layout.precision.name == "fp16":
                fix += "; or try execution.precision=bf16, or another execution.loss_scale"
            raise DivergedError(
                f"Training diverged: the last {failures} steps, up to step {batch.step + 1}, were not finite. "
                f"{where} {fix}. The last good checkpoint is kept.",
                step=batch.step + 1 - failures,
            )

    def runner(self, weights: str, eval_loader: EvalLoader) -> BatchRunner:
        placed = self.placed[weights]
        return BatchRunner(placed.infer, eval_loader, self.mesh.process_group, self.mesh, placed.evaluating)

    def _measure(self, terms_per_sample: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradient's norm, the network's factors, and the centres' one. Unclipped centres stay out of the norm."""
        terms = 1.0 if terms_per_sample is None else terms_per_sample
        if self.centers is None or not self.centers.is_clipped:
            centers_factor = None if terms_per_sample is None else terms_per_sample.reciprocal()
            return *self.optimizer_step.measure(self.scaler.scale * terms), centers_factor
        squares = self.centers.squared_norm() / terms**2
        norm, factors = self.optimizer_step.measure(self.scaler.scale * terms, squares)
        return norm, factors, clip_factor(self._clip, norm if self._clip.scope == "global" else squares.sqrt()) / terms

    def _inputs(self, batch: Batch, rows: range) -> list[Values]:
        return [(inputs,) for inputs in self._task.inputs(batch, rows)]

    def _forward(self, step: int, inputs: list[Values], rows: range) -> list[Values]:
        first = step * self._layout.batch_size
        outputs = []
        for one, values in zip(self._task.passes, inputs, strict=True):
            placed, keys = self.placed[one.weights], None
            if one.is_trained and placed.profile.drawing:
                views = range(one.first_view, one.first_view + one.views)
                keys = sample_keys(self._seed, range(first + rows.start, first + rows.stop), views)
                keys = placed.random_layers.on_device(keys, self.mesh.device)
            count = len(rows) * one.views
            outputs.append(placed.run(values, count, keys) if one.is_trained else placed.infer(values, count))
        return outputs

    def _loss(self, batch: Batch, outputs: list[Values], rows: range) -> Tensor:
        wide = [map_tensors(_widened, output) for (output,) in outputs]
        named = [tensor for output in wide if isinstance(output, Mapping) for tensor in output.values()]
        if self.centers is not None:
            wide += self.centers.score(first_tensor(wide[0]), batch.labels[batch.local(rows)])
        loss = self._loss_of_task(wide, batch, rows)
        total = loss.total
        self._sums.add({"loss": total, **loss.statistics})
        if loss.count is not None:
            self._sums.add({_COUNT: loss.count if isinstance(loss.count, Tensor) else total.new_full((), loss.count)})
        # Replicas and stages wait for the gradients of outputs that the loss did not read, so these get zeros.
        for tensor in named if total.requires_grad else (tensor for output in wide for tensor in all_tensors(output)):
            total = total + tensor.flatten()[:0].sum() if tensor.requires_grad else total
        # DDP and FSDP take the mean over replicas, which completes the division by the whole batch.
        return total * (self.scaler.scale / self._layout.share)

    def _loss_of_task(self, outputs: list[Tensors], batch: Batch, rows: range) -> Loss:
        try:
            loss = self._task.loss(outputs, batch, rows)
        except (AttributeError, KeyError, TypeError) as error:
            if not (names := [name for output in outputs if isinstance(output, Mapping) for name in output]):
                raise
            raise BadInputError(
                f"The network returns the named tensors {', '.join(dict.fromkeys(names))}, and the task's loss fails "
                f"on them ({type(error).__name__}: {first_line(error)}). If it needs one tensor, turn off auxiliary "
                "outputs in model.args."
            ) from error
        self._counts_given.add(loss.count is not None)
        if len(self._counts_given) > 1:
            raise BadInputError("The task's loss has a count for some samples and none for others. Give it every time.")
        return loss

    def _with_labels(self, batch: Batch) -> Batch:
        """Only the first stage reads images, so only it knows which were replaced, and with what label."""
        mesh = self.mesh
        if mesh.pipeline is None:
            return batch
        labels = batch.labels.clone()
        dist.broadcast(labels, mesh.rank_of_stage(0), group=mesh.pipeline)
        return replace(batch, labels=labels)

    @contextmanager
    def _seeded(self, *purpose: str | int) -> Iterator[None]:
        """A draw that sample keys do not cover at least repeats after a resume on the same layout."""
        seed = derive_seed(self._seed, *purpose)
        if self.mesh.device.type in ("cuda", "xpu", "mps"):
            getattr(torch, self.mesh.device.type).manual_seed(seed)
        with borrowed_globals(seed):
            yield


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)) if tensor.is_floating_point() else tensor

"""The plain PyTorch loop that a layout is compared with.

It imports nothing from `execution`. It shares with it only what defines the result: the task's inputs and loss, each
sample's masks, and the optimizer's settings.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from parfocal.config.recipe import Recipe
from parfocal.config.sections.execution import Half
from parfocal.config.sections.fields import decided
from parfocal.core.contracts import (
    CENTERS,
    TRAINED,
    Batch,
    ClassCenters,
    Task,
    Tensors,
    call_network,
    first_tensor,
    floats_as,
    map_tensors,
)
from parfocal.core.patterns import outermost, select
from parfocal.kernels import cpu_half
from parfocal.kernels.strided_pointwise import stride_first
from parfocal.models.freeze import batch_norms, set_training
from parfocal.models.layers.dropout import RandomLayers
from parfocal.models.layers.embedding import unit_length
from parfocal.models.layers.fp32_norms import wide_norms
from parfocal.models.layers.noise import sample_keys
from parfocal.models.layers.running_means import moving_means
from parfocal.optim.optimizers import Optimization
from parfocal.optim.user_state import state_by_parameter, tensors_by_key

State = dict[str, Tensor]
"""Named as in a checkpoint: `raw/NAME`, `EMA_MODEL/NAME` and `optimizer/NAME/KEY`."""

_SAMPLES_AT_ONCE = 7
"""Few, to fit where the layout needs recomputation or shards; and a number that no layout is likely to share."""


@dataclass(frozen=True)
class Gradients:
    loss: float
    by_name: dict[str, Tensor]
    buffers: State
    """What the passes themselves move, after the step: their networks' buffers, and the task's state."""


class Reference:
    def __init__(
        self,
        task: Task,
        recipe: Recipe,
        random_layers: Mapping[str, int],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """Copies the task's network, so it must be made before an executor takes that over."""
        self._task, self._recipe, self._device = copy.copy(task), recipe, device
        self._half = half = dtype if dtype.itemsize < 4 else None
        self._wide = torch.promote_types(dtype, torch.float32)
        used = {TRAINED, *(one.weights for one in task.passes)}
        self._networks = {name: copy.deepcopy(task.network).to(device, self._wide) for name in used}
        self.network = self._networks[TRAINED]
        if device.type == "cpu":
            stride_first(self.network)
        self._masks = RandomLayers(self.network, random_layers, recipe.train.masks)
        for name, network in self._networks.items():
            set_training(network, name == TRAINED, () if name == TRAINED else task.ema_models[name].training_modules)
            if half is not None:
                if recipe.execution.uses("cpu_half") and cpu_half.is_slow(device, half):
                    cpu_half.compute_in_fp32(network)  # PyTorch's own kernels would also round their sums otherwise
                _set_precision(network, recipe.execution.half, half, device, trained=name == TRAINED)

    def gradients(self, state: State, batch: Batch, loss_scale: float) -> Gradients:
        """The gradient of the mean loss at `state`, one BatchNorm group after another."""
        for name, network in self._networks.items():
            network.load_state_dict({key: t for key, t in part_of(state, name).items() if key != CENTERS})
        self._task.adjust(self.network, batch.step)
        size, batch = self._recipe.train.batch, batch.to(self._device)
        group: int = decided(self._recipe.train.norm_batch) if batch_norms(self.network) else _SAMPLES_AT_ONCE
        weights: State = {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}
        if self._task.centers is not None:
            weights[CENTERS] = state[f"{TRAINED}/{CENTERS}"].to(self._device, self._wide, copy=True).requires_grad_()
        totals = {name: torch.zeros_like(state[f"{TRAINED}/{name}"]) for name in weights}
        self._task.state = {
            name: tensor.to(self._device, self._wide) for name, tensor in part_of(state, "task").items()
        }
        means: dict[str, Tensor] = {}
        count = 0.0
        with _statistics_of_groups(nn.ModuleList(self._networks.values()), size // group), _means_moved(self.network):
            for rows in (range(start, min(start + group, size)) for start in range(0, size, group)):
                outputs = self._outputs(batch, rows)
                if self._task.centers is not None:
                    outputs += _plain_softmax(
                        self._task.centers, weights[CENTERS], first_tensor(outputs[0]), batch, rows
                    )
                loss = self._task.loss(outputs, batch, rows)
                for name, total in {"loss": loss.total, **loss.statistics}.items():
                    means[name] = means.get(name, 0) + total.detach() / size
                count += len(rows) if loss.count is None else float(loss.count)
                if not loss.total.requires_grad:  # nothing of these rows counts
                    continue
                found = torch.autograd.grad(
                    loss.total / size * loss_scale, list(weights.values()), materialize_grads=True
                )
                for total, gradient in zip(totals.values(), found, strict=True):
                    total += gradient.to(total) / loss_scale
        for mean in (means["loss"], *totals.values()):
            mean *= size / count if count else 0
        moved = {f"task/{name}": tensor for name, tensor in self._task.next_state(means).items()}
        for owner, network in self._networks.items():
            moved |= {
                f"{owner}/{name}": buffer for name, buffer in network.named_buffers() if f"{owner}/{name}" in state
            }
        return Gradients(float(means["loss"]), totals, {name: t.to("cpu", copy=True) for name, t in moved.items()})

    def _outputs(self, batch: Batch, rows: range) -> list[Tensors]:
        first, outputs = batch.step * self._recipe.train.batch, []
        for one, stacked in zip(self._task.passes, self._task.inputs(batch, rows), strict=True):
            by_view = []
            for view, inputs in enumerate(_by_view(stacked, one.views), start=one.first_view):
                keys = sample_keys(
                    self._recipe.seed, range(first + rows.start, first + rows.stop), range(view, view + 1)
                )
                with (
                    self._masks.keyed(keys.to(self._device)),
                    torch.set_grad_enabled(one.is_trained),
                    torch.autocast(self._device.type, self._half, enabled=self._half is not None),
                    nullcontext() if self._half is None else wide_norms(self._device),
                ):
                    by_view.append(call_network(self._networks[one.weights], floats_as(self._wide, inputs)))
            outputs.append(floats_as(self._wide, _stacked(by_view)))
        return outputs


class UsersOptimizer:
    """A user's optimizer, made once as in a plain loop. It gets the layout's gradients, so their states stay close."""

    def __init__(self, optimization: Optimization) -> None:
        self._optimization = optimization
        self._weights: State = {}

    def step(self, weights: State, step: int) -> dict[str, State]:
        """Step these weights by their gradients, and give the state's tensors for each."""
        if not self._weights:
            self._weights = {name: nn.Parameter(weight.contiguous().clone()) for name, weight in weights.items()}
            self._optimizer = self._optimization.build(self._weights, fused=False)
        for name, own in self._weights.items():
            own.detach().copy_(weights[name])
            own.grad = torch.empty_like(own).copy_(weights[name].grad)  # type: ignore[arg-type]
        self._optimization.set_step(self._optimizer, step)
        self._optimizer.step()
        for name, own in self._weights.items():
            weights[name].copy_(own.detach())
        return {name: tensors_by_key(one) for name, one in state_by_parameter(self._optimizer, self._weights).items()}


def stepped(
    before: State,
    gradients: Mapping[str, Tensor],
    buffers: State,
    task: Task,
    optimization: Optimization,
    batch: Batch,
    applied: int,
    users: UsersOptimizer | None = None,
) -> State:
    """The state after clipping these gradients, one step of the optimizer, and moving the EMA models."""
    step, centers = batch.step, task.centers
    after = {name: tensor.clone() for name, tensor in before.items()}
    after |= buffers
    weights = {name: after[f"{TRAINED}/{name}"] for name in gradients}
    for name, weight in weights.items():
        weight.grad = gradients[name].clone()
    if (clip := optimization.settings.clip).norm is not None:
        together: dict[object, list[Tensor]] = {}
        for name, weight in weights.items():
            own_group = name if name == CENTERS else optimization.scales[name]
            if name != CENTERS or (centers and centers.clipped):
                together.setdefault({"global": None, "group": own_group, "tensor": name}[clip.scope], []).append(weight)
        for clipped in together.values():
            norm = float(nn.utils.get_total_norm([weight.grad for weight in clipped if weight.grad is not None]))
            for weight in clipped:
                weight.grad = weight.grad * min(clip.max_factor, clip.norm / (norm + 1e-6))  # type: ignore[operator, assignment]
    moments = users.step(weights, step) if users else _stock_step(optimization, weights, after, step, applied)
    after |= {f"optimizer/{name}/{key}": value for name in weights for key, value in moments[name].items()}
    if centers is not None and not centers.dense_update:
        sampled = centers.sample(step, batch.labels, range(centers.classes))
        for name in (name for name in before if CENTERS in name.split("/")):
            after[name] = before[name].index_copy(0, sampled, after[name][sampled])
    for ema_name, ema_model in task.ema_models.items():
        for name in (*(weights.keys() - {CENTERS}), *(() if ema_model.buffers == "own" else part_of(buffers, TRAINED))):
            own, trained, kept = before[f"{ema_name}/{name}"], after[f"{TRAINED}/{name}"], ema_model.decay(step)
            is_averaged = name in weights or (ema_model.buffers == "average" and ".running_" in f".{name}")
            after[f"{ema_name}/{name}"] = kept * own + (1 - kept) * trained if is_averaged else trained
    return after


def part_of(state: State, prefix: str) -> State:
    return {name.removeprefix(f"{prefix}/"): tensor for name, tensor in state.items() if name.startswith(f"{prefix}/")}


def _stock_step(optimization: Optimization, weights: State, state: State, step: int, applied: int) -> dict[str, State]:
    optimizer = optimization.build(weights, fused=False)
    optimization.set_step(optimizer, step)
    for name, weight in weights.items():
        optimizer.state[weight] = part_of(state, f"optimizer/{name}")
        if name == CENTERS:
            optimizer.state[weight]["step"] = torch.tensor(float(applied))
    for group in optimizer.param_groups:
        group["step"] = torch.tensor(float(applied))
    optimizer.step()
    return {
        name: {k: v for k, v in optimizer.state[weight].items() if v is not None} for name, weight in weights.items()
    }


def _by_view(stacked: Tensors, views: int) -> list[Tensors]:
    return [map_tensors(partial(_view_of, views, view), stacked) for view in range(views)]


def _view_of(views: int, view: int, stacked: Tensor) -> Tensor:
    return stacked.chunk(views)[view]


def _stacked(by_view: list[Any]) -> Tensors:
    if isinstance(by_view[0], Tensor):
        return torch.cat(by_view)
    return {name: torch.cat([outputs[name] for outputs in by_view]) for name in by_view[0]}


def _plain_softmax(
    centers: ClassCenters, rows: Tensor, embeddings: Tensor, batch: Batch, samples: range
) -> list[Tensor]:
    sampled = centers.sample(batch.step, batch.labels.cpu(), range(centers.classes)).to(rows.device)
    cosines = unit_length(embeddings) @ unit_length(rows[sampled]).T
    labels = torch.searchsorted(sampled, batch.labels[batch.local(samples)])
    logits = cosines.scatter(1, labels[:, None], centers.margin(cosines.gather(1, labels[:, None]))) * centers.scale
    return [nn.functional.cross_entropy(logits, labels, reduction="none"), cosines.argmax(1) == labels]


@contextmanager
def _statistics_of_groups(network: nn.Module, groups: int) -> Iterator[None]:
    """Let stock BatchNorm take the plain mean over its calls, then blend that in once."""
    norms: list[Any] = [norm for norm in batch_norms(network).values() if norm.track_running_stats]
    earlier = [(norm.momentum, copy.deepcopy(norm.state_dict())) for norm in norms]
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None
    yield
    for norm, (momentum, state) in zip(norms, earlier, strict=True):
        was_called, tracked = bool(norm.num_batches_tracked), int(state["num_batches_tracked"])
        share = groups / (tracked + groups) if momentum is None else 1 - (1 - momentum) ** groups
        for name in ("running_mean", "running_var"):
            getattr(norm, name).copy_(state[name] + was_called * share * (getattr(norm, name) - state[name]))
        norm.num_batches_tracked.fill_(tracked + was_called * groups)
        norm.momentum = momentum


@contextmanager
def _means_moved(network: nn.Module) -> Iterator[None]:
    means = moving_means(network)
    for mean in means:
        mean.total, mean.count = torch.zeros_like(mean.value), 0
    yield
    for mean in means:
        if mean.count and mean.total is not None:
            mean.value += mean.share * (mean.total / mean.count - mean.value)
        mean.total = None


def _set_precision(network: nn.Module, half: Half, dtype: torch.dtype, device: torch.device, *, trained: bool) -> None:
    modules = {name: m for name, m in network.named_modules() if not isinstance(m, nn.ModuleList | nn.ModuleDict)}
    never = select(half.never, list(filter(None, modules)), "execution.half.never")
    always = select(half.always, list(filter(None, modules)), "execution.half.always") if trained else set()
    for name, module in modules.items():
        is_usual = trained and half.weights and name not in never and "Norm" not in type(module).__name__
        if (is_usual or name in always) and not isinstance(module, _NormBase):
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.to(dtype)

    def forced(forward: Any, to: torch.dtype, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, enabled=False):
            return forward(
                *(a.to(to) if isinstance(a, Tensor) and a.is_floating_point() else a for a in args), **kwargs
            )

    for names, to in ((never, torch.float32), (always, dtype)):
        for name in outermost(names):
            modules[name].forward = partial(forced, modules[name].forward, to)

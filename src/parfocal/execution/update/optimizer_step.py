"""From reduced gradients to new weights: the norm, unscaling, clipping and the optimizer, all in fp32."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from parfocal.config.sections.optimization import Clip
from parfocal.distributed.mesh import Mesh, summed
from parfocal.distributed.shards import gradient_of, local
from parfocal.optim.optimizers import FUSABLE, Optimization

_MOMENTUM_KEYS = ("momentum_buffer", "exp_avg")
_VALUES_AT_ONCE = 1 << 24
"""Where a step needs copies, such as of half tensors in fp32, it takes this much at a time."""


class OptimizerStep:
    """Holds the optimizer's state by parameter name, which is what frees a checkpoint from its layout."""

    def __init__(self, optimization: Optimization, weights: Mapping[str, Tensor], mesh: Mesh) -> None:
        self._optimization, self._mesh, self._precision = optimization, mesh, mesh.layout.precision
        self.weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        keeps_masters = self._precision.half.master_weights
        self.masters = {n: w.detach().float() for n, w in self.weights.items() if keeps_masters and w.itemsize < 4}
        self._state: dict[str, dict[str, Tensor]] = {name: {} for name in self.weights}
        self.steps_taken = 0
        name = optimization.settings.name
        is_sharded_sgd = mesh.layout.shards > 1 and name in ("sgd", "nesterov")  # which has no fused form
        self.is_fused = name in FUSABLE and mesh.device.type != "meta" and not is_sharded_sgd
        self._groups = sorted(set(optimization.scales.values()))
        own_groups = [self._groups.index(optimization.scales[name]) for name in self.weights]
        self._group_of = torch.tensor(own_groups, dtype=torch.int64).to(mesh.device)

    @property
    def state(self) -> dict[str, dict[str, Tensor]]:
        """The optimizer's tensors by parameter and key. They share memory with the live ones."""
        return self._state

    def measure(self, scale: Tensor | float, more_squares: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The norm of the whole unscaled gradient, and each tensor's factor that unscales and clips it, if any.

        The gradients are `scale` times too large. `more_squares` is the squared norm of a part that is not here.
        """
        gradients = [local(gradient_of(weight)) for weight in self.weights.values()]
        is_scaled = isinstance(scale, Tensor) or scale != 1
        if gradients:
            wide = torch.promote_types(gradients[0].dtype, torch.float32)
            norms = torch.stack(torch._foreach_norm(gradients, 2, dtype=wide))
            squares = summed((norms / scale if is_scaled else norms).square(), self._mesh.shards).float()
        else:
            squares = torch.zeros(0, device=self._mesh.device)
        clip, total = self._optimization.settings.clip, summed(squares.sum(), self._mesh.pipeline)
        norm = (total if more_squares is None else total + more_squares).sqrt()
        if clip.norm is None:
            return norm, torch.ones_like(squares) / scale if is_scaled else None
        if clip.scope == "group":
            by_group = squares.new_zeros(len(self._groups)).index_add_(0, self._group_of, squares)
            squares = summed(by_group, self._mesh.pipeline)[self._group_of]
        return norm, clip_factor(clip, norm.expand_as(squares) if clip.scope == "global" else squares.sqrt()) / scale

    @torch.no_grad()
    def step(self, step: int, factors: Tensor | None, finite: Tensor | None, frozen: Collection[str] = ()) -> None:
        """Step the weights. `finite` is given where only the device knows whether the gradients can be used."""
        clip = self._optimization.settings.clip
        factor_of = {} if factors is None else dict(zip(self.weights, factors.unbind(), strict=True))
        for names in self._chunks(frozen):
            wide = {name: self._wide_weight(name) for name in names}
            for name, weight in wide.items():
                weight.grad = _at_least_fp32(gradient_of(self.weights[name]))
            gradients = [local(gradient_of(weight)) for weight in wide.values()]
            if factors is not None and (clip.norm is None or clip.scope == "global"):
                torch._foreach_mul_(gradients, factors[0])
            elif factors is not None:
                torch._foreach_mul_(gradients, [factor_of[name] for name in names])
            with nullcontext() if finite is None or self.is_fused else self._undone_unless(finite, wide):
                self._run_optimizer(wide, step, finite)
            for name, weight in wide.items():
                weight.grad = None
                if self.weights[name].dtype != weight.dtype:
                    local(self.weights[name]).copy_(local(weight))
        self.steps_taken += 1

    def discard_gradients(self, names: Collection[str] | None = None) -> None:
        for name, weight in self.weights.items():
            if names is None or name in names:
                weight.grad = None

    def outline(self) -> dict[str, Any] | None:
        """What `make_room` needs beside the shapes of the stored tensors, for JSON. All processes must call."""
        return None

    def make_room(self, shapes: Mapping[str, Mapping[str, tuple[int, ...]]], outline: Any) -> None:
        """Put blank tensors in `state` for a checkpoint's, whose shapes are given by parameter and key."""
        for name, weight in self.weights.items():
            for key, shape in shapes.get(name, {}).items():
                if key == "step" or shape != tuple(weight.shape):
                    blank = torch.zeros(shape, device=self._mesh.device if self.is_fused else "cpu")
                else:
                    blank = torch.zeros_like(weight, dtype=self._stored_dtype(key, weight), requires_grad=False)
                self._state[name][key] = blank

    @contextmanager
    def _undone_unless(self, finite: Tensor, wide: dict[str, Tensor]) -> Iterator[None]:
        """Only fused optimizers can skip a step without the host's knowing."""

        def moving() -> dict[tuple[str, str], Tensor]:
            parts = ((name, key, t) for name in wide for key, t in (("", wide[name]), *self._state[name].items()))
            return {(name, key): local(tensor) for name, key, tensor in parts if key != "step"}

        before = {place: tensor.clone() for place, tensor in moving().items()}
        yield
        for place, tensor in moving().items():
            tensor.copy_(tensor.where(finite, before.get(place, 0)))

    def _chunks(self, frozen: Collection[str]) -> Iterator[list[str]]:
        half = self._precision.half
        copies = half.weights or half.gradients or half.optimizer_state or half.always or not self.is_fused
        names: list[str] = []
        values = 0
        for name in (name for name in self.weights if name not in frozen):
            names.append(name)
            values += self.weights[name].numel()
            if copies and values >= _VALUES_AT_ONCE:
                yield names
                names, values = [], 0
        if names:
            yield names

    def _wide_weight(self, name: str) -> Tensor:
        """The weight in fp32: its master, itself, or a passing copy."""
        return self.masters[name] if name in self.masters else _at_least_fp32(self.weights[name].detach())

    def _run_optimizer(self, wide: dict[str, Tensor], step: int, finite: Tensor | None) -> None:
        optimizer = self._optimization.build(wide, fused=self.is_fused)
        self._optimization.set_step(optimizer, step)
        for name, weight in wide.items():
            optimizer.state[weight] = {key: _at_least_fp32(value) for key, value in self._state[name].items()}
            if isinstance(optimizer, torch.optim.SGD) and optimizer.defaults["momentum"] and not self._state[name]:
                # A fused first step that is skipped would leave these uninitialised.
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        for group in optimizer.param_groups:
            group["step"] = torch.tensor(float(self.steps_taken), device="cpu")  # LAMB counts per group
        if finite is not None and self.is_fused:
            optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
        optimizer.step()
        for name, weight in wide.items():
            stored = optimizer.state[weight].items()
            self._state[name] = {
                k: v if k == "step" else v.to(self._stored_dtype(k, weight)) for k, v in stored if v is not None
            }

    def _stored_dtype(self, key: str, weight: Tensor) -> torch.dtype:
        is_half = self._precision.half.optimizer_state and key in _MOMENTUM_KEYS
        return self._precision.dtype if is_half else torch.promote_types(weight.dtype, torch.float32)


def clip_factor(clip: Clip, norm: Tensor) -> Tensor:
    return ((clip.norm or 0) / (norm + 1e-6)).clamp_max(clip.max_factor)


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor

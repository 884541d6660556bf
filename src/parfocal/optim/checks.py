"""What a user's optimizer can do, found by stepping it on a few small tensors before a run starts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from parfocal.core.contracts import CENTERS
from parfocal.core.errors import BadInputError, first_line
from parfocal.core.seeding import borrowed_globals
from parfocal.optim.groups import Scales
from parfocal.optim.optimizers import Optimization
from parfocal.optim.user_state import OWN, ParameterState, outline_of, restore_blank, state_by_parameter, tensors_by_key

_STEPS = 6
_LONGEST_AXIS = 130
"""Some optimizers treat a matrix otherwise from 128 rows and columns on."""

Weights = dict[str, Tensor]


def check_optimizer(optimization: Optimization, network: nn.Module, stages: int, shards: int) -> None:
    """Refuse a user's optimizer that a resume or this layout would make compute something else."""
    if not optimization.settings.is_users:
        return
    name, start = optimization.settings.name, _small_weights(network)
    if CENTERS in optimization.scales:
        raise BadInputError("Class centres are updated by row, so optimizer.name must be an SGD or an Adam.")
    whole = _Trial(optimization, start).run(range(_STEPS))
    if not whole.agrees_with(
        _Trial(optimization, start).run(range(_STEPS // 2)).resumed().run(range(_STEPS // 2, _STEPS))
    ):
        raise BadInputError(
            f"optimizer.name: {name} keeps something outside its `state` and `param_groups`, so a run could not be "
            "resumed. Keep it in one of them."
        )
    one_stage = {key: weight for key, weight in start.items() if key.startswith("first")}
    if stages > 1 and not whole.agrees_with(_Trial(optimization, one_stage).run(range(_STEPS))):
        raise BadInputError(
            f"optimizer.name: in {name} one parameter's step depends on the others, and a pipeline stage has only its "
            "own. Use execution.pipeline=[]."
        )
    if shards > 1 and not _works_value_by_value(optimization, start, whole):
        raise BadInputError(
            f"optimizer.name: in {name} one value's step depends on the others, and a shard has only some rows of each "
            "parameter. Use execution.shard=false."
        )


def state_bytes_per_value(optimization: Optimization, network: nn.Module) -> float:
    """Exact where the state is shaped as the weights, else a guess."""
    trial = _Trial(optimization, _small_weights(network)).run(range(2))
    kept = [
        tensor for one in trial.state.values() for tensor in tensors_by_key({OWN: one[OWN]}).values() if tensor.ndim
    ]
    return sum(tensor.nbytes for tensor in kept) / max(1, sum(weight.numel() for weight in trial.weights.values()))


def _works_value_by_value(optimization: Optimization, start: Weights, whole: "_Trial") -> bool:
    """A norm may decide a branch that these gradients never take, as in AdamP, so none may even be computed."""
    half = _Trial(optimization, start, _half)
    with _Reductions() as reductions:  # type: ignore[no-untyped-call]
        half.run(range(_STEPS))
    kept = ((name, t) for name, one in half.state.items() for t in tensors_by_key({OWN: one[OWN]}).values())
    is_shaped_alike = all(tensor.shape in ((), half.weights[name].shape) for name, tensor in kept)
    return is_shaped_alike and not reductions.found and whole.agrees_with(half)


class _Reductions(TorchDispatchMode):
    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        taken, given = ([t.numel() for t in tree_leaves(part) if isinstance(t, Tensor)] for part in (args, result))
        if taken and given and not func.is_view and not func.__name__.startswith("new_"):
            self.found |= max(given) < max(taken)
        return result


class _Trial:
    """The optimizer on a `part` of each of these weights, with gradients that follow from the weight and the step."""

    def __init__(
        self, optimization: Optimization, start: Weights, part: Callable[[Tensor], Tensor] = torch.clone
    ) -> None:
        self._optimization = replace(optimization, scales=dict.fromkeys(start, Scales(1.0, 1.0)))
        self._start, self._part = start, part
        self.weights: Weights = {name: nn.Parameter(part(weight)) for name, weight in start.items()}
        with borrowed_globals(0):
            self._optimizer = self._optimization.build(self.weights, fused=False)

    @property
    def state(self) -> Mapping[str, ParameterState]:
        return state_by_parameter(self._optimizer, self.weights)

    def run(self, steps: range) -> "_Trial":
        for step in steps:
            for name, weight in self.weights.items():
                weight.grad = self._part(100 * self._start[name] + (1000 * (step + 1) * self._start[name]).sin())
            try:
                with borrowed_globals(step):
                    self._optimizer.step()
            except Exception as error:
                raise BadInputError(
                    f"optimizer.name: step() of {self._optimization.settings.name} fails: {type(error).__name__}: "
                    f"{first_line(error)}"
                ) from error
        return self

    def resumed(self) -> "_Trial":
        twin, state = _Trial(self._optimization, self._start), self.state
        restore_blank(twin._optimizer, twin.weights, {n: outline_of(state[n], w) for n, w in self.weights.items()})
        for name, blank in twin.state.items():
            twin.weights[name].detach().copy_(self.weights[name].detach())
            for tensor, stored in zip(
                tensors_by_key(blank).values(), tensors_by_key(state[name]).values(), strict=True
            ):
                tensor.copy_(stored)
        return twin

    def agrees_with(self, other: "_Trial") -> bool:
        """Whether the other has moved its part of the weights as this one has, but for rounding."""
        for name, theirs in other.weights.items():
            own, start = other._part(self.weights[name].detach()), other._part(self._start[name])
            if (own - theirs).norm() > 1e-4 * (own - start).norm() + 1e-7 * start.norm():
                return False
        # What is kept for several parameters at once may act only later.
        name = next(iter(other.weights), "")
        common = [tree_leaves(one.state.get(name, {}) | {OWN: {}}) for one in (self, other)]
        return _are_close(*common)


def _are_close(first: list[Any], second: list[Any]) -> bool:
    numbers = [[leaf for leaf in leaves if isinstance(leaf, Tensor | int | float)] for leaves in (first, second)]
    try:
        torch.testing.assert_close(*numbers, rtol=1e-4, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True


def _small_weights(network: nn.Module) -> Weights:
    """Two for each number of axes that the network's have. Their rows differ in size, so that norms tell them apart."""
    generator, weights = torch.Generator().manual_seed(0), {}
    trained = sorted((weight for weight in network.parameters() if weight.requires_grad), key=torch.numel)
    for axes, largest in {weight.ndim: weight.shape for weight in trained}.items():
        shape = [max(2, min(size, _LONGEST_AXIS if axis < 2 else 3)) for axis, size in enumerate(largest)]
        for name, size in (("first", 0.01), ("second", 0.1)):
            weight = weights[f"{name} of {axes}"] = size * torch.randn(shape, generator=generator, device="cpu")
            if axes:
                weight[len(weight) // 2 :] *= 3
    return weights


def _half(tensor: Tensor) -> Tensor:
    return tensor[: len(tensor) // 2].clone()

"""The step of a user's optimizer. It is made once, and sees plain contiguous fp32 tensors on every layout."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parfocal.distributed.mesh import Mesh
from parfocal.distributed.shards import gradient_of, local
from parfocal.execution.update.optimizer_step import OptimizerStep
from parfocal.optim.optimizers import Optimization
from parfocal.optim.user_state import OWN, outline_of, restore_blank, state_by_parameter, tensors_by_key


class UserOptimizerStep(OptimizerStep):
    def __init__(self, optimization: Optimization, weights: Mapping[str, Tensor], mesh: Mesh) -> None:
        super().__init__(optimization, weights, mesh)
        self._parameters: dict[str, Tensor] = {
            name: nn.Parameter(local(self._wide_weight(name)).contiguous()) for name in self.weights
        }
        # A pipeline stage may be wholly frozen.
        self._optimizer = optimization.build(self._parameters, fused=False) if self.weights else None

    @property
    def state(self) -> dict[str, dict[str, Tensor]]:
        return {
            name: {key: self._as_stored(name, key, tensor) for key, tensor in tensors_by_key(state).items()}
            for name, state in self._by_parameter().items()
        }

    def outline(self) -> dict[str, Any]:
        own = {name: outline_of(state, self._parameters[name]) for name, state in self._by_parameter().items()}
        return {name: outline for part in self._mesh.process_group.gather(own) for name, outline in part.items()}

    def make_room(self, shapes: Mapping[str, Mapping[str, tuple[int, ...]]], outline: Any) -> None:
        if self._optimizer is not None:
            restore_blank(self._optimizer, self._parameters, outline)

    def _chunks(self, frozen: Collection[str]) -> Iterator[list[str]]:
        """All at once: it may take a norm over them."""
        if names := [name for name in self.weights if name not in frozen]:
            yield names

    def _run_optimizer(self, wide: dict[str, Tensor], step: int, finite: Tensor | None) -> None:
        assert self._optimizer is not None
        for name, weight in wide.items():
            # Most share their memory, and PyTorch skips a copy onto itself. `view` would fail on channels-last ones.
            self._parameters[name].detach().copy_(local(weight))
            self._parameters[name].grad = local(gradient_of(weight)).contiguous()
        self._optimization.set_step(self._optimizer, step)
        self._optimizer.step()
        for name, weight in wide.items():
            local(weight).copy_(self._parameters[name])
            self._parameters[name].grad = None

    def _by_parameter(self) -> dict[str, Any]:
        return {} if self._optimizer is None else state_by_parameter(self._optimizer, self._parameters)

    def _as_stored(self, name: str, key: str, tensor: Tensor) -> Tensor:
        """The state of a shard is a shard too."""
        weight = self.weights[name]
        if not (isinstance(weight, DTensor) and key.startswith(f"{OWN}.") and tensor.ndim):
            return tensor
        mesh, placements = weight.device_mesh, weight.placements
        return DTensor.from_local(tensor, mesh, placements, shape=weight.shape, stride=weight.stride())

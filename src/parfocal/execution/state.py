"""The executor's state under names and shapes that no layout changes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from parfocal.core.contracts import TRAINED
from parfocal.distributed.shards import local
from parfocal.execution.executor import Executor

Shapes = Mapping[str, tuple[int, ...]]


def network_tensors(executor: Executor, weights: str) -> dict[str, Tensor]:
    """This process's part of one network, with masters in the place of half weights."""
    placed = executor.placed[weights]
    placed.reshard()
    masters = executor.optimizer_step.masters if weights == TRAINED else {}
    master_of = {id(placed.weights[name]): master for name, master in masters.items()}  # tied weights have two names
    return {name: master_of.get(id(t), t).detach() for name, t in placed.network.state_dict(keep_vars=True).items()}


def state_tensors(executor: Executor) -> dict[str, Tensor]:
    """This process's part of every tensor that training needs to go on. They share memory with the live ones."""
    tensors = {f"{w}/{name}": t for w in executor.placed for name, t in network_tensors(executor, w).items()}
    for name, state in executor.optimizer_step.state.items():
        tensors |= {f"optimizer/{name}/{key}": tensor for key, tensor in state.items()}
    return tensors | {f"task/{name}": tensor for name, tensor in executor.task_state.items()}


def state_values(executor: Executor) -> dict[str, Any]:
    """The rest of the state, which is the same on every process and fits in JSON. All must call."""
    return {
        "optimizer_steps": executor.optimizer_step.steps_taken,
        "optimizer_outline": executor.optimizer_step.outline(),
        "loss_scale": executor.scaler.state(),
        "unlogged": executor.metric_sums.state(),
    }


def load_state(
    executor: Executor, values: Mapping[str, Any], stored: Shapes, fill: Callable[[dict[str, Tensor]], None]
) -> None:
    """`stored` lists a checkpoint's tensors, and `fill` reads those that it is given in place."""
    optimizer_step = executor.optimizer_step
    shapes: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, shape in stored.items():
        kind, _, rest = name.partition("/")
        parameter, _, key = rest.rpartition("/")
        if kind == "optimizer":
            shapes.setdefault(parameter, {})[key] = shape
    optimizer_step.make_room(shapes, values.get("optimizer_outline"))
    with torch.no_grad():
        fill(state_tensors(executor))
        for name, master in optimizer_step.masters.items():
            local(optimizer_step.weights[name]).copy_(local(master))
    optimizer_step.steps_taken = values["optimizer_steps"]
    executor.scaler.load_state(values["loss_scale"])
    executor.metric_sums.load_state(values["unlogged"])


def gathered(executor: Executor, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole fp32 copies of every stage's tensors on the main process, and nothing on the others. All must call."""
    mesh, own = executor.mesh, {}
    for name, tensor in tensors.items():
        # The first copy speaks for all: its first process for whole tensors, and each of them for its shards.
        if mesh.replica < (mesh.layout.shards if isinstance(tensor, DTensor) else 1):
            is_half = tensor.is_floating_point() and tensor.itemsize < 4
            own[name] = local(tensor).to("cpu", torch.float32 if is_half else tensor.dtype, copy=True)
    parts: dict[str, tuple[int, list[Tensor]]] = {}
    for rank, theirs in enumerate(mesh.process_group.gather_on_main(own)):
        for name, part in theirs.items():
            # Every stage has the task's state, and may have a buffer that another has too.
            is_shard = name in parts and parts[name][0] == rank // mesh.layout.replicas
            parts[name] = (rank // mesh.layout.replicas, [*parts[name][1], part] if is_shard else [part])
    return {name: torch.cat(shards) if len(shards) > 1 else shards[0] for name, (_, shards) in parts.items()}


def gathered_rows(executor: Executor, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same for tensors with a row for each of this process's class centres."""
    own = {name: t.to("cpu", torch.promote_types(t.dtype, torch.float32), copy=True) for name, t in tensors.items()}
    parts = executor.mesh.process_group.gather_on_main(own)
    return {name: torch.cat([part[name] for part in parts]) for name in own} if parts else {}

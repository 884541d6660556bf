"""The engine's time for a step beside a plain loop's, on the same network and batch.

Processes differ by more than these two do, so they take turns in one.
"""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from parfocal.config.recipe import Recipe
from parfocal.data.loader import Loader
from parfocal.distributed.mesh import Mesh
from parfocal.distributed.process_group import ProcessGroup
from parfocal.execution.executor import Executor
from parfocal.models.memory_format import choose_memory_format, is_channels_last
from parfocal.training.setup.assembly import assemble

_WARM_UP = 2


@dataclass(frozen=True)
class Speed:
    images_per_second: float
    ratios: list[float]
    """The quartiles of the engine's speed over the plain loop's."""
    precision: str


def beside_a_plain_loop(recipe: Recipe, process_group: ProcessGroup, rounds: int, steps: int = 1) -> Speed:
    """For a classifier. The plain loop has channels-last tensors, fused SGD and the same precision."""
    assembly, device = assemble(recipe), process_group.device
    mesh, network = Mesh(process_group, assembly.layout(process_group)), copy.deepcopy(assembly.task.network)
    choose_memory_format(network.to(device).train(), fast=is_channels_last(recipe.execution, device))
    optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.9, fused=True)
    executor = Executor(assembly.task, assembly.profile, assembly.optimization, mesh, 0)
    rows = range(assembly.recipe.train.batch)
    batch = next(assembly.load(Loader(0), rows, range(1))).to(device)

    def plain() -> None:
        with mesh.layout.precision.autocast(device):
            logits = network(assembly.task.inputs(batch, rows)[0])
        functional.cross_entropy(logits.float(), batch.labels, label_smoothing=0.1).backward()  # type: ignore[no-untyped-call, unused-ignore]
        optimizer.step()
        optimizer.zero_grad()

    def seconds(step: Callable[[], None]) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return (time.perf_counter() - start) / steps

    times = [(seconds(lambda: executor.step(batch)), seconds(plain)) for _ in range(_WARM_UP + rounds)][_WARM_UP:]
    ratios = statistics.quantiles([theirs / ours for ours, theirs in times], method="inclusive")
    return Speed(len(rows) / statistics.median(ours for ours, _ in times), ratios, mesh.layout.precision.name)

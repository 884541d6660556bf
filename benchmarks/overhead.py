"""What the engine adds to a bare loop on the same network and batch.

Processes differ by more than that, so here the two take turns in one, step by step.
"""

import copy
import statistics
import time

import torch
from measuring import WARM_UP, device
from torch.nn import functional

from parfocal.config.loader import load_recipe
from parfocal.data.loader import Loader
from parfocal.distributed.mesh import Mesh
from parfocal.distributed.process_group import ProcessGroup
from parfocal.execution.executor import Executor
from parfocal.execution.placement import PlacedNetwork
from parfocal.training.setup.assembly import assemble


def overhead(recipe, updates):
    """The quartiles of the engine's time over the bare loop's, which has the same fast paths."""
    assembly, process_group = assemble(load_recipe(recipe)), ProcessGroup(device())
    network = copy.deepcopy(assembly.task.network).to(device(), memory_format=torch.channels_last).train()
    mesh = Mesh(process_group, assembly.layout(process_group))
    PlacedNetwork(network, assembly.profile, mesh, without=("random_layers", "batch_norm_groups"))
    optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=2e-5, nesterov=True, fused=True)
    executor = Executor(assembly.task, assembly.profile, assembly.optimization, mesh, 0)
    rows = range(assembly.recipe.train.batch_size)
    batch = next(assembly.load(Loader(0), rows, range(1))).to(device())
    (images,) = assembly.task.inputs(batch, rows)

    def bare():
        functional.cross_entropy(network(images), batch.labels, label_smoothing=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()

    def engine():
        executor.step(batch)
        executor.read()

    def seconds(update):
        start = time.perf_counter()
        update()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    return statistics.quantiles([seconds(engine) / seconds(bare) for _ in range(WARM_UP + updates)][WARM_UP:])

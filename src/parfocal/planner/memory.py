"""The peak tensor memory and the traffic of each device in a layout."""

import math
from dataclasses import dataclass, replace

from torch.nn import Parameter

from parfocal.config.sections.optimization import Optimizer
from parfocal.core.contracts import TRAINED, ClassCenters, first_tensor
from parfocal.core.patterns import lineage
from parfocal.execution.centers.softmax import MOST_COSINES_KEPT
from parfocal.execution.centers.table import rows_at_once, stored_keys
from parfocal.layout.arrangement import Layout
from parfocal.optim.checks import state_bytes_per_value
from parfocal.optim.optimizers import FUSABLE
from parfocal.planner.footprint import Footprint
from parfocal.planner.sharding import ShardedWeights, sharded_peak
from parfocal.training.setup.assembly import Assembly

MARGIN = 0.02
"""Added to the peak, for what the trace leaves out: most kernels' scratch space, and the padding of shards."""


@dataclass(frozen=True)
class Prediction:
    """For the device that needs the most. All sizes are in bytes."""

    layout: str
    peak_memory: int
    weights: int
    """With their fp32 masters, the buffers and the EMA models."""
    optimizer_state: int
    gradients: int
    activations: int
    """With all else that lives only during a step: the batch, gathered weights, buffers, and the margin."""
    traffic: int
    """What one device sends in each step."""
    centers: int = 0
    """A recognition run's class centres with their optimizer state, unless they are in host memory."""


@dataclass(frozen=True)
class _Stage:
    """What one stage's part of the network weighs, unsharded."""

    stored: float
    resting: float
    gradients: float
    reduced_gradients: float
    """In the type in which they are summed over the replicas."""
    moments: float
    blocks: dict[str, float]
    """The stored weights of each block, which FSDP gathers one at a time."""


def predict(assembly: Assembly, layout: Layout, footprint: Footprint) -> Prediction:
    moment_bytes = _moment_bytes(assembly, layout.precision.half.optimizer_state)
    by_stage = [_predict_stage(assembly, layout, footprint, stage, moment_bytes) for stage in range(layout.stages)]
    fullest = max(by_stage, key=lambda prediction: prediction.peak_memory)
    return replace(fullest, traffic=max(prediction.traffic for prediction in by_stage))


def _predict_stage(
    assembly: Assembly, layout: Layout, footprint: Footprint, stage: int, moment_bytes: float
) -> Prediction:
    part, shards, micro = _weigh(assembly, layout, stage, moment_bytes), layout.shards, layout.micro_batch
    passes = math.ceil(layout.share / micro)
    start, end = _bounds(layout, stage)
    images = [first_tensor(inputs) for inputs in assembly.task.example_inputs(1)]
    views = sum(tensor.numel() for tensor in images)
    # Per sample, at the stage's two ends. The profile saw the first view alone.
    crossing = {cut: assembly.profile.input_bytes[cut] * views / images[0][0].numel() for cut in (start, end) if cut}
    gradients, timeline = part.gradients / shards, footprint.at(micro)
    outside_blocks = part.stored - sum(part.blocks.values())
    transient = 0.0 if start else views * layout.share  # the uint8 batch
    if layout.stages > 1:
        modules = _modules(assembly, layout, stage)
        kept, working = timeline.of_stage(modules, timeline.workspace + timeline.reordered * (shards > 1))
        kept += (crossing[start] if start else 4 * views) * micro  # its own copy of its input
        in_flight = min(passes, layout.stages - stage) if layout.settings.pipeline_schedule == "1f1b" else passes
        buffers = sum(crossing.values()) * layout.share  # one for each micro-batch
        transient += in_flight * kept + working + buffers
        if shards > 1:  # weights and gradients stay whole until the step's last micro-batch is done
            transient += part.stored + max(part.gradients, part.reduced_gradients) - gradients
    elif shards > 1:
        sharded = ShardedWeights(part.blocks, outside_blocks, part.gradients, part.reduced_gradients)
        transient += sharded_peak(timeline, sharded, layout) - gradients
        # A teacher's weights outside the blocks stay gathered too.
        transient += outside_blocks * len({one.weights for one in assembly.task.passes} - {TRAINED})
    else:
        # Unless an earlier pass or DDP holds the gradients, they appear as the activations go.
        missing = (1 - timeline.gradients) * gradients * (passes == 1 and layout.replicas == 1)
        transient += (timeline.activations + timeline.workspace - missing).max()
    if shards == 1 and layout.replicas > 1 and passes > 1:
        transient += gradients  # DDP's buckets, while the gradients are still added up beside them
    if assembly.optimization.settings.name not in FUSABLE:
        transient = max(transient, 2 * gradients)
    weights, moments = part.resting / shards, part.moments / shards
    peak = weights + moments + gradients + transient
    traffic = _reduction_traffic(layout, part, passes) + sum(crossing.values()) * layout.share
    centers = 0.0
    if assembly.task.centers is not None and not end:
        centers, working, sent = _weigh_centers(assembly.task.centers, assembly.optimization.settings, layout)
        peak, transient, traffic = peak + centers + working, transient + working, traffic + sent
    peak, transient = peak + MARGIN * peak, transient + MARGIN * peak
    return Prediction(str(layout), *map(round, (peak, weights, moments, gradients, transient, traffic, centers)))


def _weigh_centers(centers: ClassCenters, optimizer: Optimizer, layout: Layout) -> tuple[float, float, float]:
    """What rests on the device, what a step needs beside it, and what it sends."""
    storage, own, tensors = (
        layout.settings.centers,
        math.ceil(centers.classes / layout.replicas),
        len(stored_keys(optimizer)),
    )
    sampled, batch = math.ceil(own * centers.sample_ratio), layout.batch_size
    chunk = min(sampled, rows_at_once(centers.width, layout.settings.device))
    kept_cosines = sampled * batch if sampled * batch <= MOST_COSINES_KEPT else 0
    # For each sampled class an index and a length. For a chunk its rows, state, gradient, and cosines and slopes.
    working = 12 * sampled + 4 * kept_cosines + 4 * chunk * ((tensors + 2) * centers.width + 3 * batch)
    # The embeddings are gathered, and two sums as wide as they are all-reduced.
    sent = (layout.replicas - 1) / layout.replicas * 5 * 4 * batch * centers.width
    return 0 if storage.host else own * centers.width * storage.itemsize * tensors, working, sent


def _reduction_traffic(layout: Layout, part: _Stage, passes: int) -> float:
    """By ring collectives, in which each of n devices sends (n − 1) / n of the whole, and twice that to all-reduce."""
    copies, shards = layout.replicas // layout.shards, layout.shards
    between_copies = 2 * (copies - 1) / copies * part.gradients / shards
    if shards == 1:
        return between_copies
    if layout.stages > 1:
        return (shards - 1) / shards * (part.stored + part.gradients) + between_copies
    gathered = part.stored + sum(part.blocks.values())
    return passes * ((shards - 1) / shards * (gathered + part.gradients) + between_copies)


def _bounds(layout: Layout, stage: int) -> tuple[str, str]:
    """The modules at which this stage and the next start; empty at the network's two ends."""
    edges, pieces = ("", *layout.cuts, ""), layout.pieces(stage)
    return edges[pieces.start], edges[pieces.stop]


def _modules(assembly: Assembly, layout: Layout, stage: int) -> set[str]:
    """Those that start in this stage."""
    order, (start, end) = list(assembly.profile.calls), _bounds(layout, stage)
    return set(order[order.index(start) : order.index(end) if end else None])


def _weigh(assembly: Assembly, layout: Layout, stage: int, moment_bytes: float) -> _Stage:
    network, precision, modules = assembly.task.network, layout.precision, _modules(assembly, layout, stage)
    stored = resting = gradients = reduced = moments = 0.0
    blocks = dict.fromkeys(layout.blocks, 0.0)
    for name, tensor in (*network.named_parameters(), *network.named_buffers()):
        owners = lineage(name)[:-1]
        if next((owner for owner in reversed(owners) if owner in assembly.profile.calls), "") not in modules:
            continue
        module, count = owners[-1] if owners else "", tensor.numel()
        is_weight = isinstance(tensor, Parameter)
        is_half = is_weight and precision.stores_half(module, network.get_submodule(module))
        size = count * (2 if is_half else tensor.itemsize)
        has_master = is_half and tensor.requires_grad and precision.half.master_weights
        resting += (size + count * 4 * (has_master + len(assembly.task.ema_models))) * (
            1 if is_weight else layout.shards
        )
        stored += size * is_weight
        if block := next((owner for owner in owners if owner in blocks), None):
            blocks[block] += size * is_weight
        if tensor.requires_grad:
            gradients += size if layout.shards > 1 else count * precision.gradient_dtype.itemsize
            reduced += count * precision.gradient_dtype.itemsize
            moments += count * moment_bytes
    return _Stage(stored, resting, gradients, reduced, moments, blocks)


def _moment_bytes(assembly: Assembly, half_momentum: bool) -> float:
    """The optimizer's state for each trained value."""
    if (settings := assembly.optimization.settings).is_users:
        return state_bytes_per_value(assembly.optimization, assembly.task.network)
    has_betas = settings.name in ("adam", "adamw", "lamb")
    has_first, has_second = has_betas or settings.momentum > 0, has_betas or settings.name == "rmsprop"
    return has_first * (2 if half_momentum else 4) + has_second * 4

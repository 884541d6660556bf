"""From `execution` to a definite layout. Whatever cannot be done is refused here, before any rank starts."""

from dataclasses import dataclass, replace

from torch import nn

from parfocal.config.recipe import Train
from parfocal.config.sections.execution import Execution, PrecisionName
from parfocal.config.sections.fields import decided
from parfocal.config.sections.quantization import QUANTIZERS
from parfocal.core.contracts import Task, first_tensor
from parfocal.core.errors import BadInputError
from parfocal.core.patterns import is_inside, lineage
from parfocal.layout.blocks import choose_cuts, choose_recomputed, find_blocks, holds_cut
from parfocal.layout.partition import check_cuts
from parfocal.layout.precision import Precision
from parfocal.models.analysis.profile import NetworkProfile
from parfocal.models.freeze import batch_norms
from parfocal.optim.checks import check_optimizer
from parfocal.optim.optimizers import Optimization

_CPU_ACTIVATION_BYTES = 768 << 20
"""A larger micro-batch is no faster on a CPU."""
_CPU_GROUP_BYTES = 6 << 30
"""What a laptop can spare for a micro-batch that cannot be smaller."""
USABLE_SHARE = 0.85
"""Of a device's memory, for tensors. The rest is for the driver, kernels' workspaces and the allocator's slack."""
_WORKING_ROOM = 1.5
"""What a pass needs at its peak, over what it keeps for the backward pass."""


@dataclass(frozen=True)
class Machine:
    """What a layout is made for."""

    processes: int
    host_processes: int
    precision: PrecisionName
    memory: int | None = None
    """Bytes of each device; None for a CPU."""


@dataclass(frozen=True)
class Layout:
    settings: Execution
    precision: Precision
    batch_size: int
    norm_batch: int | None
    """None where the network has no BatchNorm."""
    stages: int
    """Processes along one pipeline. Where there are more cuts than that, a process runs several pieces."""
    replicas: int
    shards: int
    """Replicas that share one copy of the weights."""
    cuts: tuple[str, ...]
    blocks: tuple[str, ...]
    recomputed: tuple[str, ...]
    micro_batch: int
    masks: str = "table"
    """`train.masks`."""
    is_of_first_release: bool = False
    """Such a run goes on in the precisions that it began with."""

    @property
    def share(self) -> int:
        """Samples of each step for each replica."""
        return self.batch_size // self.replicas

    @property
    def replicas_per_norm_group(self) -> int:
        return max(1, (self.norm_batch or 0) // self.share)

    def rows(self, replica: int) -> range:
        return range(replica * self.share, (replica + 1) * self.share)

    def micro_batches(self, replica: int) -> list[range]:
        rows = self.rows(replica)
        return [rows[start : start + self.micro_batch] for start in range(0, len(rows), self.micro_batch)]

    def pieces(self, stage: int) -> range:
        """Which of the pieces between the cuts this stage's process runs."""
        count = len(self.cuts) + 1
        return range(stage * count // self.stages, (stage + 1) * count // self.stages)

    def __str__(self) -> str:
        parts = [self.precision.name, f"micro-batches of {self.micro_batch}"]
        if self.cuts:
            parts.append(f"{len(self.cuts) + 1} stages (cut at {', '.join(self.cuts)})")
        if self.replicas > self.shards:
            parts.append(f"{self.replicas // self.shards} replicas")
        if self.shards > 1:
            parts.append(f"{self.shards} shards")
        if self.recomputed:
            parts.append(f"{len(self.recomputed)} modules recomputed")
        return ", ".join([*parts, "compiled"] if self.settings.compile else parts)


def arrange(
    settings: Execution,
    train: Train,
    task: Task,
    profile: NetworkProfile,
    machine: Machine,
    optimization: Optimization | None = None,
) -> Layout:
    network = task.network
    if hasattr(network, QUANTIZERS):
        _check_for_quantization(settings)
    cuts = choose_cuts(settings.pipeline, network, profile)
    stages = min(len(cuts) + 1, machine.processes)
    if machine.processes % stages:
        fewer = machine.processes // stages * stages
        raise BadInputError(
            f"{machine.processes} processes cannot be dealt evenly to {stages} pipeline stages. "
            f"Use execution.processes={fewer} or {fewer + stages}."
        )
    replicas = machine.processes // stages
    if task.centers is not None and task.centers.classes < replicas:
        raise BadInputError(f"{task.centers.classes} classes cannot be split among {replicas} replicas. Use fewer.")
    precision = Precision.choose(machine.precision, settings.half, network)
    if forced := next((name for name in (*precision.never, *precision.always) if holds_cut(name, cuts)), None):
        raise BadInputError(f"execution.pipeline cuts through {forced!r}, whose precision is forced. Name its parts.")
    if cuts:
        check_cuts(network, cuts, profile, task.example_inputs(2)[0])
    layout = Layout(
        settings,
        precision,
        train.batch,
        decided(train.norm_batch) if batch_norms(network) else None,
        stages,
        replicas,
        _shards(settings, replicas, machine, network),
        cuts,
        tuple(
            block for block in find_blocks(network, profile) if not holds_cut(block, cuts) and not _parts(block, task)
        ),
        () if settings.recompute == "auto" else tuple(choose_recomputed(settings.recompute, network, profile, cuts)),
        micro_batch=1,
        masks=train.masks,
        is_of_first_release=train.is_of_first_release,
    )
    _check_shares(layout)
    smallest = micro_batch_sizes(layout)[0]
    if settings.recompute == "auto" and smallest > _most_that_fit(layout, task, profile, machine, _CPU_GROUP_BYTES):
        layout = replace(layout, recomputed=tuple(choose_recomputed(True, network, profile, cuts)))
    if optimization is not None:
        check_optimizer(optimization, network, layout.stages, layout.shards)
    return replace(layout, micro_batch=_micro_batch(layout, task, profile, machine))


def micro_batch_sizes(layout: Layout) -> list[int]:
    """Every size that honours `norm_batch`. Those of a pipeline are all equal, as its buffers have one shape."""
    step = min(layout.norm_batch or 1, layout.share)
    return [size for size in range(step, layout.share + 1, step) if layout.stages == 1 or layout.share % size == 0]


def _check_for_quantization(settings: Execution) -> None:
    """A layer reads the ranges and norms of others, in fp32, through calls that are answered in Python."""
    refused = {
        "pipeline=[] and execution.shard=true": settings.pipeline not in ((), 1),
        "compile=false": settings.compile,
        "half.weights=false and execution.half.always=[]": settings.half.weights or settings.half.always,
    }
    if fix := next((fix for fix, is_asked in refused.items() if is_asked), None):
        raise BadInputError(f"Quantization-aware training cannot be laid out like this. Use execution.{fix}.")


def _parts(block: str, task: Task) -> bool:
    return any(is_inside(first, block) != is_inside(second, block) for first, second in task.joined_modules)


def _shards(settings: Execution, replicas: int, machine: Machine, network: nn.Module) -> int:
    if isinstance(settings.shard, bool):
        shards = replicas if settings.shard else 1
    else:
        shards = min(replicas, machine.host_processes if settings.shard == "host" else settings.shard)
    if replicas % shards:
        sizes = ", ".join(str(size) for size in range(2, replicas + 1) if replicas % size == 0)
        raise BadInputError(
            f"execution.shard: {replicas} replicas make no whole groups of {shards}. Use one of {sizes}."
        )
    if shards > 1 and (scalar := next((name for name, p in network.named_parameters() if p.ndim == 0), None)):
        raise BadInputError(f"execution.shard: the parameter {scalar} has no axis to shard. Give it the shape (1,).")
    return shards


def _check_shares(layout: Layout) -> None:
    batch, replicas, norm = layout.batch_size, layout.replicas, layout.norm_batch

    def divides(size: int) -> bool:
        share, left_over = divmod(size, replicas)
        return not left_over and (norm is None or (size % norm == 0 and (share % norm == 0 or norm % share == 0)))

    if divides(batch):
        return
    nearest = min(
        filter(divides, range(replicas, batch + replicas * (norm or 1) + 1)), key=lambda s: (abs(s - batch), -s)
    )
    fix = f"The nearest that can is train.batch_size={nearest}" + (f" with train.norm_batch={norm}" if norm else "")
    if batch % replicas:
        raise BadInputError(f"A batch of {batch} cannot be divided among {replicas} replicas. {fix}.")
    fitting = max(size for size in range(1, (norm or 1) + 1) if layout.share % size == 0)
    raise BadInputError(
        f"A batch of {batch} cannot be divided among {replicas} replicas in whole BatchNorm groups of {norm}. "
        f"{fix}; or keep the batch, with train.norm_batch={fitting}."
    )


def _micro_batch(layout: Layout, task: Task, profile: NetworkProfile, machine: Machine) -> int:
    sizes, asked = micro_batch_sizes(layout), layout.settings.micro_batch
    if asked == "auto":
        most = _most_that_fit(layout, task, profile, machine, _CPU_ACTIVATION_BYTES)
        fitting = [size for size in sizes if size <= most] or sizes[:1]
        if layout.stages > 1:  # enough micro-batches to keep the stages busy
            return max((size for size in fitting if layout.share // size >= 4 * layout.stages), default=fitting[0])
        passes = -(-layout.share // fitting[-1])
        return next(size for size in fitting if size * passes >= layout.share)
    if min(asked, layout.share) in sizes:
        return min(asked, layout.share)
    nearest = min(sizes, key=lambda size: abs(size - asked))
    if layout.norm_batch is None or asked % layout.norm_batch == 0:
        raise BadInputError(
            f"A pipeline needs equal micro-batches, and {asked} does not divide {layout.share} samples per replica. "
            f"The nearest that does is execution.micro_batch={nearest}."
        )
    other = f", or train.norm_batch={asked}, which changes what is computed" if layout.share % asked == 0 else ""
    raise BadInputError(
        f"Micro-batches of {asked} would split the groups of {layout.norm_batch} samples that share BatchNorm "
        f"statistics. Use execution.micro_batch={nearest}{other}."
    )


def _most_that_fit(layout: Layout, task: Task, profile: NetworkProfile, machine: Machine, on_cpu: int) -> int:
    """An estimate from the profile, and not a trial, so that all ranks come to the same answer."""
    recomputed = set(layout.recomputed)
    kept_inside = dict.fromkeys(recomputed, 0)
    stage_starts = {layout.cuts[layout.pieces(stage).start - 1] for stage in range(1, layout.stages)}
    by_stage = [0]
    for name in profile.calls:
        by_stage += [0] * (name in stage_starts)
        by_stage[-1] += profile.input_bytes[name] * (name in recomputed)
        if owner := next((part for part in lineage(name) if part in recomputed), None):
            kept_inside[owner] += profile.kept_bytes[name]
        else:
            by_stage[-1] += profile.kept_bytes[name]
    # Under 1F1B a stage holds one micro-batch for itself and one for each stage after it.
    kept = max(size * (layout.stages - stage) for stage, size in enumerate(by_stage))
    kept += max(kept_inside.values(), default=0)
    images = [first_tensor(inputs) for inputs in task.example_inputs(1)]
    profiled = images[0][0].numel()
    views = sum(tensor.numel() for tensor, one in zip(images, task.passes, strict=True) if one.is_trained) / profiled
    per_sample = max(1.0, kept * views * (1 if layout.precision.name == "fp32" else 0.7))
    if machine.memory is None:
        return int(on_cpu / per_sample)
    # Weights, gradients, two moments, the reduction's buffer, and EMA models.
    weights = sum(parameter.numel() for parameter in task.network.parameters()) * 4 / layout.stages
    resting = weights * ((4 + len(task.ema_models)) / layout.shards + 1)
    if task.centers is not None and not layout.settings.centers.host:  # with one moment
        resting += 2 * task.centers.classes * task.centers.width * layout.settings.centers.itemsize / layout.replicas
    return int((machine.memory * USABLE_SHARE - resting) / (per_sample * _WORKING_ROOM))

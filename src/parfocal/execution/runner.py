"""Running a network over a set of images, each exactly once, on any layout."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from parfocal.core.contracts import Batch, Images, Tensors, first_tensor
from parfocal.core.messages import log
from parfocal.core.progress import Progress
from parfocal.core.system.transfers import upload
from parfocal.data.batches import EvaluationBatches, Transform
from parfocal.data.decode.unreadable import check_unreadable
from parfocal.data.loader import Loader
from parfocal.data.transforms.normalizer import Normalizer
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.distributed.mesh import Mesh
from parfocal.distributed.process_group import ProcessGroup
from parfocal.distributed.send_receive import receive, send
from parfocal.layout.partition import Values

T = TypeVar("T")


@dataclass(frozen=True)
class EvalLoader:
    """How images reach a network outside training."""

    preprocessing: Preprocessing
    transform: Transform
    loader: Loader
    batch_size: int
    skipped: set[str] = field(default_factory=set)
    """Collects the images that this process could not read."""
    max_unreadable: float = 1.0
    """The share of a set that may be so."""
    cached: dict[int, Images] = field(default_factory=dict)
    """By the `id` of a set that outlives this loader: the same images, quicker to read again."""
    check_stop: Callable[[], None] | None = None
    """Called by all processes together between batches. It may raise."""

    def skipped_by(self, process_group: ProcessGroup) -> list[str]:
        """The images that any process could not read."""
        return sorted(set().union(*process_group.gather(self.skipped)))


@dataclass(frozen=True)
class BatchRunner:
    """The `Runner` of the contracts. Without a `mesh`, each process has the whole network."""

    forward: Callable[[Values], Values]
    eval_loader: EvalLoader
    process_group: ProcessGroup
    mesh: Mesh | None = None
    mode: Callable[[], AbstractContextManager[object]] = nullcontext

    @classmethod
    def of_whole(
        cls, network: Callable[[Tensor], Tensors], eval_loader: EvalLoader, process_group: ProcessGroup
    ) -> "BatchRunner":
        if isinstance(network, nn.Module):
            network.eval().to(process_group.device)
        return cls(torch.no_grad()(lambda values: (network(*values),)), eval_loader, process_group)

    def gather(self, value: T) -> list[T]:
        return self.process_group.gather(value)

    def skipped(self) -> list[str]:
        return self.eval_loader.skipped_by(self.process_group)

    def outputs(self, images: Images, title: str) -> Iterator[tuple[Tensor, Batch]]:
        mesh = self.mesh
        replica, replicas = (
            (mesh.replica, mesh.layout.replicas) if mesh else (self.process_group.rank, self.process_group.size)
        )
        batches = EvaluationBatches(
            self.eval_loader.cached.get(id(images), images),
            self.eval_loader.transform,
            range(replica, len(images), replicas),
            self.eval_loader.batch_size,
        )
        # Shards gather their weights together, so all take as many turns as the one with the most images.
        turns = range(-(-len(images) // (replicas * self.eval_loader.batch_size)))
        is_first = mesh is None or mesh.is_first
        skipped, not_finite = set[str](), 0
        arrivals = self._loaded(batches, turns, skipped) if is_first else (receive(mesh) for _ in turns)  # type: ignore[arg-type]
        with self.mode(), closing(arrivals), Progress(title, len(images)) as progress:
            for turn, (values, batch) in enumerate(arrivals):
                if len(batch) or mesh is not None:
                    values = self.forward(values)
                if mesh is not None and not mesh.is_last:
                    send(mesh, values, batch)
                elif len(batch):
                    outputs = first_tensor(values[0]).float().cpu()
                    not_finite += int((~outputs.isfinite()).flatten(1).any(1).sum())
                    yield outputs, batch
                # The stages of a pipeline work at once only while they need not wait for each other.
                if self.eval_loader.check_stop and (turn + 1) % (1 if mesh is None else mesh.layout.stages**2) == 0:
                    self.eval_loader.check_stop()
                per_turn = replicas * self.eval_loader.batch_size
                progress.advance(min(per_turn, len(images) - turn * per_turn))
        if not_finite:
            log.warning(
                f"The network's output is not finite for {not_finite:,} images, which spoils their scores. "
                "If it computes in fp16, it may have overflowed: try execution.precision=bf16 or fp32."
            )
        if self.eval_loader.max_unreadable < 1:
            check_unreadable(set().union(*self.gather(skipped)), len(images), self.eval_loader.max_unreadable)

    def _loaded(self, batches: EvaluationBatches, turns: range, skipped: set[str]) -> Generator[tuple[Values, Batch]]:
        normalize = Normalizer(self.eval_loader.preprocessing)
        blank = torch.zeros(1, *self.eval_loader.preprocessing.shape, dtype=torch.uint8)
        with closing(self.eval_loader.loader.load(batches, turns)) as loaded:
            for batch in loaded:
                self.eval_loader.skipped.update(batch.skipped)
                skipped.update(batch.skipped)
                pixels = upload(batch.images[0] if len(batch) else blank, self.process_group.device)
                # Copies, as a worker's tensors each hold a block of shared memory for as long as they are kept.
                kept = replace(batch, images=(), labels=batch.labels.clone(), indices=batch.indices.clone())
                yield (normalize(pixels),), kept

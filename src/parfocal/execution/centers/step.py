"""The centres' part in a step. No row changes before `step`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from parfocal.core.contracts import CENTERS, Batch, ClassCenters
from parfocal.distributed.mesh import Mesh, summed
from parfocal.execution.centers.softmax import SplitSoftmax
from parfocal.execution.centers.table import WEIGHT, CenterTable, Places, own_classes
from parfocal.execution.network.fixed_networks import follows_precision
from parfocal.optim.optimizers import Optimization


class SplitCenters:
    """Every process has one. On all but the last stage it holds no classes."""

    def __init__(
        self, centers: ClassCenters, optimization: Optimization, mesh: Mesh, seed: int, wide: torch.dtype
    ) -> None:
        self._centers, self._optimization, self._mesh, self._seed = centers, optimization, mesh, seed
        layout = mesh.layout
        own = own_classes(centers.classes, mesh.replica, layout.replicas) if mesh.is_last else range(0)
        narrow = layout.precision.dtype if follows_precision(mesh) else wide
        storage = layout.settings.centers
        self.table = CenterTable(centers, own, optimization.settings, storage, mesh.device, wide, narrow)
        self.is_clipped = centers.clipped and optimization.settings.clip.norm is not None
        self._softmax: SplitSoftmax | None = None

    def begin(self, batch: Batch) -> None:
        """Draw the step's classes. `batch` is still on the CPU, and has true labels only on the first stage."""
        mesh = self._mesh
        labels, rows = torch.zeros(mesh.layout.batch_size, dtype=torch.int64), mesh.layout.rows(mesh.replica)
        if mesh.is_first:
            labels[rows.start : rows.stop] = batch.labels[batch.local(rows)]
        summed(labels, mesh.process_group.messages if mesh.process_group.size > 1 else None)
        self._softmax = None  # so that two never need room at once
        self._softmax = SplitSoftmax(self._centers, self.table, mesh.replicas, batch.step, labels)

    def score(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        assert self._softmax is not None
        return self._softmax.score(embeddings, labels)

    def gradients(self, *, of_all: bool = False) -> Iterator[tuple[Places, Tensor, Tensor]]:
        """Places, their rows and their gradient, chunk by chunk: of the sampled classes, or `of_all` that are here."""
        softmax, table = self._softmax, self.table
        assert softmax is not None
        if not of_all or len(softmax.sample) == len(table.classes):
            for part in table.slices(len(softmax.sample)):
                rows = table.read(WEIGHT, places := softmax.places(part))
                yield places, rows, softmax.gradient(part, rows)
            return
        for span in table.slices():
            part = slice(*softmax.sample.numpy().searchsorted([span.start, span.stop]).tolist())
            rows, inside = table.read(WEIGHT, span), (softmax.sample[part] - span.start).to(table.device)
            yield span, rows, torch.zeros_like(rows).index_copy_(0, inside, softmax.gradient(part, rows[inside]))

    def squared_norm(self) -> Tensor:
        """Of the gradient of all processes' centres."""
        total = torch.zeros((), device=self.table.device)
        for _, _, gradient in self.gradients():
            total += gradient.square_().sum()
        return summed(total, self._mesh.everyone)

    @torch.no_grad()
    def step(self, step: int, steps_taken: int, factor: Tensor | None, finite: Tensor | None) -> None:
        """Each chunk takes a step of the stock optimizer. Adam's bias correction counts steps, not a row's turns."""
        table, is_fused = self.table, self.table.device.type != "meta"
        counter_device = table.device if is_fused else "cpu"
        noise = {key: table.rounding_noise(self._seed, step, key) for key in table.tensors}
        for places, rows, gradient in self.gradients(of_all=self._centers.dense_update):
            rows.grad = gradient if factor is None else gradient.mul_(factor)
            moments = {key: table.read(key, places) for key in table.tensors if key != WEIGHT}
            optimizer = self._optimization.build({CENTERS: rows}, fused=is_fused)
            self._optimization.set_step(optimizer, step)
            optimizer.state[rows] = moments | {"step": torch.full((), float(steps_taken), device=counter_device)}
            if finite is not None and is_fused:
                optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
            optimizer.step()
            for key, values in {WEIGHT: rows, **moments}.items():
                table.write(key, places, values, noise[key])

"""One step's softmax over class centres that are split between processes, in chunks and without autograd.

The gradient of a centre is a weighted sum of the batch's embeddings. So all that outlives a micro-batch is those
embeddings and two numbers for each, and any chunk of the gradient can be made from them when it is needed.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parfocal.core.contracts import ClassCenters
from parfocal.core.system.transfers import upload
from parfocal.distributed.mesh import summed
from parfocal.execution.centers.table import WEIGHT, CenterTable, Places
from parfocal.models.layers.embedding import inverse_lengths, unit_length

MOST_COSINES_KEPT = 1 << 28
"""Up to this many wait for the gradient. With more, it computes them again."""
_LOWEST_EXPONENT = -50.0
"""Nothing smaller can matter, and subnormal numbers make a CPU crawl."""


@dataclass(frozen=True)
class _Scored:
    """For some samples of all replicas."""

    units: Tensor
    positions: Tensor
    """Of their classes in this process's sample; −1 for those of other processes."""
    normalisers: Tensor
    """The logarithm of the softmax's denominator."""
    true_slopes: Tensor
    """The loss's derivative by the cosine with the true class, over the scale."""


class SplitSoftmax:
    def __init__(self, centers: ClassCenters, table: CenterTable, group: Any, step: int, labels: Tensor) -> None:
        """`labels` are the whole step's, on the CPU. `group` is the processes that have the other classes."""
        self._centers, self._table, self._group, self._batch_size = centers, table, group, len(labels)
        self.sample = centers.sample(step, labels, table.classes) - table.classes.start
        """The sampled places of the table, on the CPU."""
        self._at_home = upload(self.sample, table.home)
        self._on_device = upload(self._at_home, table.device)
        self._inverse_lengths = torch.empty(len(self.sample), 1, dtype=table.wide, device=table.device)
        keeps = len(self.sample) * len(labels) <= MOST_COSINES_KEPT
        self._cosines = table.scratch(len(self.sample), len(labels)) if keeps else None
        self._scored: list[_Scored] = []

    def places(self, part: slice) -> Places:
        """The table's rows for this part of the sample."""
        return part if len(self.sample) == len(self._table.classes) else self._at_home[part]

    def score(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's loss, which carries the gradient of its embedding, and whether its own class is nearest."""
        units, own = unit_length(embeddings), slice(None)
        if self._group is not None:
            own = slice(self._group.rank() * len(units), (self._group.rank() + 1) * len(units))
        with torch.no_grad():
            losses, slopes, is_nearest = self._score(self._of_all(units.detach()), self._of_all(labels))
        return losses[own] + ((units - units.detach()) * slopes[own]).sum(1), is_nearest[own]

    def gradient(self, part: slice, rows: Tensor) -> Tensor:
        """Of the step's mean loss, for this part of the sample, whose present values are `rows`."""
        if len(self._scored) > 1:
            self._scored = [_Scored(*map(torch.cat, zip(*(vars(one).values() for one in self._scored), strict=True)))]
        (scored,), scale, inverse = self._scored, self._centers.scale, self._inverse_lengths[part]
        cosines = (
            self._table.product(rows, scored.units.T).mul_(inverse) if self._cosines is None else self._cosines[part]
        )
        slopes = torch.add(-scored.normalisers, cosines, alpha=scale).clamp_min_(_LOWEST_EXPONENT).exp_()
        _put_at_true_classes(slopes, scored.positions - part.start, scored.true_slopes)
        slopes *= inverse * (scale / self._batch_size)
        # Only a row's direction counts, so the part of its gradient along itself is taken out.
        along = (slopes * cosines).sum(1, keepdim=True) * inverse
        return self._table.product(slopes, scored.units).addcmul_(rows, along, value=-1)

    def _score(self, units: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scale, places = self._centers.scale, labels - self._table.classes.start
        is_own = (places >= 0) & (places < len(self._table.classes))
        positions = torch.searchsorted(self._on_device, places).where(is_own, -1)
        highest, total, pull = self._other_classes(units, positions)
        overall = highest.clone()
        if self._group is not None:
            dist.all_reduce(overall, dist.ReduceOp.MAX, group=self._group)
        parts = torch.cat([total[:, None], pull], 1) * (highest - overall).exp()[:, None]
        parts = summed(torch.cat([parts, self._unit_centers(places * is_own) * is_own[:, None]], 1), self._group)
        total, pull, true_centers = parts[:, 0], *parts[:, 1:].chunk(2, 1)
        with torch.enable_grad():
            cosines = (units * true_centers).sum(1).requires_grad_()
            logits = self._centers.margin(cosines) * scale
            (margin_slopes,) = torch.autograd.grad(logits.sum() / scale, cosines)
        normalisers = torch.logaddexp(overall + total.log(), logits)
        share = (overall - normalisers).exp()
        true_slopes = -total * share * margin_slopes
        self._scored.append(_Scored(units, positions, normalisers, true_slopes))
        slopes = scale * (pull * share[:, None] + true_centers * true_slopes[:, None])
        return normalisers - logits, slopes, scale * cosines > overall

    def _other_classes(self, units: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Over the sampled classes here but a sample's own: the highest logit h, Σ exp(logit − h), and that sum with
        each term times its unit centre. Each row is read once."""
        scale, first = self._centers.scale, sum(len(one.units) for one in self._scored)
        highest, total, pull = (
            units.new_full((len(units),), -scale),
            units.new_zeros(len(units)),
            torch.zeros_like(units),
        )
        for part in self._table.slices(len(self.sample)):
            rows = self._table.read(WEIGHT, self.places(part))
            self._inverse_lengths[part] = inverse = inverse_lengths(rows)
            rows = rows.to(self._table.narrow)
            cosines = self._table.product(rows, units.T).mul_(inverse)
            if self._cosines is not None:
                self._cosines[part, first : first + len(units)] = cosines
            logits = cosines.mul_(scale)
            _put_at_true_classes(logits, positions - part.start, logits.new_full((), -torch.inf))
            before, highest = highest, highest.maximum(logits.amax(0))
            terms, fading = logits.sub_(highest).clamp_min_(_LOWEST_EXPONENT).exp_(), (before - highest).exp()
            total = total * fading + terms.sum(0)
            pull.mul_(fading[:, None]).add_(self._table.product(terms.mul_(inverse).T, rows))
        return highest, total, pull

    def _unit_centers(self, places: Tensor) -> Tensor:
        return unit_length(self._table.read(WEIGHT, places.to(self._table.home)))

    def _of_all(self, tensor: Tensor) -> Tensor:
        if self._group is None:
            return tensor
        parts = [torch.empty_like(tensor) for _ in range(self._group.size())]
        dist.all_gather(parts, tensor.contiguous(), group=self._group)
        return torch.cat(parts)


def _put_at_true_classes(chunk: Tensor, rows: Tensor, values: Tensor) -> None:
    """`chunk` is (classes, samples). Set each sample's value in its row, if that lies inside the chunk."""
    if len(chunk):
        inside = rows.clamp(0, len(chunk) - 1)[None]
        chunk.scatter_(0, inside, values.where(inside == rows, chunk.gather(0, inside)))

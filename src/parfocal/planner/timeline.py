"""The memory of one micro-batch's forward and backward pass, moment by moment."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
import numpy.typing as npt

Series = npt.NDArray[np.float64]
"""One value for each moment."""


@dataclass(frozen=True)
class Call:
    """The moments of the forward pass that one call of a module takes."""

    module: str
    start: int
    end: int


@dataclass(frozen=True)
class Timeline:
    activations: Series
    """Bytes alive, other than the weights and their finished gradients."""
    gradients: Series
    """The share of all gradients that is finished."""
    workspace: Series
    """Bytes that the operation holds only while it runs."""
    reordered: Series
    """The same for a channels-last copy of its weight, which it makes if the weight is not stored so."""
    origins: npt.NDArray[np.int64]
    """In the forward pass the moment itself; in the backward pass the moment whose gradient is being computed."""
    turn: int
    """The first moment of the backward pass."""
    calls: list[Call]
    """In the order in which they start."""

    def backward_of(self, start: int, end: int) -> slice:
        """The moments that go back through these of the forward pass."""
        descending = self.origins[self.turn :]
        return slice(self.turn + int((descending >= end).sum()), self.turn + int((descending >= start).sum()))

    def of_stage(self, modules: Collection[str], beside: Series) -> tuple[float, float]:
        """What a stage's modules keep for the backward pass, and the most that they need on top of that.

        `beside` is held with the activations. A network that is called for several views visits each stage as often.
        """
        visits = [(is_own, next(calls).start) for is_own, calls in groupby(self.calls, lambda c: c.module in modules)]
        held, kept, working = self.activations + beside, 0.0, 0.0
        for (is_own, start), (_, end) in pairwise([*visits, (False, self.turn - 1)]):
            if is_own:
                peak = max(held[start : end + 1].max(), held[self.backward_of(start, end + 1)].max(initial=0))
                kept += self.activations[end] - self.activations[start]
                working = max(working, peak - self.activations[end])
        return kept, working

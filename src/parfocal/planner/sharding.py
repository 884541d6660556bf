"""What FSDP holds beside the activations, as it gathers and reduces one block after another.

Gloo copies the whole buffer of each all-gather and reduce-scatter, and NCCL does not. The copies are counted for both.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from parfocal.layout.arrangement import Layout
from parfocal.planner.timeline import Series, Timeline


@dataclass(frozen=True)
class ShardedWeights:
    """In bytes, unsharded."""

    blocks: Mapping[str, float]
    root: float
    """The weights in no block, which stay gathered for the whole pass."""
    gradients: float
    reduced_gradients: float
    """In the type in which they are summed over the shards."""


def sharded_peak(timeline: Timeline, weights: ShardedWeights, layout: Layout) -> float:
    """Activations, gathered weights, buffers, and gradients both whole and sharded."""
    calls = [call for call in timeline.calls if call.module in weights.blocks]
    # The root comes first. Around the blocks it is gathered already, and so counts as nothing.
    sizes, starts = [0.0, *(weights.blocks[call.module] for call in calls)], [call.start for call in calls]
    ends = [*starts, timeline.turn]
    widening = weights.reduced_gradients / max(1.0, weights.gradients)
    whole = timeline.gradients * weights.gradients
    reduced: Series = np.zeros_like(whole)
    buffers: Series = np.zeros_like(whole)
    collectives: Series = np.zeros_like(whole)  # between two operations, so never at once with their workspace

    # Forward, an all-gather's buffer is freed only after the next all-gather.
    buffers[: ends[0]] = previous = weights.root
    for call, size, next_start in zip(calls, sizes[1:], ends[1:], strict=True):
        buffers[call.start : next_start] = size
        buffers[call.start : call.end] += size
        collectives[call.start], previous = previous, size

    # Backward, the next block is prefetched, and a reduce-scatter's input is freed only at the next reduce-scatter.
    scattered = 0.0
    for call, size, prefetched, next_start in reversed(list(zip(calls, sizes[1:], sizes, ends[1:], strict=False))):
        before, inside = timeline.backward_of(call.end, next_start), timeline.backward_of(call.start, call.end)
        buffers[before] = size + scattered
        if inside.start == inside.stop:  # frozen, with nothing to train before it
            continue
        buffers[inside] = size + prefetched + scattered
        collectives[inside.start] = max(size, prefetched)  # the buffer that it is copied out of, or gloo's copy
        own, last = whole[inside.stop - 1] - whole[inside.start - 1], inside.stop - 1
        reducing = _reducing(own, own * widening, layout.shards)
        collectives[last] = max(collectives[last], reducing - own - size - scattered)
        reduced[inside.stop :] += own
        scattered = own * widening
    buffers[timeline.backward_of(0, ends[0])] = scattered
    of_root = whole[-1] - reduced[-1]
    collectives[-1] = max(0.0, _reducing(of_root, of_root * widening, layout.shards) - of_root - weights.root)

    accumulates = layout.share > layout.micro_batch
    shards = (np.full_like(whole, weights.gradients) if accumulates else reduced) / layout.shards
    if layout.replicas > layout.shards and (accumulates or widening != 1):
        shards += reduced * widening / layout.shards  # each all-reduce's input is kept until the pass ends
    passing = np.maximum(timeline.workspace + timeline.reordered, collectives)  # FSDP's weights are not channels-last
    return float((timeline.activations + weights.root + buffers + passing + whole - reduced + shards).max())


def _reducing(gradients: float, reduced: float, shards: int) -> float:
    """A reduce-scatter's input, first beside the gradients that fill it, then beside the output and gloo's copy."""
    return reduced + max(gradients, reduced + reduced / shards)

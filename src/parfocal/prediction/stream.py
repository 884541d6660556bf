"""Images through a network, batch by batch. Nothing of a batch outlives it but what the caller keeps."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from parfocal.core.errors import BadInputError, ParfocalError, first_line, some_of
from parfocal.core.messages import log
from parfocal.core.progress import Progress
from parfocal.core.system.processes import usable_cores
from parfocal.data.dataset import Indices, Values
from parfocal.data.transforms.preprocessing import Pixels, Preprocessing
from parfocal.prediction.images import Images, bears_threads

T = TypeVar("T")
Network = Callable[[Pixels], Sequence[Values]]
"""From (images, height, width, channels) to the metadata's `outputs`. Several threads may call it at once."""

_PIXELS_AT_ONCE = {"cpu": 16 * 224 * 224, "accelerator": 128 * 224 * 224}
_MOST_IMAGES_AT_ONCE = 256
_MOST_DECODERS = 12


def fitting_batch(preprocessing: Preprocessing, device_type: str = "cpu") -> int:
    pixels = _PIXELS_AT_ONCE["cpu" if device_type == "cpu" else "accelerator"]
    return min(_MOST_IMAGES_AT_ONCE, max(1, pixels // (preprocessing.size[0] * preprocessing.size[1])))


class Processes(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def gather(self, value: T) -> list[T]: ...


class _Alone:
    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        return [value]


@dataclass(frozen=True)
class Outputs:
    indices: Indices
    pixels: Pixels
    values: Sequence[Values]


@dataclass(frozen=True)
class Stream:
    network: Network
    preprocessing: Preprocessing
    batch_size: int
    decoders: int = field(default_factory=lambda: min(_MOST_DECODERS, usable_cores()))
    """Threads."""
    processes: Processes = field(default_factory=_Alone)

    def outputs(self, images: Images, title: str, unreadable: dict[str, str]) -> Iterator[Outputs]:
        """Of this process's share. `unreadable` collects the images that are left out, each with its cause."""
        own, not_finite = range(self.processes.rank, len(images), self.processes.size), 0
        parts = [own[start : start + self.batch_size] for start in range(0, len(own), self.batch_size)]
        with ExitStack() as stack:
            is_watched = len(parts) > 1 and threading.current_thread() is threading.main_thread()
            progress = stack.enter_context(Progress(title, len(own))) if is_watched else None
            is_pooled = self.decoders > 0 and len(own) > 1 and bears_threads(images)
            mapped = stack.enter_context(ThreadPoolExecutor(self.decoders)).map if is_pooled else map
            started = (mapped(partial(self._decoded, images, unreadable), part) for part in parts)
            ahead = next(started, iter(()))
            for part in parts:
                decoded, ahead = list(ahead), next(started, iter(()))
                if found := {index: one for index, one in zip(part, decoded, strict=True) if one is not None}:
                    values = self.network(pixels := np.stack(list(found.values())))
                    not_finite += int((~np.isfinite(values[0]).all(1)).sum())
                    yield Outputs(np.array(list(found)), pixels, values)
                if progress:
                    progress.advance(len(part))
        if not_finite:
            log.warning(f"The network's output is not finite for {not_finite:,} images. fp16 may have overflowed.")

    def embeddings(self, images: Images, place: int, title: str, unreadable: dict[str, str]) -> tuple[Indices, Values]:
        """The readable images' indices and that output, in their order, on every process."""
        room, filled = -(-len(images) // self.processes.size), 0
        indices, values = np.empty(room, np.int64), np.empty((0, 0), np.float32)
        for batch in self.outputs(images, title, unreadable):
            values = values if filled else np.empty((room, batch.values[place].shape[1]), np.float32)
            rows, filled = slice(filled, filled + len(batch.indices)), filled + len(batch.indices)
            indices[rows], values[rows] = batch.indices, batch.values[place]
        parts = [part for part in self.processes.gather((indices[:filled], values[:filled])) if len(part[0])]
        if len(parts) <= 1:
            return parts[0] if parts else (indices[:0], values)
        indices = np.sort(np.concatenate([theirs for theirs, _ in parts]))
        values = np.empty((len(indices), parts[0][1].shape[1]), np.float32)
        for theirs, their_values in parts:
            values[np.searchsorted(indices, theirs)] = their_values
        return indices, values

    def skipped(self, unreadable: dict[str, str], read: int) -> list[str]:
        """By all processes. It is said, and refused if nothing was read."""
        causes = dict(sorted(entry for theirs in self.processes.gather(unreadable) for entry in theirs.items()))
        listed = some_of([f"{name} ({cause.rstrip('.')})" for name, cause in causes.items()], 3)
        if not read:
            raise BadInputError(f"Not an image that can be read: {listed}.")
        if causes and not self.processes.rank:
            log.warning(f"{len(causes):,} unreadable images were left out: {listed}.")
        return list(causes)

    def _decoded(self, images: Images, unreadable: dict[str, str], index: int) -> Pixels | None:
        try:
            with images.open(index) as image:
                return self.preprocessing(image)[0]
        except (ParfocalError, MemoryError):
            raise
        except Exception as error:  # Pillow's decoders raise many kinds, from OSError to SyntaxError
            unreadable[images.name(index)] = first_line(error)
            return None

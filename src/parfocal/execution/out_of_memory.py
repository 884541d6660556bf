"""A device that has run out of memory: what would need less, and give the same result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from parfocal.config.sections.execution import Execution
from parfocal.core.errors import RunFailedError, first_line
from parfocal.layout.arrangement import Layout, micro_batch_sizes

_NOTHING_LEFT = "Start a new run with a lower train.norm_batch or data.size, or use more devices."


class DeviceFullError(RunFailedError):
    def __init__(self, message: str, halved: int | None = None, can_recompute: bool = False) -> None:
        """`halved` is the micro-batch to try next, if there is a smaller one."""
        super().__init__(message)
        self.halved, self.can_recompute = halved, can_recompute

    def remedy(self, asked: Execution) -> dict[str, Any] | None:
        """Among the keys that the user left to `auto`."""
        if asked.micro_batch == "auto" and self.halved:
            return {"micro_batch": self.halved}
        return {"recompute": True} if self.can_recompute else None


@contextmanager
def memory_explained(layout: Layout) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(map(_is_out_of_memory, (error, error.__cause__))):
            raise
        smaller = [size for size in micro_batch_sizes(layout) if size < layout.micro_batch]
        halved = max((size for size in smaller if 2 * size <= layout.micro_batch), default=min(smaller, default=None))
        fixes = ["lower execution.micro_batch"] * bool(smaller) + ["set execution.recompute=true"] * (
            not layout.recomputed
        )
        advice = f"{' or '.join(fixes).capitalize()}, and add --resume; the result stays the same."
        raise DeviceFullError(
            f"The device ran out of memory with micro-batches of {layout.micro_batch}. "
            f"{advice if fixes else _NOTHING_LEFT} "
            f"({first_line(error.__cause__ or error)})",
            halved,
            layout.settings.recompute == "auto" and not layout.recomputed,
        ) from error


def _is_out_of_memory(error: BaseException | None) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or str(error).startswith("MPS backend out of memory")

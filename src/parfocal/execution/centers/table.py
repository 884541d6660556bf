"""Where one process keeps its class centres and their optimizer state."""

from collections.abc import Iterator

import torch
from torch import Tensor

from parfocal.config.sections.execution import Centers
from parfocal.config.sections.optimization import Optimizer
from parfocal.core.contracts import ClassCenters
from parfocal.core.seeding import derive_seed
from parfocal.core.system.transfers import upload

WEIGHT = "weight"
_VALUES_AT_ONCE = {"cpu": 1 << 19, "accelerator": 1 << 25}
"""On a CPU, few enough to stay in the cache. Elsewhere, enough to keep the device busy."""

Places = Tensor | slice
"""Some of a table's rows, in order."""


def own_classes(classes: int, part: int, parts: int) -> range:
    each, left_over = divmod(classes, parts)
    return range(part * each + min(part, left_over), (part + 1) * each + min(part + 1, left_over))


def stored_keys(optimizer: Optimizer) -> tuple[str, ...]:
    is_adam = optimizer.name in ("adam", "adamw")
    return (WEIGHT, *(("exp_avg", "exp_avg_sq") if is_adam else ("momentum_buffer",) if optimizer.momentum else ()))


def rows_at_once(width: int, device_type: str) -> int:
    return max(1, _VALUES_AT_ONCE["cpu" if device_type == "cpu" else "accelerator"] // width)


class CenterTable:
    """Rows are read onto the device in the `wide` type, whatever they are stored in and wherever."""

    def __init__(
        self,
        centers: ClassCenters,
        classes: range,
        optimizer: Optimizer,
        storage: Centers,
        device: torch.device,
        wide: torch.dtype,
        narrow: torch.dtype | None = None,
    ) -> None:
        """`narrow` is the type of the large matrix products' operands."""
        self.classes, self.device, self.wide, self.narrow = classes, device, wide, narrow or wide
        self.home = torch.device("cpu") if storage.host else device
        self.chunk = rows_at_once(centers.width, device.type)
        dtype = torch.bfloat16 if storage.precision == "bf16" else wide
        self._scratch = torch.empty(0, dtype=wide, device=device)
        shape = (len(classes), centers.width)
        self.tensors = {key: torch.zeros(shape, dtype=dtype, device=self.home) for key in stored_keys(optimizer)}
        for places in self.slices():
            self.tensors[WEIGHT][places] = centers.initial(classes[places])

    def slices(self, rows: int | None = None) -> Iterator[slice]:
        rows = len(self.classes) if rows is None else rows
        return (slice(start, min(start + self.chunk, rows)) for start in range(0, rows, self.chunk))

    def scratch(self, rows: int, columns: int) -> Tensor:
        """Room that is handed out again by the next call. Asking the allocator each time would fragment its heap."""
        if len(self._scratch) < rows * columns:
            self._scratch = self._scratch.new_empty(0)
            self._scratch = self._scratch.new_empty((rows + columns) * columns)  # a rank's sample varies a little
        return self._scratch[: rows * columns].view(rows, columns)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return (left.to(self.narrow) @ right.to(self.narrow)).to(self.wide)

    def read(self, key: str, places: Places) -> Tensor:
        """The rows themselves where that is possible, else a copy."""
        stored = self.tensors[key]
        rows = stored[places] if isinstance(places, slice) else stored.index_select(0, places)
        return rows.to(self.device).to(self.wide)

    def write(self, key: str, places: Places, rows: Tensor, noise: Tensor | None) -> None:
        """Store what `read` gave. That may be changed on the way."""
        stored = self.tensors[key]
        if stored.dtype == torch.bfloat16 and noise is not None:
            # bf16 is the upper half of fp32. Adding noise to the lower half and cutting it off rounds without bias.
            rows = rows.float().view(torch.int32).add_(noise).bitwise_and_(-1 << 16).view(torch.float32)
        rows = rows.to(stored.dtype).to(self.home)
        if not isinstance(places, slice):
            stored.index_copy_(0, places, rows)
        else:
            stored[places] = rows  # PyTorch skips a copy onto itself

    def rounding_noise(self, seed: int, step: int, key: str) -> Tensor | None:
        """One number for each column. It is new in each step, which is all that rounding without bias needs."""
        stored = self.tensors[key]
        if stored.dtype != torch.bfloat16:
            return None
        generator = torch.Generator().manual_seed(derive_seed(seed, "rounding", step, key))
        noise = torch.randint(1 << 16, stored.shape[1:], generator=generator, dtype=torch.int32, device="cpu")
        return upload(noise, self.device)

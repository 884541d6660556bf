"""fp16's loss scale. Every rank sees the same overflows, so their scales never drift apart."""

import torch
from torch import Tensor

from parfocal.config.sections.execution import LossScale

_LOWEST = 2.0**-8


class LossScaler:
    """Its state lies on the device, so that following an overflow needs no word from there."""

    def __init__(self, precision: str, settings: LossScale, device: torch.device) -> None:
        self._settings = settings = settings if precision == "fp16" else LossScale(initial=1, dynamic=False)
        self._device = device
        self.scale: Tensor | float = settings.initial
        self._clean: Tensor
        self._overflows: Tensor
        self.load_state({"scale": settings.initial, "clean": 0, "overflows": 0})

    def excuses(self, loss: Tensor) -> Tensor | None:
        """Whether a gradient that is not finite may just mean that the scale is too high."""
        return loss.isfinite() & (self.scale > _LOWEST) if self._settings.dynamic else None

    def record(self, finite: Tensor) -> None:
        if not (settings := self._settings).dynamic:
            return
        # Steps in a row without an overflow, and with one.
        clean, overflows = (self._clean + 1) * finite, (self._overflows + 1) * ~finite
        grows, shrinks = clean >= settings.growth_interval, overflows >= settings.backoff_after
        scale = torch.where(grows, self.scale * settings.growth, self.scale).clamp_max(settings.maximum)
        self.scale = torch.where(shrinks, (scale * settings.backoff).clamp_min(_LOWEST), scale)
        self._clean, self._overflows = clean * ~grows, overflows * ~shrinks

    def state(self) -> dict[str, float] | None:
        if not self._settings.dynamic:
            return None
        return {"scale": float(self.scale), "clean": int(self._clean), "overflows": int(self._overflows)}

    def load_state(self, state: dict[str, float] | None) -> None:
        if state is not None and self._settings.dynamic:
            self.scale = torch.tensor(float(min(state["scale"], self._settings.maximum)), device=self._device)
            self._clean, self._overflows = (
                torch.tensor(int(state[key]), device=self._device) for key in ("clean", "overflows")
            )

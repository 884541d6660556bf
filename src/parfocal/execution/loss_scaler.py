"""fp16's loss scale. Every rank sees the same overflows, so their scales never drift apart."""

from dataclasses import dataclass

from parfocal.config.sections.execution import LossScale

_LOWEST = 2.0**-8


@dataclass
class LossScaler:
    settings: LossScale
    scale: float
    clean: int = 0
    """Steps in a row without an overflow."""
    overflows: int = 0
    """Steps in a row with one."""

    @classmethod
    def for_precision(cls, precision: str, settings: LossScale) -> "LossScaler":
        if precision != "fp16":
            settings = LossScale(initial=1, dynamic=False)
        return cls(settings, min(settings.initial, settings.maximum) if settings.dynamic else settings.initial)

    @property
    def can_back_off(self) -> bool:
        return self.settings.dynamic and self.scale > _LOWEST

    def record(self, *, overflowed: bool) -> None:
        if not self.settings.dynamic:
            return
        self.clean, self.overflows = (0, self.overflows + 1) if overflowed else (self.clean + 1, 0)
        if self.overflows >= self.settings.backoff_after:
            self.scale, self.overflows = max(self.scale * self.settings.backoff, _LOWEST), 0
        elif self.clean >= self.settings.growth_interval:
            self.scale, self.clean = min(self.scale * self.settings.growth, self.settings.maximum), 0

    def state(self) -> dict[str, float] | None:
        return (
            {"scale": self.scale, "clean": self.clean, "overflows": self.overflows} if self.settings.dynamic else None
        )

    def load_state(self, state: dict[str, float] | None) -> None:
        if state is not None and self.settings.dynamic:
            self.scale = min(state["scale"], self.settings.maximum)
            self.clean, self.overflows = int(state["clean"]), int(state["overflows"])

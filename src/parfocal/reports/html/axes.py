"""The axis of a chart: its range, its ticks and their labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

_STEPS = (1, 2, 2.5, 5, 10)
_MOST_GAPS = 5


@dataclass(frozen=True)
class Axis:
    label: str = ""
    kind: Literal["number", "count", "share", "log"] = "number"
    includes: Sequence[float] = ()
    """Values that are on it, whatever the data."""

    def fitted(self, values: Sequence[float], *, to_ticks: bool) -> "Scale":
        """With `to_ticks` it begins and ends on a tick, and otherwise with the values."""
        low, high = min(known := [*values, *self.includes]), max(known)
        if self.kind == "log":
            first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
            powers = range(last := max(last, first + 1), first - 1, -math.ceil((last - first) / _MOST_GAPS))
            return Scale(first, last, {10.0**power: _number(10.0**power, 10.0**power) for power in powers}, True)
        if high - low <= 1e-9 * abs(high):
            margin = 1 if self.kind == "count" else abs(high) / 10 or 1
            low, high = (max(0, low - margin) if low >= 0 else low - margin), high + margin
            high = min(high, 1) if self.kind == "share" else high
        step = self._step((high - low) / _MOST_GAPS)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        if to_ticks:
            low, high = first * step, last * step
        ticks = [number * step for number in range(first, last + 1) if low - step / 1e6 <= number * step]
        return Scale(low, high, {tick: self._label(tick, step) for tick in ticks if tick <= high + step / 1e6})

    def reading(self, value: float) -> str:
        return f"{value:.2%}" if self.kind == "share" else f"{value:,.0f}" if self.kind == "count" else f"{value:.4g}"

    def _step(self, least: float) -> float:
        is_whole = self.kind == "count"
        unit = 10.0 ** math.floor(math.log10(least := max(least, is_whole)))
        return next(
            step * unit for step in _STEPS if step * unit >= least * (1 - 1e-9) and not (is_whole and step * unit % 1)
        )

    def _label(self, tick: float, step: float) -> str:
        return f"{_number(100 * tick, 100 * step)}%" if self.kind == "share" else _number(tick, step)


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def share(self, value: float) -> float:
        """How far along the axis it lies."""
        return ((math.log10(value) if self.is_log else value) - self.low) / (self.high - self.low)


def _number(value: float, step: float) -> str:
    """As short as ticks this far apart allow."""
    if value and not 1e-3 <= step < 1e9:
        digits = max(0, math.floor(math.log10(abs(value))) - math.floor(math.log10(step)) + 1)
        mantissa, exponent = f"{value:.{digits}e}".split("e")
        text = f"{float(mantissa):.12g}e{int(exponent)}"
    elif value and step >= 1e3:
        text = f"{value / 1e6:.12g}M" if step >= 5e5 else f"{value / 1e3:.12g}k"
    else:
        text = f"{value:.12g}"
    return text.replace("-", "−")

"""Durations as people write them (`500`, `2 epochs`, `10%`, `5 epochs - 1`), and their length in steps."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

_TERM = re.compile(r"\s*([+-]?)\s*(\d+\.?\d*|\.\d+)\s*(%|[a-z]*)\s*")
_UNITS: dict[str, tuple[str, int | Fraction]] = {
    **dict.fromkeys(["", "update", "updates", "step", "steps"], ("steps", 1)),
    **dict.fromkeys(["epoch", "epochs"], ("epochs", 1)),
    "%": ("percent", 1),
    "ms": ("seconds", Fraction(1, 1000)),
    **dict.fromkeys(["s", "sec", "second", "seconds"], ("seconds", 1)),
    **dict.fromkeys(["min", "minute", "minutes"], ("seconds", 60)),
    **dict.fromkeys(["h", "hour", "hours"], ("seconds", 3600)),
}


@dataclass(frozen=True)
class Amount:
    """A duration, summed by unit."""

    steps: Fraction = Fraction(0)
    epochs: Fraction = Fraction(0)
    percent: Fraction = Fraction(0)
    seconds: Fraction = Fraction(0)

    @property
    def counts_steps(self) -> bool:
        return bool(self.steps or self.epochs or self.percent)


def parse_duration(duration: int | str) -> Amount:
    text, position = str(duration).lower(), 0
    sums: dict[str, Fraction] = {}
    while position < len(text) or not sums:
        term = _TERM.match(text, position)
        if term is None or term[3] not in _UNITS or term[1] not in (("+", "-") if sums else ("",)):
            raise ValueError("write a number of steps, or a duration such as '2 epochs' or '10%'")
        unit, size = _UNITS[term[3]]
        sums[unit] = sums.get(unit, Fraction(0)) + Fraction(term[1] + term[2]) * size
        position = term.end()
    amount = Amount(**sums)
    if amount.steps.denominator != 1:
        raise ValueError("a bare number counts whole steps; for a share write '0.5 epochs' or '10%'")
    return amount


def in_seconds(time: str) -> float:
    return float(parse_duration(time).seconds)


@dataclass(frozen=True)
class Clock:
    """The length of an epoch and of the run, in steps."""

    epoch: int
    total: int

    def steps(self, duration: int | str) -> int:
        """The nearest whole number of steps, and at least one for any positive duration."""
        amount = parse_duration(duration)
        exact = amount.steps + amount.epochs * self.epoch + amount.percent * self.total / 100
        return max(1, math.floor(exact + Fraction(1, 2))) if exact > 0 else 0

"""How much accuracy an integer file may lose, and how few layers must stay in float for that."""

import math
from collections.abc import Callable

from parfocal.core.metrics import Metric
from parfocal.quantization.fidelity import Fidelity

LEAST_SQNR = 20.0
"""In dB, so the noise has a hundredth of the outputs' power: a point of R², and about one of accuracy.

A few dozen images show this well, without labels, where they could never show a point of accuracy.
"""
_POINT, _DISAGREEMENT = 0.01, 0.05
"""Most of the answers that change were doubtful, and about as many of them are mended as spoiled."""
_STANDARD_ERRORS = 2


def drop(metric: Metric, before: float, after: float) -> float:
    """That of an error in the targets' unit is a share of itself."""
    scale = max(abs(before), 1e-30) if metric.unit == "target" else 1
    return round(metric.sign * (before - after) / scale, 12)


def tolerated_drop(fidelity: Fidelity, *, has_labels: bool) -> float:
    """The default budget, with the sampling error of a comparison on so many images."""
    budget = _POINT if has_labels else _DISAGREEMENT
    changed = max(1 - fidelity.agreement, budget) if has_labels else budget
    return budget + _STANDARD_ERRORS * math.sqrt(changed / fidelity.samples)


def fewest(layers: int, is_enough: Callable[[int], bool]) -> int | None:
    """The least count below `layers` that is enough, by doubling and then halving."""
    failing, passing = -1, layers
    while passing - failing > 1:
        count = min(max(failing + 1, 2 * failing), layers - 1) if passing == layers else (failing + passing) // 2
        failing, passing = (failing, count) if is_enough(count) else (count, passing)
    return None if passing == layers else passing

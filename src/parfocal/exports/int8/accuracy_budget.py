"""How much accuracy an integer file may lose, and how few layers must stay in float for that."""

import math
from collections.abc import Callable, Collection, Mapping

from parfocal.core.metrics import Metric
from parfocal.quantization.fidelity import Fidelity
from parfocal.quantization.plan import Layer
from parfocal.quantization.ptq.calibrator import Calibrator

LEAST_SQNR = 20.0
"""In dB, so the noise has a hundredth of the outputs' power: a point of R², and about one of accuracy.

A few dozen images show this well, without labels, where they could never show a point of accuracy.
"""
LEAST_AGREEMENT = 0.975
"""What is aimed at, so that a few hundred other images show 95 %. It counts where many answers are close calls."""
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


def is_close(calibrator: Calibrator) -> bool:
    return calibrator.sqnr >= LEAST_SQNR and calibrator.likely_agreement >= LEAST_AGREEMENT


def worth_keeping(sensitivity: Mapping[str, float], layers: Collection[Layer]) -> list[str]:
    """First those that in float remove the most noise for their price, which is in weights and in work."""
    weights = {layer.name: math.prod(layer.operation.weight_shape) for layer in layers}
    places = {layer.name: math.prod(layer.operation.shape) / layer.operation.weight_shape[0] for layer in layers}
    work = {name: weights[name] * places[name] for name in weights}
    price = {
        name: 2 / len(weights) + weights[name] / sum(weights.values()) + work[name] / sum(work.values())
        for name in weights
    }
    return sorted(sensitivity, key=lambda name: sensitivity[name] + 10 * math.log10(price[name]))


def fewest(layers: int, is_enough: Callable[[int], bool]) -> int | None:
    """The least count below `layers` that is enough, by growing steps and then halving, to within an eighth."""
    failing, passing = -1, layers
    while passing - failing > (1 if passing == layers else max(1, passing // 8)):
        count = min(max(failing + 1, 4 * failing), layers - 1) if passing == layers else (failing + passing) // 2
        failing, passing = (failing, count) if is_enough(count) else (count, passing)
    return None if passing == layers else passing

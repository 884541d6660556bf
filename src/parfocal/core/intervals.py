"""95 % confidence intervals for a share, of samples that may come in groups."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import numpy.typing as npt

Interval = tuple[float, float]
NORMAL = NormalDist().inv_cdf(0.975)


def wilson(share: float, trials: float) -> Interval:
    """Unlike the usual ± 1.96 standard errors, it holds for few trials, and at 0 and 100 %."""
    pull = NORMAL**2 / trials
    centre, reach = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max(0.0, min(share, (centre - reach) / (1 + pull))), min(1.0, max(share, (centre + reach) / (1 + pull)))


def of_difference(value: float, interval: Interval, base: float, base_interval: Interval) -> Interval:
    """Newcombe's, for `value − base`. It takes the two as independent, so on the same images it is too wide."""
    below = math.hypot(value - interval[0], base_interval[1] - base)
    above = math.hypot(interval[1] - value, base - base_interval[0])
    return value - base - below, value - base + above


def samples_of_mean(sizes: Sequence[float]) -> float:
    """For a mean of one share per class: the number of samples that would give one share the same variance."""
    return len(sizes) ** 2 / sum(1 / size for size in sizes)


def effective_samples(groups: npt.NDArray[np.int64], correctness: npt.NDArray[np.float64] | None = None) -> float:
    """How many independent samples would make the mean of `correctness` as certain.

    It follows from the variance between groups. Where that cannot be told, each group counts as one sample would.
    """
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    count, kinds = len(groups), len(sizes)
    fewest = float(count**2 / np.square(sizes).sum())
    if correctness is None or kinds in (1, count) or not np.ptp(correctness):
        return fewest
    between = np.square(np.bincount(group, correctness - correctness.mean())).sum() / count**2 * kinds / (kinds - 1)
    measured = min(count, correctness.var(ddof=1) / max(between, 1e-300))
    # Few groups measure their own variance poorly, which Korn and Graubard allow for in this way.
    return max(fewest, float(measured) * (student(count - 1) / student(kinds - 1)) ** 2)


def student(freedom: int) -> float:
    """The same quantile of Student's t, by Fisher's series, which is within 1 % from two degrees of freedom."""
    z = NORMAL
    terms = [z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384]
    terms.append((79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160)
    return sum(term / freedom**power for power, term in enumerate(terms))

"""What a ridge regression predicts for each image when it is fitted without that image's group."""

from collections.abc import Sequence

import numpy as np

from parfocal.data.dataset import Floats, Indices, Values

_PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
"""On features of length 1."""
_LARGEST_GROUP = 256
"""A larger one is left out in parts, as the work grows with the cube of its size."""


def concatenated(parts: Sequence[Values]) -> Values:
    """Centred and of length 1, with as much say for each network."""
    centred = [part - part.mean(0) for part in (np.nan_to_num(one, posinf=0, neginf=0) for one in parts)]
    units = [part / np.linalg.norm(part, axis=1, keepdims=True).clip(1e-12) for part in centred]
    return np.asarray(np.hstack(units) / len(parts) ** 0.5, np.float32)


def cross_val_predict(features: Values, targets: Floats, groups: Indices, weights: Floats) -> Floats:
    """(images, targets), at the penalty with the least squared error. `weights` are above 0."""
    roots = np.sqrt(weights)[:, None]
    design, wanted = np.hstack([features, np.ones((len(features), 1))]) * roots, targets * roots
    if len(design) < design.shape[1]:
        strengths, basis = np.linalg.eigh(design @ design.T)
        turned = basis * np.sqrt(strengths.clip(0))
    else:
        strengths, basis = np.linalg.eigh(design.T @ design)
        turned = design @ basis
    moments, parts = turned.T @ wanted, _parts(groups)

    def residuals(penalty: float) -> Floats:
        shrunk = turned / (strengths + penalty)
        left = wanted - shrunk @ moments
        for rows in parts:  # the fit without these images follows from the fit with them
            leverage = shrunk[rows] @ turned[rows].swapaxes(1, 2)
            left[rows] = np.linalg.solve(np.eye(rows.shape[1]) - leverage, left[rows])
        return np.asarray(left)

    return np.asarray(targets - min(map(residuals, _PENALTIES), key=lambda left: np.square(left).sum()) / roots)


def _parts(groups: Indices) -> list[Indices]:
    """For each size of group, the rows as (groups, size)."""
    order, by_size = np.argsort(groups, kind="stable"), dict[int, list[Indices]]()
    for group in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        for start in range(0, len(group), _LARGEST_GROUP):
            by_size.setdefault(len(rows := group[start : start + _LARGEST_GROUP]), []).append(rows)
    return list(map(np.stack, by_size.values()))

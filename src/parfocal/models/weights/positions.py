"""Resizing position embeddings. They are stored as one row, which does not say what grid it was."""

import math
from collections.abc import Sequence

from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn


def resized_positions(
    stored: Tensor, wanted: Tensor, network: nn.Module, trained_size: Sequence[int] | None, *, antialias: bool
) -> Tensor:
    """For the network's grid, or as they are if their own cannot be told."""
    if not stored.ndim == wanted.ndim == 3:
        return stored
    patches = getattr(network, "patch_embed", None)
    grid = list(getattr(patches, "grid_size", None) or [math.isqrt(wanted.shape[1])] * 2)
    extra_tokens = wanted.shape[1] - math.prod(grid)
    if not min(grid) or not 0 <= extra_tokens < stored.shape[1]:
        return stored
    count, old = stored.shape[1] - extra_tokens, None
    grids = [[rows, count // rows] for rows in range(1, count + 1) if count % rows == 0]
    if trained_size and hasattr(patches, "grid_size"):
        patch = getattr(patches, "patch_size", (1, 1))
        shape = trained_size[0] / patch[0] / (trained_size[1] / patch[1])
        old = min(grids, key=lambda one: abs(math.log(one[0] / one[1] / shape)))
        if not (old[0] - 1) / (old[1] + 1) < shape < (old[0] + 1) / max(old[1] - 1, 0.5):
            old = None
    if old is None and stored.shape[1] != wanted.shape[1]:
        alike = (one for rows, columns in ((1, 1), grid) for one in grids if one[0] * columns == one[1] * rows)
        old = next(alike, None)
    if old is None or old == grid:
        return stored
    return resample_abs_pos_embed(stored, grid, old, extra_tokens, antialias=antialias)  # type: ignore[no-any-return]

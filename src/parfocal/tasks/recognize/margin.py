"""The combined margin of SphereFace, ArcFace and CosFace."""

import torch
from torch import Tensor

from parfocal.tasks.recognize.config import Margin


def with_margin(margin: Margin, cosines: Tensor) -> Tensor:
    """cos(m1·θ + m2) − m3, with no special case for angles past π."""
    if (margin.m1, margin.m2) == (1, 0):
        return cosines - margin.m3
    inside = 1 - torch.finfo(cosines.dtype).eps  # at ±1 the arccosine's slope is infinite
    return (margin.m1 * cosines.clamp(-inside, inside).acos() + margin.m2).cos() - margin.m3

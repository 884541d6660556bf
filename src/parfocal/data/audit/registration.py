"""How alike two thumbnails are once one has been turned, mirrored and warped onto the other."""

import torch
from torch import Tensor
from torch.nn import functional

SIDE = 32

_MOST_SHIFT = 5
_PADDED = 40
_WARP_STEPS = 4
_WORTH_WARPING = 0.3
_LEAST_OVERLAP = 0.6
_COMPRESSION_NOISE = 0.75
"""In grey levels. Fainter detail is not brought up to full contrast."""


def detail(thumbnails: Tensor) -> Tensor:
    """Band-passed and at even contrast, so that a match must hold all over an image, not only on its boldest shape."""
    pixels = thumbnails.float()
    band = _blurred(pixels, 0.6) - _blurred(pixels, 1.5)
    return band / (_blurred(band.square(), 2.0) + _COMPRESSION_NOISE**2).sqrt()


def correlations(first: Tensor, second: Tensor, orientations: slice) -> Tensor:
    """(2, pairs) of `detail`, in the best of some of the eight orientations: as they lie, and after an affine warp."""
    turned = torch.stack([second, second.flip(1), second.flip(2), second.flip(1, 2)], 1)
    turned = torch.cat([turned, turned.mT], 1)[:, orientations]
    size, shifts = (_PADDED, _PADDED), torch.arange(-_MOST_SHIFT, _MOST_SHIFT + 1)
    products = torch.fft.irfft2(torch.fft.rfft2(turned, size) * torch.fft.rfft2(first, size).conj()[:, None], size)
    lengths = (first.flatten(1).norm(dim=1) * second.flatten(1).norm(dim=1)).clamp_min(1e-6)
    by_shift = products[:, :, shifts[:, None], shifts] / lengths[:, None, None, None]
    best, place = by_shift.flatten(1).max(1)
    orientation, down, right = torch.unravel_index(place, by_shift.shape[1:])
    if len(some := (best > _WORTH_WARPING).nonzero().flatten()):
        start = torch.stack([shifts[right], shifts[down]], 1)[some] * 2 / SIDE
        best[some] = best[some].maximum(_warped_correlation(first[some], turned[some, orientation[some]], start))
    return torch.stack([by_shift[:, :, _MOST_SHIFT, _MOST_SHIFT].amax(1), best])


def _warped_correlation(fixed: Tensor, moving: Tensor, shift: Tensor) -> Tensor:
    """Lucas-Kanade from `shift`, with the gradients of `fixed`, which are computed once."""
    axis = (2 * torch.arange(SIDE) + 1) / SIDE - 1
    points = torch.stack([axis.repeat(SIDE), axis.repeat_interleave(SIDE), torch.ones(SIDE**2)])
    slopes = torch.stack(torch.gradient(fixed, spacing=2 / SIDE, dim=(2, 1)), 1).flatten(2)
    jacobian = (slopes[:, :, None] * points).flatten(1, 2)
    step = torch.linalg.inv(jacobian @ jacobian.mT + torch.eye(6)) @ jacobian
    warp, target = torch.cat([torch.eye(2).expand(len(fixed), 2, 2), shift[:, :, None]], 2), fixed.flatten(1)
    for _ in range(_WARP_STEPS + 1):
        grid = (warp @ points).mT
        inside = grid.abs().amax(2) <= 1 - 1 / SIDE
        warped = functional.grid_sample(moving[:, None], grid[:, None], align_corners=False).flatten(1) * inside
        warp = warp + (step @ (target * inside - warped)[:, :, None]).view(-1, 2, 3)
    return functional.cosine_similarity(target * inside, warped) * (inside.float().mean(1) >= _LEAST_OVERLAP)


def _blurred(images: Tensor, deviation: float) -> Tensor:
    places = torch.arange(SIDE)
    weights = torch.softmax(-((places[:, None] - places) ** 2) / (2 * deviation**2), 1)
    return weights @ images @ weights.T

"""Features that need no training, to judge a data set by where the network starts from scratch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_LONGEST_SIDE = 96
_DIRECTIONS = 8
_GRIDS = (1, 2, 4)


class HandcraftedFeatures(nn.Module):
    """The mean and the peak of each colour and each direction of edges, over the image, its quarters and sixteenths.

    Unlike a network that was trained with flips, it tells an image from its mirror image.
    """

    def forward(self, images: Tensor) -> Tensor:
        height, width = (min(side, _LONGEST_SIDE) for side in images.shape[2:])
        images = functional.adaptive_avg_pool2d(images, (height, width))
        grey = functional.pad(images.mean(1, keepdim=True), (1, 1, 1, 1), "replicate")
        across, down = grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2], grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1]
        angles = torch.arange(_DIRECTIONS, device=images.device).view(-1, 1, 1) * (2 * torch.pi / _DIRECTIONS)
        length = torch.hypot(across, down).clamp_min(1e-6)
        edges = ((across * angles.cos() + down * angles.sin()) / length).relu() ** 4 * length
        maps = torch.cat([edges, images.relu(), (-images).relu()], 1)
        pools = (functional.adaptive_avg_pool2d, functional.adaptive_max_pool2d)
        return torch.cat([pool(maps, grid).flatten(1).sqrt() / grid for pool in pools for grid in _GRIDS], 1)

"""Features that need no training, to judge a data set by where the network starts from scratch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

LONGEST_SIDE = 96
"""Larger images would take longer, and tell no more."""
_DIRECTIONS = 8
_GRIDS = (1, 2, 4)


class HandcraftedFeatures(nn.Module):
    """The mean and the peak of each colour and each direction of edges, over the image, its quarters and sixteenths.

    Unlike a network that was trained with flips, it tells an image from its mirror image.
    """

    def forward(self, images: Tensor) -> Tensor:
        images = images.cpu()  # MPS pools only into grids that divide the image
        grey = functional.pad(images.mean(1), (1, 1, 1, 1), "replicate")
        slopes = torch.stack([grey[:, 1:-1, 2:] - grey[:, 1:-1, :-2], grey[:, 2:, 1:-1] - grey[:, :-2, 1:-1]], 3)
        angles = torch.arange(_DIRECTIONS, device=images.device) * (2 * torch.pi / _DIRECTIONS)
        length = torch.hypot(*slopes.unbind(3)).clamp_min(1e-6)[..., None]
        edges = (slopes / length @ torch.stack([angles.cos(), angles.sin()])).relu_().square_().square_().mul_(length)
        colours = images.permute(0, 2, 3, 1)
        maps = torch.cat([edges, colours.relu(), (-colours).relu_()], 3).permute(0, 3, 1, 2)
        # The coarser grids follow from the finest.
        pools = (functional.adaptive_avg_pool2d, functional.adaptive_max_pool2d)
        finest = [(pool, pool(maps, max(_GRIDS))) for pool in pools]
        return torch.cat([pool(cells, grid).flatten(1).sqrt() / grid for pool, cells in finest for grid in _GRIDS], 1)

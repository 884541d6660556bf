"""Where a Vision Transformer's class token looks."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from parfocal.reports.context import UnavailableError

_HEAT = np.array([(0, 0, 12), (90, 20, 120), (215, 60, 70), (250, 165, 20), (255, 250, 190)])
_SHARE_OF_HEAT = 0.7


@torch.no_grad()
def class_attention(network: Any, images: Tensor) -> Tensor:
    """(images, heads, rows, columns): the last block's attention from the class token to each patch."""
    blocks = getattr(network, "blocks", None)
    attention: Any = getattr(blocks[-1], "attn", None) if isinstance(blocks, nn.Sequential | nn.ModuleList) else None
    patch = getattr(getattr(network, "patch_embed", None), "patch_size", None)
    unavailable = UnavailableError("The network is not a Vision Transformer with a class token.")
    if getattr(network, "cls_token", None) is None or patch is None or not hasattr(attention, "fused_attn"):
        raise unavailable
    seen: list[Tensor] = []
    was_fused, attention.fused_attn = attention.fused_attn, False  # the fused kernel never holds the weights
    try:
        with attention.attn_drop.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, :, 0])):
            network(images)
    finally:
        attention.fused_attn = was_fused
    rows, columns = (side // step for side, step in zip(images.shape[2:], patch, strict=True))
    if not seen or seen[0].shape[2] != rows * columns + getattr(network, "num_prefix_tokens", 1):
        raise unavailable
    return seen[0][:, :, -rows * columns :].reshape(len(images), -1, rows, columns).float().cpu()


def overlaid(picture: Image.Image, weights: Tensor) -> Image.Image:
    """The picture in grey, under the weights as heat, from 0 to their largest."""
    shares = (weights / weights.max()).nan_to_num().numpy()
    heat = np.stack([np.interp(shares, np.linspace(0, 1, len(_HEAT)), channel) for channel in _HEAT.T], 2)
    cover = Image.fromarray(heat.astype(np.uint8)).resize(picture.size, Image.Resampling.NEAREST)
    return Image.blend(picture.convert("L").convert("RGB"), cover, _SHARE_OF_HEAT)

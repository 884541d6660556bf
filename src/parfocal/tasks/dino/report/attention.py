"""Where a Vision Transformer's class token looks."""

from typing import Any

import torch
from torch import Tensor, nn

from parfocal.reports.context import UnavailableError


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

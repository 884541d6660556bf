"""A Vision Transformer's last block, computed only for the one token that its head reads."""

from functools import partial
from typing import Any

from timm.layers import Attention, Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional


def last_block(network: Any) -> str | None:
    """Its name, where all after it is known to read the class token alone."""
    if not isinstance(network, VisionTransformer) or network.global_pool != "token" or network.attn_pool is not None:
        return None
    methods = ("forward_features", "forward_head", "pool")
    if any(getattr(type(network), name) is not getattr(VisionTransformer, name) for name in methods):
        return None
    block: Any = network.blocks[-1] if len(network.blocks) else None
    if type(block) is not Block or (type(block.attn), type(block.mlp)) != (Attention, Mlp) or block.attn.attn_drop.p:
        return None
    if getattr(block.attn, "gate", None) is not None:
        return None
    return f"blocks.{len(network.blocks) - 1}"


def keep_class_token(block: nn.Module) -> None:
    """Dropout masks count from a sample's first value, so the class token keeps its own."""
    block.forward = partial(_for_class_token, block)


def _for_class_token(block: Any, tokens: Tensor) -> Tensor:
    attention = block.attn
    # Each is (images, heads, tokens, width of a head).
    query, key, value = (
        attention.qkv(block.norm1(tokens)).unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
    )
    mixed = functional.scaled_dot_product_attention(attention.q_norm(query[:, :, :1]), attention.k_norm(key), value)
    mixed = attention.proj_drop(attention.proj(attention.norm(mixed.transpose(1, 2).flatten(2))))
    token: Tensor = tokens[:, :1] + block.drop_path1(block.ls1(mixed))
    return token + block.drop_path2(block.ls2(block.mlp(block.norm2(token))))  # type: ignore[no-any-return]

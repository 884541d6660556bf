"""A Vision Transformer's last block, computed only for the one token that its head reads."""

from typing import Any

from timm import layers
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from parfocal.kernels.forward import replace_forward
from parfocal.models.analysis.stock import is_exactly, is_stock
from parfocal.models.heads import own_class

_TOKEN_BY_TOKEN = {
    *(nn.Identity, nn.Linear, nn.Dropout, nn.LayerNorm, nn.RMSNorm, nn.GELU, nn.ReLU, nn.SiLU),
    *(layers.Mlp, layers.DropPath, layers.LayerScale, layers.LayerNorm, layers.RmsNorm),
    *(layers.GELU, layers.GELUTanh, layers.QuickGELU),
}


def last_block(network: Any) -> str | None:
    """Its name, where all after it is known to read the class token alone."""
    if own_class(network) is not VisionTransformer or network.global_pool != "token" or network.attn_pool is not None:
        return None
    if not is_exactly(network.blocks, nn.Sequential) or not len(network.blocks):
        return None
    block: Any = network.blocks[-1]
    if type(block) is not Block or type(block.attn) is not layers.Attention:
        return None
    parts = [part for part in (*block.modules(), *network.norm.modules()) if part not in (block, block.attn)]
    if not all(type(part) in _TOKEN_BY_TOKEN for part in parts):
        return None
    if not all(map(is_stock, (network, network.blocks, block, block.attn, *parts))):
        return None
    attention = block.attn
    is_shared = sum(module is block for _, module in network.named_modules(remove_duplicate=False)) > 1
    has_own_scale = attention.scale != attention.head_dim**-0.5
    if is_shared or has_own_scale or attention.attn_drop.p or getattr(attention, "gate", None) is not None:
        return None
    return f"blocks.{len(network.blocks) - 1}"


def keep_class_token(network: Any) -> None:
    """Dropout masks count from a sample's first value, so the class token keeps its own."""
    replace_forward(network.blocks[-1], _for_class_token, network.blocks[-1])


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

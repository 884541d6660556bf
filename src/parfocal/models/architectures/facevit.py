"""FaceViT (An et al., 2022): a Vision Transformer whose embedding is made from all its tokens."""

from collections.abc import Sequence

import torch
from timm.layers import PatchEmbed
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from parfocal.models.layers.embedding import EmbeddingNetwork


class TokenDropping(nn.Module):
    """In training, keeps a random share of each image's tokens. Returns them, and the order that it drew."""

    def __init__(self, ratio: float) -> None:
        super().__init__()
        self.ratio = ratio

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        if not (self.training and self.ratio):
            return tokens, None
        order = torch.rand(tokens.shape[:2], device=tokens.device).argsort(dim=1, stable=True)
        return tokens.take_along_dim(order[:, : int(tokens.shape[1] * (1 - self.ratio)), None], 1), order


class TokenRestoring(nn.Module):
    """Puts the tokens back in their places, with a learned one for each that was dropped."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, width) * 0.02)

    def forward(self, tokens: Tensor, order: Tensor | None) -> Tensor:
        if order is None:
            return tokens
        fillers = self.token.expand(len(tokens), order.shape[1] - tokens.shape[1], -1)
        return torch.cat([tokens, fillers], 1).take_along_dim(order.argsort(1)[..., None], 1)


class FaceViT(EmbeddingNetwork):
    def __init__(
        self,
        embed_dim: int,
        depth: int,
        num_heads: int = 8,
        patch_size: int = 9,
        num_features: int = 512,
        drop_path_rate: float = 0.1,
        mask_ratio: float = 0.1,
        img_size: int | Sequence[int] = 112,
        in_chans: int = 3,
        num_classes: int = 0,
    ) -> None:
        super().__init__()
        self.patch_embed = PatchEmbed(img_size, patch_size, in_chans, embed_dim)  # type: ignore[arg-type]
        tokens: int = self.patch_embed.num_patches
        self.pos_embed = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, tokens, embed_dim), std=0.02))
        self.drop_tokens = TokenDropping(mask_ratio)
        rates = [drop_path_rate * place / max(1, depth - 1) for place in range(depth)]
        self.blocks = nn.Sequential(
            *(
                Block(embed_dim, num_heads, drop_path=rate, act_layer=nn.ReLU6, norm_layer=nn.LayerNorm)
                for rate in rates
            )
        )
        self.norm = nn.LayerNorm(embed_dim)
        self.restore_tokens = TokenRestoring(embed_dim)
        self.feature = nn.Sequential(
            nn.Linear(tokens * embed_dim, embed_dim, bias=False),
            nn.BatchNorm1d(embed_dim, eps=2e-5),
            nn.Linear(embed_dim, num_features, bias=False),
            nn.BatchNorm1d(num_features, eps=2e-5),
        )
        self.add_head(num_features, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, images: Tensor) -> Tensor:
        tokens, order = self.drop_tokens(self.patch_embed(images) + self.pos_embed)
        tokens = self.restore_tokens(self.norm(self.blocks(tokens)), order)
        return self.head(self.feature(tokens.flatten(1)))  # type: ignore[no-any-return]

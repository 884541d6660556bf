"""A backbone with DINO's projection head. The backbone's parameters keep their names."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, fx, nn
from torch.nn import functional

from parfocal.models.heads import append_module
from parfocal.tasks.dino.config import Head

HEAD, PATCH_HEAD, MASK, KOLEO = "dino_head", "dino_patch_head", "dino_mask", "dino_koleo"
ADDED = "dino_*"
"""The pattern of them all."""


def is_added(name: str) -> bool:
    """Whether this tensor is the task's, and not the backbone's."""
    return name.partition(".")[0] in (HEAD, PATCH_HEAD, MASK, KOLEO)


class Projection(nn.Module):
    """Features to unit vectors."""

    def __init__(self, features: int, settings: Head, approximate: str) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width in (features, settings.hidden):
            norm = [nn.BatchNorm1d(settings.hidden)] if settings.batch_norm else []
            layers += [nn.Linear(width, settings.hidden), *norm, nn.GELU(approximate)]
        self.layers = nn.Sequential(*layers, nn.Linear(settings.hidden, settings.bottleneck))
        for layer in self.layers:
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return features
        projected = self.layers(features)
        return functional.normalize(projected.to(torch.promote_types(projected.dtype, torch.float32)), dim=-1)


class Prototypes(nn.Module):
    """A linear layer whose rows are `gain` × `weight` / ‖`weight`‖."""

    def __init__(self, settings: Head) -> None:
        super().__init__()
        self.weight = nn.Linear(settings.bottleneck, settings.outputs, bias=False).weight
        self.gain = nn.Parameter(torch.ones(settings.outputs, 1), requires_grad=not settings.fixed_gain)

    def forward(self, vectors: Tensor) -> Tensor:
        if not self.training:
            return vectors
        wide = torch.promote_types(self.weight.dtype, torch.float32)
        lengths: Tensor = torch.linalg.vector_norm(self.weight, dim=1, dtype=wide)
        # Scaling the outputs spares several copies of the weight, which is the largest tensor of all.
        return functional.linear(vectors.to(self.weight.dtype), self.weight) * (self.gain[:, 0] / lengths)


class DinoHead(nn.Module):
    """In evaluation mode both parts hand their input on, so the network gives the backbone's features on any layout."""

    def __init__(self, features: int, settings: Head, gelu: str) -> None:
        super().__init__()
        self.mlp = Projection(features, settings, "tanh" if gelu == "tanh" else "none")
        self.last_layer = Prototypes(settings)

    def forward(self, features: Tensor) -> Tensor:
        return self.last_layer(self.mlp(features))  # type: ignore[no-any-return]


def add_head(backbone: nn.Module, head: DinoHead) -> None:
    is_plain = getattr(type(backbone), "_pos_embed", None) is VisionTransformer._pos_embed  # DeiT has one more token
    is_vit = is_plain and backbone.dynamic_img_size and backbone.pos_embed is not None
    append_module(backbone, HEAD, head, **({"_pos_embed": _add_positions} if is_vit else {}))


def _add_positions(self: Any, patches: Tensor) -> Tensor:
    """timm's step of this name, but resizing the grid as DINO does. `patches` is (images, rows, columns, width)."""
    prefix = 0 if self.no_embed_class else self.num_prefix_tokens
    tokens = [token.expand(patches.shape[0], -1, -1) for token in (self.cls_token, self.reg_token) if token is not None]
    grid = resized_positions(self.pos_embed[:, prefix:], self.patch_embed.grid_size, patches.shape[1:3])
    patches = patches.flatten(1, 2) + grid
    if tokens:
        patches = torch.cat([torch.cat(tokens, 1) + (self.pos_embed[:, :prefix] if prefix else 0), patches], 1)
    return self.pos_drop(patches)  # type: ignore[no-any-return]


@fx.wrap
def resized_positions(positions: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """Bicubic, without antialiasing, and by the factor (new + 0.1) / old, on which published results depend."""
    if tuple(old) == tuple(new):
        return positions
    grid = positions.unflatten(1, old).permute(0, 3, 1, 2).to(torch.promote_types(positions.dtype, torch.float32))
    factors = [(to + 0.1) / side for to, side in zip(new, old, strict=True)]
    return functional.interpolate(grid, scale_factor=factors, mode="bicubic").flatten(2).mT.to(positions.dtype)

"""What version 2 adds to a Vision Transformer with DINO's head: a mask token, a head for patches, and KoLeo."""

from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from parfocal.config.sections.fields import decided
from parfocal.core.contracts import Tensors
from parfocal.core.errors import BadInputError
from parfocal.kernels.forward import replace_forward
from parfocal.tasks.dino.config import DinoRecipe
from parfocal.tasks.dino.network import KOLEO, MASK, PATCH_HEAD, DinoHead
from parfocal.tasks.dino.v2.koleo import KoLeo


class MaskToken(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.zeros(width))

    def forward(self, patches: Tensor, masked: Tensor) -> Tensor:
        """`patches` is (images, ..., width), and `masked` has indices of each image's patches."""
        is_masked = masked.new_zeros(patches.shape[:-1]).flatten(1).scatter(1, masked, 1).bool()
        return torch.where(is_masked.view(*patches.shape[:-1], 1), self.token.to(patches.dtype), patches)


def check_maskable(backbone: Any, name: str) -> None:
    steps = ("forward", "forward_features")
    if not isinstance(backbone, VisionTransformer) or any(
        step in vars(backbone) or getattr(type(backbone), step) is not getattr(VisionTransformer, step)
        for step in steps
    ):
        raise BadInputError(
            f"dino.version=2 masks patch tokens, and {name} is not a plain timm VisionTransformer. "
            "Use one, such as vit_small_patch14_dinov2, or set dino.version=1."
        )
    if not isinstance(backbone.patch_drop, nn.Identity):
        raise BadInputError("dino.version=2 needs every patch token. Leave out model.args.patch_drop_rate.")


@torch.no_grad()
def patch_grid(vit: Any, shape: tuple[int, int, int]) -> tuple[int, int]:
    patches = vit.eval().patch_embed(torch.zeros(1, *shape))
    rows, columns = patches.shape[1:3] if patches.ndim == 4 else vit.patch_embed.grid_size
    return rows, columns


def add_version_2(vit: Any, recipe: DinoRecipe) -> None:
    """After `add_head`. Given the images alone, the network computes what it did."""
    settings, group = recipe.dino, decided(recipe.train.norm_batch)
    vit.add_module(MASK, MaskToken(vit.embed_dim))
    vit.add_module(PATCH_HEAD, DinoHead(vit.embed_dim, settings.head, settings.gelu))
    if settings.koleo_weight:
        if group == 1:
            raise BadInputError(
                "KoLeo compares the samples of a group, and train.norm_batch is 1. Raise it or train.batch_size, "
                "or set dino.koleo_weight=0."
            )
        vit.add_module(KOLEO, KoLeo(group))
    replace_forward(vit, _forward, vit)


def _forward(
    vit: Any, images: Tensor, masked: Tensor | None = None, patches: Tensor | None = None, places: Tensor | None = None
) -> Tensors:
    """`patches` are the indices of those to give outputs for. So are `masked`, which the network does not see."""
    tokens = vit.patch_embed(images)
    if masked is not None:
        tokens, patches = vit.dino_mask(tokens, masked), masked
    tokens = vit.norm(vit.blocks(vit.norm_pre(vit._pos_embed(tokens))))
    features = vit.forward_head(tokens)
    # Only these reach the head: with all patches, its outputs would outweigh the backbone's.
    chosen = None if patches is None else tokens[:, vit.num_prefix_tokens :].take_along_dim(patches[:, :, None], 1)
    outputs: dict[str, Tensor] = {"image": vit.dino_head(features)}
    if chosen is not None:
        outputs["patches"] = vit.dino_patch_head(chosen.flatten(0, 1)).unflatten(0, chosen.shape[:2])
    if places is not None:
        outputs["koleo"] = vit.dino_koleo(torch.cat([features, places], 1))
    return outputs if len(outputs) > 1 else outputs["image"]

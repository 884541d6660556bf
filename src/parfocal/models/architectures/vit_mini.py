"""A Vision Transformer small enough to pretrain on a CPU."""

from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn

# timm's registry reads this name from the module.
default_cfgs = generate_default_cfgs(
    {"vit_mini.untrained": {"fixed_input_size": True, "first_conv": "patch_embed.proj", "classifier": "head"}}
)


@register_model
def vit_mini(pretrained: bool = False, **arguments: Any) -> VisionTransformer:
    shape: dict[str, Any] = {"patch_size": 16, "embed_dim": 96, "depth": 3, "num_heads": 3, "mlp_ratio": 2}
    return build_model_with_cfg(
        VisionTransformer, "vit_mini", pretrained, pretrained_filter_fn=checkpoint_filter_fn, **shape | arguments
    )

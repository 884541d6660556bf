"""ViT, DINOv2 and ResNet as the Transformers library stores them, in timm's terms."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from parfocal.core.errors import BadInputError

_VIT_NAMES = [
    (r"embeddings\.cls_token", "cls_token"),
    (r"embeddings\.position_embeddings", "pos_embed"),
    (r"embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"encoder\.layer\.(\d+)\.attention\.attention", r"blocks.\1.attn"),
    (r"encoder\.layer\.(\d+)\.attention\.output\.dense", r"blocks.\1.attn.proj"),
    (r"encoder\.layer\.(\d+)\.intermediate\.dense", r"blocks.\1.mlp.fc1"),
    (r"encoder\.layer\.(\d+)\.output\.dense", r"blocks.\1.mlp.fc2"),
    (r"encoder\.layer\.(\d+)\.layernorm_before", r"blocks.\1.norm1"),
    (r"encoder\.layer\.(\d+)\.layernorm_after", r"blocks.\1.norm2"),
    (r"encoder\.layer\.(\d+)\.layer_scale(\d)\.lambda1", r"blocks.\1.ls\2.gamma"),
    (r"encoder\.layer\.", "blocks."),
    (r"layernorm\.", "norm."),
    (r"classifier", "head"),
]
_RESNET_PARTS = {"convolution": ("conv", 0), "normalization": ("bn", 1)}
_RESNETS = {
    ("basic", (2, 2, 2, 2)): "resnet18",
    ("basic", (3, 4, 6, 3)): "resnet34",
    ("bottleneck", (2, 2, 2, 2)): "resnet26",
    ("bottleneck", (3, 4, 6, 3)): "resnet50",
    ("bottleneck", (3, 4, 23, 3)): "resnet101",
    ("bottleneck", (3, 8, 36, 3)): "resnet152",
}
_DINOV2_SIZES = {384: "small", 768: "base", 1024: "large"}
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def timm_counterpart(config: Mapping[str, Any], origin: str) -> tuple[str, dict[str, Any]]:
    """The timm model and arguments for a `config.json`."""
    kind = config.get("model_type")
    if kind == "resnet":
        name = _RESNETS.get((config.get("layer_type", "bottleneck"), tuple(config["depths"])))
        if name and not (config.get("downsample_in_first_stage") or config.get("downsample_in_bottleneck")):
            return name, {}
    elif kind in ("vit", "dinov2") and config.get("hidden_act", "gelu") == "gelu" and not config.get("use_swiglu_ffn"):
        width = config["hidden_size"]
        args = {
            "patch_size": config["patch_size"],
            "embed_dim": width,
            "depth": config["num_hidden_layers"],
            "num_heads": config["num_attention_heads"],
            "mlp_ratio": config["intermediate_size"] / width if kind == "vit" else config.get("mlp_ratio", 4),
            "qkv_bias": config.get("qkv_bias", True),
        }
        return (
            "vit_base_patch16_224" if kind == "vit" else f"vit_{_DINOV2_SIZES.get(width, 'base')}_patch14_dinov2",
            args,
        )
    raise BadInputError(
        f"{origin} is a Transformers model ({kind}) that Parfocal has no timm counterpart for. "
        "It reads plain ViT, DINOv2 without SwiGLU, and the standard ResNets."
    )


def preprocessing_keys(processor: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `data` for a `preprocessor_config.json`."""
    size, crop = (_sides(processor.get(key, 224)) for key in ("size", "crop_size"))
    keys = {
        "mean": processor.get("image_mean", [0.5] * 3),
        "std": processor.get("image_std", [0.5] * 3),
        "interpolation": _FILTERS.get(processor.get("resample", 2), "bilinear"),
    }
    if processor.get("do_normalize") is False:
        keys |= {"mean": [0.0] * 3, "std": [1.0] * 3}
    if processor.get("do_center_crop"):
        return keys | {"size": crop, "resize": "shortest", "crop_fraction": min(1.0, crop[0] / size[0])}
    if processor.get("crop_pct") and size[0] < 384:  # from that size on, their processor squashes
        return keys | {"size": size, "resize": "shortest", "crop_fraction": processor["crop_pct"]}
    return keys | {"size": size, "resize": "squash", "crop_fraction": 1.0}


def from_transformers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under timm's names, if they have those of Transformers."""
    plain = {re.sub(r"^(vit|dinov2|resnet)\.", "", name): tensor for name, tensor in tensors.items()}
    if "embedder.embedder.convolution.weight" in plain:
        return {_resnet_name(name): tensor for name, tensor in plain.items()}
    if "embeddings.patch_embeddings.projection.weight" not in plain:
        return dict(tensors)
    renamed = {_vit_name(n): t for n, t in plain.items() if not n.startswith(("pooler.", "embeddings.mask_token"))}
    for name in [name for name in renamed if ".attn.query." in name]:
        parts = [renamed.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        renamed[name.replace("query", "qkv")] = torch.cat(parts)
    return renamed


def _sides(size: Any) -> list[int]:
    if isinstance(size, dict):
        return [size["height"], size["width"]] if "height" in size else [size["shortest_edge"]] * 2
    return [size] * 2


def _vit_name(name: str) -> str:
    return next((re.sub(theirs, ours, name, count=1) for theirs, ours in _VIT_NAMES if re.match(theirs, name)), name)


def _resnet_name(name: str) -> str:
    if found := re.fullmatch(r"encoder\.stages\.(\d)\.layers\.(\d+)\.(?:layer\.(\d)|shortcut)\.(\w+)\.(\w+)", name):
        kind, place = _RESNET_PARTS[found[4]]
        layer = f"downsample.{place}" if found[3] is None else f"{kind}{int(found[3]) + 1}"
        return f"layer{int(found[1]) + 1}.{found[2]}.{layer}.{found[5]}"
    if found := re.fullmatch(r"embedder\.embedder\.(\w+)\.(\w+)", name):
        return f"{_RESNET_PARTS[found[1]][0]}1.{found[2]}"
    return name.replace("classifier.1.", "fc.")

"""Weights as torchvision stores them, in timm's terms. Its ResNets and Inception have timm's names as they are."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import is_model_in_modules
from torch import Tensor

from parfocal.models.weights.foreign_layouts import Renaming, renamed

_NUMBERED = ("features.0.0.weight", "layers.8.0.layers.0.weight")
_OF_A_VIT = "encoder.layers.encoder_layer_0.ln_1.weight"
_VIT: Renaming = [
    ("class_token", "cls_token"),
    ("conv_proj", "patch_embed.proj"),
    ("encoder.pos_embedding", "pos_embed"),
    ("encoder.ln", "norm"),
    ("heads.head", "head"),
    *[
        (f"encoder.layers.encoder_layer_N.{theirs}", f"blocks.N.{ours}")
        for theirs, ours in {
            "ln_1": "norm1",
            "ln_2": "norm2",
            "self_attention.in_proj_weight": "attn.qkv.weight",
            "self_attention.in_proj_bias": "attn.qkv.bias",
            "self_attention.out_proj": "attn.proj",
            "mlp.0": "mlp.fc1",
            "mlp.3": "mlp.fc2",
            "mlp.linear_1": "mlp.fc1",  # the published files are older than the names above
            "mlp.linear_2": "mlp.fc2",
        }.items()
    ],
]
_SWIN: Renaming = [
    ("features.0.0", "patch_embed.proj"),
    ("features.0.2", "patch_embed.norm"),
    ("head", "head.fc"),
    *[(f"features.{2 * stage}", f"layers.{stage}.downsample") for stage in range(1, 4)],
    *[
        (f"features.{2 * stage + 1}.N{theirs}", f"layers.{stage}.blocks.N{ours}")
        for stage in range(4)
        for theirs, ours in ((".mlp.0", ".mlp.fc1"), (".mlp.3", ".mlp.fc2"), ("", ""))
    ],
]
_WITH_LARGER_EPS = re.compile(r"efficientnet_b[5-7]|efficientnetv2|mobilenetv3")


def are_torchvisions(names: Collection[str]) -> bool:
    endings = tuple(f".{name}" for name in (*_NUMBERED, _OF_A_VIT))
    return any(f".{name}".endswith(endings) for name in names)


def torchvision_settings(network: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments with which timm's network computes what torchvision's does, and the keys of `data`."""
    args: dict[str, Any] = {}
    if is_model_in_modules(network, ["efficientnet", "mobilenetv3"]):
        if (is_larger := _WITH_LARGER_EPS.search(network)) or network.startswith("tf_"):
            args["bn_eps"] = 1e-3 if is_larger else 1e-5
        if network.startswith("tf_"):
            args["pad_type"] = ""
    if "efficientnetv2_l" in network:
        return args, {"mean": [0.5] * 3, "std": [0.5] * 3}
    return args, {"mean": list(IMAGENET_DEFAULT_MEAN), "std": list(IMAGENET_DEFAULT_STD)}


def from_torchvision(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the names in `wanted`, if they have torchvision's."""
    if _OF_A_VIT in tensors and _OF_A_VIT not in wanted:
        return {renamed(name, _VIT): tensor for name, tensor in tensors.items()}
    if not any(name in tensors and name not in wanted for name in _NUMBERED):
        return dict(tensors)
    return _swin(tensors, wanted) if "features.1.0.attn.qkv.weight" in tensors else _in_order(tensors, wanted)


def _swin(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    computed = ("relative_position_index", "relative_coords_table")
    ours = {renamed(name, _SWIN): tensor for name, tensor in tensors.items() if not name.endswith(computed)}
    for name in [name for name in ours if name.endswith(".qkv.bias") and name not in wanted]:
        attention = name.removesuffix("qkv.bias")  # in V2, the keys have no bias
        ours[f"{attention}q_bias"], _, ours[f"{attention}v_bias"] = ours.pop(name).chunk(3)
    return ours


def _in_order(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Its convolutional networks number their layers as they run, and timm's list theirs in that order."""

    def place(module: str) -> tuple[bool, list[str]]:  # a safetensors file keeps no order
        return not module.startswith(("features.", "layers.")), [part.zfill(9) for part in module.split(".")]

    theirs, ours = _by_module(tensors), _by_module(wanted)
    modules, found = sorted(theirs, key=place), dict(tensors)
    if len(modules) > len(ours):  # a head of several layers, none of which is ours
        modules = modules[: len(ours) - (next(reversed(ours)).rpartition(".")[2] in ("classifier", "fc"))]
    for module, own in zip(modules, ours, strict=False):
        for last in theirs[module]:
            name, tensor = f"{own}.{'gamma' if last == 'layer_scale' else last}", found.pop(f"{module}.{last}")
            fits = name in wanted and tensor.squeeze().shape == wanted[name].squeeze().shape
            found[name] = tensor.reshape(wanted[name].shape) if fits else tensor
    return found


def _by_module(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    modules = defaultdict(list)
    for module, _, last in (name.rpartition(".") for name in tensors if "." in name):
        modules[module].append(last)
    return modules

"""Weights as MMPretrain, Paddle and DINOv2's training name them, in timm's terms."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Renaming = Sequence[tuple[str, str]]
"""Pairs of their name and ours. `N` stands for a number, and a name covers all inside it."""

MMPRETRAIN_VIT: Renaming = [
    ("patch_embed.projection", "patch_embed.proj"),
    ("pre_norm", "norm_pre"),
    ("layers.N.ln1", "blocks.N.norm1"),
    ("layers.N.ln2", "blocks.N.norm2"),
    ("layers.N.ffn.layers.0.0", "blocks.N.mlp.fc1"),
    ("layers.N.ffn.layers.1", "blocks.N.mlp.fc2"),
    ("layers.N.attn.gamma1.weight", "blocks.N.ls1.gamma"),
    ("layers.N.ffn.gamma2.weight", "blocks.N.ls2.gamma"),
    ("layers.N", "blocks.N"),
    ("ln1", "norm"),
    ("ln2", "fc_norm"),
    ("neck.bn", "head_drop.norm"),
    ("head.layers.pre_logits", "head_drop.hidden"),
    ("head.layers.head", "head"),
    ("head.fc", "head"),
]
MMPRETRAIN_RESNET: Renaming = [
    *[(f"stem.{place}.conv", f"conv1.{3 * place}") for place in range(3)],
    ("stem.0.bn", "conv1.1"),
    ("stem.1.bn", "conv1.4"),
    ("stem.2.bn", "bn1"),
    ("head.fc", "fc"),
]
_AFTER_A_POOL: Renaming = [(f"layer1.0.downsample.{place}", f"layer1.0.downsample.{place + 1}") for place in range(2)]
_PADDLE_ENDINGS = {"_mean": "running_mean", "_variance": "running_var", "_weight": "weight"}


def renamed(name: str, renaming: Renaming) -> str:
    for old, new in renaming:
        if found := re.match(re.escape(old).replace("N", r"(\d+)") + r"(?=\.|$)", name):
            return (new.replace("N", found[1]) if found.groups() else new) + name[found.end() :]
    return name


def from_known_names(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the names in `wanted`, if they are an MMPretrain model's or DINOv2's."""
    plain = {
        name.removeprefix("backbone."): t for name, t in tensors.items() if not name.startswith("data_preprocessor.")
    }
    renaming: Renaming = ()
    if "layers.0.ln1.weight" in plain:
        renaming = MMPRETRAIN_VIT
    elif "layer1.0.conv1.weight" in plain:
        is_shifted = "layer1.0.downsample.0.weight" in plain.keys() - wanted.keys()
        renaming = [*MMPRETRAIN_RESNET, *(_AFTER_A_POOL if is_shifted else ())]
    elif "blocks.0.0.attn.qkv.weight" in plain.keys() - wanted.keys():  # in chunks, for sharding
        return {re.sub(r"^blocks\.\d+\.", "blocks.", name): tensor for name, tensor in plain.items()}
    return {renamed(name, renaming): tensor for name, tensor in plain.items()}


def from_paddle(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    """Paddle stores a linear layer's weight as (inputs, outputs), and some releases store (name, array) pairs."""
    tensors = {}
    for name, value in arrays.items():
        if isinstance(array := value[-1] if isinstance(value, tuple) else value, np.ndarray):
            module, dot, last = renamed(name, [("head0", "head_drop.hidden")]).rpartition(".")
            tensor = torch.tensor(array.T if array.ndim == 2 and last == "weight" else array)
            tensors[module + dot + _PADDLE_ENDINGS.get(last, last)] = tensor.float()
    return tensors

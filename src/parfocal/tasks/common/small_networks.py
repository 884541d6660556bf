"""Small networks on which `parfocal doctor` tries a task. They are smooth, as at a ReLU's kink only fp64 can tell
rounding from a fault, and MPS has none."""

from typing import Any

_LAYERS = {"channels": [16, 16, 32, 32], "act_layer": "silu", "zero_init_last": False}
SMALL_RESNET: dict[str, Any] = {
    "model.name": "resnet10t",
    "model.args": _LAYERS | {"drop_rate": 0.1, "drop_path_rate": 0.2},
    "data.size": 48,
    "data.resize": "squash",
    "data.crop_fraction": 1.0,
    "augment.crop": "resized",
    "augment.flip": 0.5,
}
SMALL_VIT: dict[str, Any] = {
    "model.name": "vit_mini",
    "model.args": {"embed_dim": 32, "depth": 2, "num_heads": 2, "patch_size": 4},
    "data.size": 16,
}

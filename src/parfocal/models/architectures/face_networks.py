"""Networks that end in an embedding, for aligned 112-pixel faces. timm's registry knows them by name."""

from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn

from parfocal.models.architectures.facevit import FaceViT
from parfocal.models.architectures.iresnet import IResNet
from parfocal.models.architectures.mobilefacenet import MobileFaceNet

_VARIANTS: dict[str, tuple[type[nn.Module], dict[str, Any]]] = {
    "iresnet18": (IResNet, {"depths": (2, 2, 2, 2)}),
    "iresnet34": (IResNet, {"depths": (3, 4, 6, 3)}),
    "iresnet50": (IResNet, {"depths": (3, 4, 14, 3)}),
    "iresnet100": (IResNet, {"depths": (3, 13, 30, 3)}),
    "iresnet200": (IResNet, {"depths": (6, 26, 60, 6)}),
    "mobilefacenet": (MobileFaceNet, {}),
    "facevit_tiny": (FaceViT, {"embed_dim": 256, "depth": 12}),
    "facevit_base": (FaceViT, {"embed_dim": 512, "depth": 24}),
}
_INPUT = {
    "input_size": (3, 112, 112),
    "fixed_input_size": True,
    "crop_pct": 1.0,
    "crop_mode": "squash",
    "interpolation": "bilinear",
    "mean": (0.5, 0.5, 0.5),
    "std": (0.5, 0.5, 0.5),
    "num_classes": 0,
    "classifier": "head",
}
# timm's registry reads this name from the module.
default_cfgs = generate_default_cfgs({f"{name}.untrained": _INPUT for name in _VARIANTS})


def is_face_network(name: str) -> bool:
    return name.partition(".")[0] in _VARIANTS


def _register(name: str) -> None:
    kind, shape = _VARIANTS[name]

    def build(pretrained: bool = False, **arguments: Any) -> nn.Module:
        return build_model_with_cfg(kind, name, pretrained, **shape | arguments)

    build.__name__ = name
    register_model(build)


for _name in _VARIANTS:
    _register(_name)

"""A small convolutional network for small images, which trains in a minute on a CPU."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

# timm's registry reads this name from the module.
default_cfgs = generate_default_cfgs(
    {
        "cnn_mini.untrained": {
            "input_size": (3, 32, 32),
            "crop_pct": 1.0,
            "interpolation": "bilinear",
            "mean": (0.5, 0.5, 0.5),
            "std": (0.5, 0.5, 0.5),
            "num_classes": 10,
            "first_conv": "blocks.0.conv",
            "classifier": "head",
        }
    }
)


class CnnMini(nn.Module):
    """One 3×3 convolution per width, halving the image after each of the first few, then a mean and a linear head."""

    def __init__(
        self,
        num_classes: int = 10,
        in_chans: int = 3,
        widths: Sequence[int] = (24, 48, 96, 96),
        drop_rate: float = 0.0,
        halvings: int = 2,
    ) -> None:
        super().__init__()
        self.num_classes, self.num_features = num_classes, widths[-1]
        inputs = [in_chans, *widths[:-1]]
        self.blocks = nn.Sequential(
            *(_block(inputs[place], width, place < halvings) for place, width in enumerate(widths))
        )
        self.drop = nn.Dropout(drop_rate)
        self.head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()

    def get_classifier(self) -> nn.Module:
        return self.head

    def forward_features(self, images: Tensor) -> Tensor:
        return self.blocks(images)  # type: ignore[no-any-return]

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        pooled: Tensor = self.drop(features.mean((2, 3)))
        return pooled if pre_logits else self.head(pooled)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


def _block(inputs: int, width: int, halve: bool) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(conv=nn.Conv2d(inputs, width, 3, padding=1, bias=False))
    if halve:  # before the norm, which then has a quarter of the pixels to touch
        layers["pool"] = nn.MaxPool2d(2, ceil_mode=True)
    return nn.Sequential(OrderedDict(layers, norm=nn.BatchNorm2d(width), act=nn.ReLU(inplace=True)))


@register_model
def cnn_mini(pretrained: bool = False, **arguments: Any) -> CnnMini:
    return build_model_with_cfg(CnnMini, "cnn_mini", pretrained, **arguments)

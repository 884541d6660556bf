"""MobileFaceNet (Chen et al., 2018), at the widths of PLSC's `MobileFaceNet_base`."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from parfocal.models.layers.embedding import EmbeddingNetwork, embedding_layer, reduced_sides

_STAGES = ((128, 128, 128, 4), (256, 256, 256, 6), (512, 256, 256, 2))
"""The inner width of the strided bottleneck, the stage's width, and the inner width and count of the residual ones."""


def _unit(inputs: int, width: int, kernel: Any, *, linear: bool = False, **geometry: Any) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv=nn.Conv2d(inputs, width, kernel, bias=False, **geometry), bn=nn.BatchNorm2d(width)
    )
    return nn.Sequential(layers if linear else OrderedDict(layers, prelu=nn.PReLU(width)))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, width: int, stride: int) -> None:
        super().__init__()
        self.is_residual = stride == 1
        self.expand = _unit(inputs, inner, 1)
        self.depthwise = _unit(inner, inner, 3, stride=stride, padding=1, groups=inner)
        self.project = _unit(inner, width, 1, linear=True)

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = self.project(self.depthwise(self.expand(features)))
        return features + output if self.is_residual else output


class MobileFaceNet(EmbeddingNetwork):
    def __init__(
        self, num_features: int = 512, img_size: int | Sequence[int] = 112, in_chans: int = 3, num_classes: int = 0
    ) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            _unit(in_chans, 128, 3, stride=2, padding=1), _unit(128, 128, 3, padding=1, groups=64)
        )
        self.blocks, inputs = nn.Sequential(), 128
        for strided, width, inner, count in _STAGES:
            self.blocks.append(Bottleneck(inputs, strided, width, 2))
            self.blocks.extend(Bottleneck(width, inner, width, 1) for _ in range(count))
            inputs = width
        self.widen = _unit(inputs, 512, 1)
        self.pool = _unit(512, 512, reduced_sides(img_size, 16), linear=True, groups=512)
        self.features = embedding_layer(512, num_features)
        self.add_head(num_features, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")

    def forward(self, images: Tensor) -> Tensor:
        pooled = self.pool(self.widen(self.blocks(self.stem(images))))
        return self.head(self.features(pooled.flatten(1)))  # type: ignore[no-any-return]

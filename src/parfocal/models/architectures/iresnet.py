"""IResNet (Duta et al., 2020) as ArcFace uses it. Its modules have the names that insightface's weights do."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from parfocal.models.layers.embedding import EmbeddingNetwork, reduced_sides


class IBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.prelu = nn.PReLU(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, padding=1, bias=False)
        self.bn3 = nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut) if shortcut else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        inner = self.prelu(self.bn2(self.conv1(self.bn1(features))))
        return self.bn3(self.conv2(inner)) + self.downsample(features)  # type: ignore[no-any-return]


class IResNet(EmbeddingNetwork):
    def __init__(
        self,
        depths: Sequence[int],
        widths: Sequence[int] = (64, 128, 256, 512),
        num_features: int = 512,
        drop_rate: float = 0.0,
        img_size: int | Sequence[int] = 112,
        in_chans: int = 3,
        num_classes: int = 0,
    ) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_chans, widths[0], 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(widths[0])
        self.prelu = nn.PReLU(widths[0])
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(IBlock(inputs, width, 2), *(IBlock(width, width, 1) for _ in range(depth - 1)))
            for inputs, width, depth in zip((widths[0], *widths[:-1]), widths, depths, strict=True)
        )
        self.bn2 = nn.BatchNorm2d(widths[-1])
        self.dropout = nn.Dropout(drop_rate)
        self.fc = nn.Linear(widths[-1] * math.prod(reduced_sides(img_size, 16)), num_features)
        self.features = nn.BatchNorm1d(num_features)
        self.features.weight.requires_grad_(False)
        self.add_head(num_features, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.normal_(module.weight, std=0.1)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.prelu(self.bn1(self.conv1(images)))
        maps = self.bn2(self.layer4(self.layer3(self.layer2(self.layer1(maps)))))
        return self.head(self.features(self.fc(self.dropout(maps.flatten(1)))))  # type: ignore[no-any-return]

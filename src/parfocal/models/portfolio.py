"""The backbones to choose among. All their weights are under the Apache 2.0 licence, which allows commercial use."""

from dataclasses import dataclass

_MOST_ENLARGED = 4
"""A network sees more in a small image that is enlarged, but not without end."""
_NEARLY = 0.8


@dataclass(frozen=True)
class Backbone:
    network: str
    weights: str
    size: int
    """The side to try first."""
    smaller: tuple[int, ...] = ()
    """For small images, and where the first is too slow. Largest first."""
    larger: tuple[int, ...] = ()
    patch: int = 1
    is_heavy: bool = False
    """Its features are the better ones as they are, and fine-tuning it costs many times more."""
    rate: float | None = None
    """Where its weights do not survive the rate of other networks of its size."""
    needs_budget: bool = False
    frozen: tuple[str, ...] = ()
    middle_stage: int | None = None
    """The feature map that still knows textures and where they are, which the embedding has let go."""

    def first_sizes(self, image_side: float) -> list[int]:
        """The first of these that is allowed is tried."""
        sizes = [self.size, *self.smaller]
        start = int(bool(self.smaller) and self.size > _MOST_ENLARGED * image_side)
        return sizes[start:]

    def larger_sizes(self, image_side: float) -> list[int]:
        """Those that show more of the images' detail."""
        return [size for size in self.larger if _NEARLY * size <= image_side]


_STATISTICS = ("*.running_mean",)
"""BatchNorm keeps those that it was pretrained with: small batches of another domain would unsettle the fitted head."""


def _timm(name: str) -> tuple[str, str]:
    return name.partition(".")[0], f"hf-hub:timm/{name}"


PORTFOLIO = (
    Backbone(*_timm("mobilenetv3_large_100.ra_in1k"), 160, (128, 96), (224, 320), frozen=_STATISTICS, middle_stage=3),
    Backbone(*_timm("vit_small_patch14_dinov2.lvd142m"), 168, (112,), (224, 336), 14, is_heavy=True, rate=2e-5),
    Backbone(
        *_timm("vit_base_patch14_dinov2.lvd142m"), 168, (), (224, 336), 14, is_heavy=True, rate=1e-5, needs_budget=True
    ),
)
"""Cheapest first. One learned from labels and one without, so they fail on different images."""
FALLBACKS = (
    Backbone(*_timm("mobilenetv3_small_100.lamb_in1k"), 160, (128, 96, 64), frozen=_STATISTICS),
    Backbone(*_timm("mobilenetv3_small_050.lamb_in1k"), 160, (128, 96, 64), frozen=_STATISTICS),
    Backbone(*_timm("resnet18.a1_in1k"), 160, (128,), frozen=_STATISTICS),
)
"""The first that will do is taken where none of the portfolio does: under a limit, or offline."""


def backbone_named(name: str) -> Backbone | None:
    return next((one for one in (*PORTFOLIO, *FALLBACKS) if one.network == name.partition(".")[0]), None)

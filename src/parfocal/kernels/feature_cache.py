"""A frozen backbone's features, computed once for each distinct input."""

from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch
from torch import Tensor, nn

from parfocal.core.patterns import is_inside
from parfocal.models.analysis.profile import NetworkProfile
from parfocal.models.analysis.stock import is_stock
from parfocal.models.freeze import batch_norms

MOST_BYTES = 4 << 30
_IMAGES_AT_ONCE = 8
"""Always this many, so that an image's features round alike whatever else is new, and a resume stays exact."""


def trained_head(network: nn.Module, profile: NetworkProfile) -> nn.Module | None:
    """The network's last module, if all before it is known to be a fixed function of the image."""
    moving = [name for name, weight in network.named_parameters() if weight.requires_grad]
    moving += [*batch_norms(network), *profile.drawing]
    name = next((head for head in profile.endings if all(is_inside(one, head) for one in moving)), None)
    if name is None or not moving or name not in profile.undrawn or not profile.takes_images_alone:
        return None
    # Other code may keep state. RReLU draws only for negative values, which the profile may not have met.
    backbone = (module for one, module in network.named_modules() if not is_inside(one, name))
    is_known = all(is_stock(module) and not isinstance(module, nn.RReLU) for module in backbone)
    return network.get_submodule(name) if is_known else None


class _Reached(Exception):
    """Ends a pass at the head."""


class FeatureCache:
    """Takes the place of a network's `forward`. Inputs are known by their content, so no transform can fool it."""

    def __init__(self, network: nn.Module, head: nn.Module, *, in_training: bool) -> None:
        """`in_training`: whether training shows the same pictures again, as evaluation does."""
        self._network, self._head, self._in_training = network, head, in_training
        self._forward: Callable[[Tensor], Tensor] = network.forward
        self._known: dict[int, Tensor] = {}
        self._multipliers: Tensor | None = None

    def __call__(self, images: Tensor) -> Tensor:
        if self._network.training and not self._in_training:
            return self._forward(images)
        keys = self._keys(images)
        new = list({key: row for row, key in enumerate(keys) if key not in self._known}.values())
        found: dict[int, Tensor] = {}
        for start in range(0, len(new), _IMAGES_AT_ONCE):
            rows = new[start : start + _IMAGES_AT_ONCE]
            features = self._features(images[rows + rows[:1] * (_IMAGES_AT_ONCE - len(rows))])
            found |= {keys[row]: one.clone() for row, one in zip(rows, features.cpu(), strict=False)}
        stacked = torch.stack([found[key] if key in found else self._known[key] for key in keys])
        if len(self._known) * stacked[0].nbytes < MOST_BYTES:
            self._known |= found
        return self._head(stacked.to(images.device))  # type: ignore[no-any-return]

    def _keys(self, images: Tensor) -> list[int]:
        """A 64-bit checksum of each image's bits. Sums of integers come out alike in any order."""
        bits = images.float().permute(0, 2, 3, 1).flatten(1).view(torch.int32)
        if self._multipliers is None or len(self._multipliers) != bits.shape[1]:
            drawn = torch.randint(-(2**63), 2**63 - 1, bits.shape[1:], generator=torch.Generator().manual_seed(0))
            self._multipliers = drawn.to(bits.device)
        # A backbone may compute something else in training.
        return (torch.stack([(one * self._multipliers).sum() for one in bits]) + self._network.training).tolist()

    def _features(self, images: Tensor) -> Tensor:
        reached: list[Tensor] = []

        def stop(_: nn.Module, args: tuple[Tensor]) -> NoReturn:
            reached.extend(args)
            raise _Reached

        with torch.no_grad(), self._head.register_forward_pre_hook(stop, prepend=True), suppress(_Reached):
            self._forward(images)
        return reached[0]

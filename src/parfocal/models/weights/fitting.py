"""Named tensors in a network's own names and shapes. They may be another library's, or for another input."""

import inspect
import re
import sys
from collections.abc import Collection, Mapping, Sequence

from timm.models import adapt_input_conv
from torch import Tensor, nn

from parfocal.config.sections.quantization import QUANTIZERS
from parfocal.core.patterns import is_inside
from parfocal.models.weights.foreign_layouts import from_known_names
from parfocal.models.weights.mmpretrain_layout import from_mmpretrain
from parfocal.models.weights.positions import resized_positions
from parfocal.models.weights.torchvision_layout import from_torchvision
from parfocal.models.weights.transformers_layout import from_transformers

_NUMBER = re.compile(r"\d+")
_TIMM_CONVERTERS = ("checkpoint_filter_fn", "_filter_fn", "_filter_torchvision_pretrained")


class Fitter:
    def __init__(self, network: nn.Module, heads: Collection[str], trained_size: Sequence[int] | None) -> None:
        self._network, self._heads, self._trained_size = network, heads, trained_size
        self.wanted = network.state_dict()
        self.head = {name for name in self.wanted if self._is_head(name)}
        self.backbone = [n for n in self.wanted if n not in self.head and not n.endswith("num_batches_tracked")]

    def fitted(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        wanted = self.wanted
        tensors = {name: t for name, t in stored.items() if not is_inside(name, QUANTIZERS) or name in wanted}
        if self.missing(tensors):
            tensors = from_torchvision(from_known_names(from_transformers(tensors), wanted), wanted)
        if self.missing(tensors):
            tensors = from_mmpretrain(tensors, wanted)
        settled = {}
        # timm takes every grid for a square. DINOv2's registers shift the row, which it does know.
        if "pos_embed" in tensors.keys() & wanted.keys() and "register_tokens" not in tensors:
            is_timms = any(name.endswith("blocks.0.norm1.weight") for name in stored)  # the others do not antialias
            tensors["pos_embed"] = self._reshaped("pos_embed", tensors["pos_embed"], antialias=is_timms)
            has_grid = tensors["pos_embed"].ndim == 3 and hasattr(getattr(self._network, "patch_embed", 0), "grid_size")
            settled = {"pos_embed": tensors["pos_embed"]} if has_grid else {}
        if self.missing(tensors):
            tensors = min(self._converted_by_timm(tensors) | settled, tensors, key=lambda one: len(self.missing(one)))
            for name in set(self.missing(tensors)) & tensors.keys():
                tensors[name] = self._reshaped(name, tensors[name])
        return tensors

    def missing(self, tensors: Mapping[str, Tensor], names: Collection[str] | None = None) -> list[str]:
        """Of these names, or else of the backbone's."""
        names = self.backbone if names is None else names
        return [name for name in names if name not in tensors or tensors[name].shape != self.wanted[name].shape]

    def unused(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """A single number, such as an average's count of steps, is no weight."""
        return [name for name, t in tensors.items() if t.ndim and name not in self.wanted and not self._is_head(name)]

    def deeper(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """Those of further blocks like the network's own."""
        kinds = {_NUMBER.sub("N", name) for name in self.backbone}
        return [name for name in self.unused(tensors) if _NUMBER.sub("N", name) in kinds]

    def _is_head(self, name: str) -> bool:
        return any(is_inside(name, module) for module in self._heads)

    def _converted_by_timm(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each timm family can rename its original authors' weights, and resize what depends on the input size."""
        family = type(self._network).__module__
        own = vars(sys.modules[family]) if family.startswith("timm.") else {}
        if (convert := next((own[name] for name in _TIMM_CONVERTERS if name in own), None)) is None:
            return tensors
        try:
            return dict(convert(*(dict(tensors), self._network)[: len(inspect.signature(convert).parameters)]))
        except Exception:  # they assume the weights are the family's; where not, the caller says what is missing
            return tensors

    def _reshaped(self, name: str, tensor: Tensor, *, antialias: bool = True) -> Tensor:
        wanted = self.wanted[name]
        if "pos_embed" in name:
            return resized_positions(tensor, wanted, self._network, self._trained_size, antialias=antialias)
        if tensor.ndim == wanted.ndim == 4 and {tensor.shape[1], wanted.shape[1]} == {1, 3}:
            is_colour = wanted.shape[1] == 3
            return adapt_input_conv(3, tensor.repeat(1, 3, 1, 1) / 3) if is_colour else adapt_input_conv(1, tensor)
        return tensor

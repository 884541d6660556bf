"""MMPretrain's backbones that have timm's layers in timm's order, under other names."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from torch import Tensor

from parfocal.core.errors import BadInputError

_TELLTALES = (
    "layer1.0.conv.0.conv.weight",  # MobileNetV2
    "layer1.depthwise_conv.conv.weight",  # MobileNetV3
    "layers.1.0.depthwise_conv.conv.weight",  # EfficientNet
    "layers.1.0.conv.weight",  # EfficientNetV2
    "layers.0.0.conv.0.conv.weight",  # MobileViT
    "layers.0.0.branch1.0.conv.weight",  # ShuffleNetV2
    "layer1.0.se_layer.conv1.conv.weight",  # SE-ResNet and SE-ResNeXt
    "layer1.0.downsample.1.weight",  # RegNet and HRNet
    "stem.branch_1x1.conv.weight",  # RepVGG
    "stages.0.0.depthwise_conv.weight",  # ConvNeXt
    "stages.0.blocks.0.attn.w_msa.qkv.weight",  # Swin
    "stages.0.block.0.norm1.weight",  # DenseNet
    "features.0.conv.weight",  # VGG
    "patch_embed.seq.0.conv2d.weight",  # TinyViT
)
"""Each of these families was compared with MMPretrain's logits. Others have layers of one shape in another order."""
_BETWEEN_STAGES = {"downsample_layers": 0, "stages": 1, "transitions": 2}
_OWN_WORDS = {"grn.gamma": "grn.weight", "grn.beta": "grn.bias"}

Layer = dict[str, Tensor]


def from_mmpretrain(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each layer goes to the next one of its shapes. Unless that uses up both, the tensors stay as they are."""
    if not any(name in tensors for name in _TELLTALES):
        return dict(tensors)
    own = {_in_timms_words(name): _in_timms_order(name, tensors) for name in _in_running_order(tensors)}
    waiting = defaultdict[object, deque[tuple[str, Layer]]](deque)
    for name, layer in _layers(own).items():
        waiting[_shapes(layer)].append((name, layer))
    found, unfilled = dict[str, Tensor](), []
    for name, layer in _layers(wanted).items():
        if queue := waiting[_shapes(layer)]:
            found |= {f"{name}.{part}": one.reshape(layer[part].shape) for part, one in queue.popleft()[1].items()}
        else:
            unfilled.append(name)
    is_used = all(name.startswith(("head.", "fc")) for queue in waiting.values() for name, _ in queue)
    if not is_used or len(unfilled) > 1:  # a head of other classes stays unfilled
        return dict(tensors)
    # A state dict lists a weight before its bias, and a safetensors file sorts the names.
    if any("weight" in layer and next(iter(layer)) == "bias" for layer in _layers(tensors).values()):
        raise BadInputError(
            "These weights of MMPretrain are matched by the order of their layers, which a safetensors file does not "
            "keep. Name the .pth file."
        )
    return found


def _in_running_order(names: Iterable[str]) -> list[str]:
    """Some keep the layers between their stages in a list of their own."""
    names = list(names)
    places = {name: re.match(rf"({'|'.join(_BETWEEN_STAGES)})\.(\d+)", name) for name in names}
    staged = {name: (int(found[2]), _BETWEEN_STAGES[found[1]]) for name, found in places.items() if found}
    ordered = iter(sorted(staged, key=staged.__getitem__))
    return [next(ordered) if name in staged else name for name in names]


def _in_timms_words(name: str) -> str:
    return next((name.replace(old, new) for old, new in _OWN_WORDS.items() if name.endswith(old)), name)


def _in_timms_order(name: str, tensors: Mapping[str, Tensor]) -> Tensor:
    """Swin merges four patches: there by (channel, row, column), here by (column, row, channel)."""
    tensor, reduction = tensors[name], tensors.get(re.sub(r"\.downsample\..*", ".downsample.reduction.weight", name))
    is_merged = ".downsample." in name and reduction is not None and tensor.shape[-1] == reduction.shape[1]
    return tensor.unflatten(-1, (-1, 2, 2)).transpose(-1, -3).flatten(-3) if is_merged else tensor


def _layers(tensors: Mapping[str, Tensor]) -> dict[str, Layer]:
    layers = defaultdict[str, Layer](dict)
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not name.endswith("relative_coords_table"):
            module, _, part = name.rpartition(".")
            layers[module][part] = tensor
    return layers


def _shapes(layer: Layer) -> frozenset[tuple[str, tuple[int, ...], int]]:
    """A linear layer is as good as a convolution over the whole map."""
    return frozenset((part, tuple(tensor.shape[:1]), tensor.numel()) for part, tensor in layer.items())

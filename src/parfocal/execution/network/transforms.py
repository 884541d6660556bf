"""All that is done to a network before it runs on a process: one list, applied from top to bottom.

No transform renames a module or a weight. A fast path is turned off by its name in `execution.fast_paths`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from parfocal.config.sections.quantization import QUANTIZERS
from parfocal.core.patterns import outermost
from parfocal.distributed.data_parallel import replicate, shard
from parfocal.kernels import (
    activations,
    class_token,
    conv_norm,
    cpu_convolution,
    cpu_half,
    cpu_linear,
    squeeze_excite,
    strided_pointwise,
)
from parfocal.kernels.feature_cache import FeatureCache
from parfocal.kernels.forward import replace_forward
from parfocal.layout.blocks import holds_cut
from parfocal.layout.partition import cut_network
from parfocal.layout.precision import Precision
from parfocal.models.layers.dropout import RandomLayers
from parfocal.models.memory_format import choose_memory_format, is_channels_last, to_channels_last

if TYPE_CHECKING:
    from parfocal.execution.network.placement import PlacedNetwork


@dataclass(frozen=True)
class Transform:
    name: str
    precondition: Callable[["PlacedNetwork"], object]
    apply: Callable[["PlacedNetwork"], None]


def _is_float(placed: "PlacedNetwork") -> bool:
    """A simulation of quantization must see the plain calls."""
    return not hasattr(placed.network, QUANTIZERS)


def _takes_kernels(placed: "PlacedNetwork") -> bool:
    """The compiler brings its own."""
    return _is_float(placed) and not placed.layout.settings.compile


def _takes_cpu_kernels(placed: "PlacedNetwork") -> bool:
    """In half precision only where the CPU has instructions for it, and autocast alone decides the types."""
    device, precision = placed.mesh.device, placed.layout.precision
    is_autocast = precision == Precision("bf16") and not cpu_half.is_slow(device, precision.dtype)
    return _takes_kernels(placed) and device.type == "cpu" and (precision.name == "fp32" or is_autocast)


def _reads_class_token(placed: "PlacedNetwork") -> bool:
    block = class_token.last_block(placed.network) if _is_float(placed) and placed.profile.takes_images_alone else None
    return block is not None and not holds_cut(block, placed.layout.cuts)


def _may_fuse(placed: "PlacedNetwork") -> bool:
    """One module must be able to reach the weights of another."""
    layout = placed.layout
    return _takes_cpu_kernels(placed) and not layout.cuts and layout.shards == 1


def _fuse_norms(placed: "PlacedNetwork") -> None:
    fusion = conv_norm.Fusion(placed.layout.settings.uses("cpu_convolution"), False, placed.norm_groups.is_one_group)
    placed.fused = conv_norm.fuse_norms(placed.network, placed.profile.sole_readers, fusion)


def _has_fixed_backbone(placed: "PlacedNetwork") -> bool:
    is_whole = not placed.layout.cuts and placed.layout.shards == 1
    return placed.trained_head is not None and is_whole and _is_float(placed)


def _key_random_layers(placed: "PlacedNetwork") -> None:
    placed.random_layers = RandomLayers(placed.network, placed.profile.random_layers, placed.layout.masks)


def _cut(placed: "PlacedNetwork") -> None:
    placed.pieces = cut_network(placed.root, placed.layout.cuts, placed.profile.signatures)
    placed.pieces.keep_only(placed.root, placed.layout.pieces(placed.mesh.stage))


def _freeze_unused(placed: "PlacedNetwork") -> None:
    for name, parameter in placed.network.named_parameters():
        if not placed.is_trained or name in placed.profile.unused:
            parameter.requires_grad_(False)


def _move(placed: "PlacedNetwork") -> None:
    placed.root.to(placed.mesh.device)


def _compile(placed: "PlacedNetwork") -> None:
    layout = placed.layout
    # Block by block where something must happen between the blocks, outside the compiler's sight.
    in_blocks = layout.cuts or layout.recomputed or layout.shards > 1
    units = outermost({*layout.blocks, *layout.recomputed}) if in_blocks else {""}
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 8 * len(units))
    for module in map(placed.network.get_submodule, units):
        replace_forward(module, torch.compile(module.forward))


def _recompute(placed: "PlacedNetwork") -> None:
    for module in map(placed.network.get_submodule, placed.layout.recomputed):
        replace_forward(module, placed.checkpointed, module.forward)


def _shard(placed: "PlacedNetwork") -> None:
    shard(placed.root, placed.mesh, trained=placed.is_trained)


def _replicate(placed: "PlacedNetwork") -> None:
    placed.entry, placed.reduced_by_hand = replicate(placed.root, placed.mesh)


def _cache_features(placed: "PlacedNetwork") -> None:
    assert placed.trained_head is not None
    cache = FeatureCache(placed.network, placed.trained_head, in_training=placed.repeats_inputs)
    replace_forward(placed.network, cache)


KERNELS = ("class_token", "conv_norm", "squeeze_excite", "relu6", "cpu_half", "cpu_convolution", "cpu_linear")
"""The transforms that put Parfocal's own code in the place of a library's."""

TRANSFORMS = (
    # Before the kernels, which would otherwise take these convolutions and crash as PyTorch does.
    Transform(
        "strided_pointwise", lambda p: p.mesh.device.type == "cpu", lambda p: strided_pointwise.stride_first(p.network)
    ),
    # A kernel takes only a module that nothing has replaced yet. So they come before every wrapper, and the one that
    # needs a whole block untouched comes before those for single layers.
    Transform("class_token", _reads_class_token, lambda p: class_token.keep_class_token(p.network)),
    Transform("conv_norm", _may_fuse, _fuse_norms),
    Transform("squeeze_excite", _may_fuse, lambda p: squeeze_excite.fuse_gates(p.network)),
    Transform("relu6", _takes_kernels, lambda p: activations.clip_without_copy(p.network)),
    Transform(
        "cpu_half",
        lambda p: _takes_kernels(p) and cpu_half.is_slow(p.mesh.device, p.layout.precision.dtype),
        lambda p: cpu_half.compute_in_fp32(p.network),
    ),
    Transform("cpu_convolution", _takes_cpu_kernels, lambda p: cpu_convolution.speed_up_convolutions(p.network)),
    Transform(
        "cpu_linear",
        lambda p: _takes_cpu_kernels(p) and cpu_linear.mkl_is_slow(),
        lambda p: cpu_linear.use_onednn(p.network),
    ),
    # These three come before the cut, whose trace must record them.
    Transform(
        "contiguous_inputs",
        lambda p: not is_channels_last(p.layout.settings, p.mesh.device),
        lambda p: choose_memory_format(p.network, fast=False),
    ),
    Transform("random_layers", lambda p: p.profile.drawing, _key_random_layers),
    Transform("batch_norm_groups", lambda p: p.layout.norm_batch, lambda p: p.norm_groups.wrap(p.network)),
    Transform("synced_norm", lambda p: p.mesh.norm_group, lambda p: setattr(p.norm_groups, "may_fuse", True)),
    # It lets go of the other stages' weights, so that they are never cast or moved.
    Transform("pipeline", lambda p: p.layout.cuts, _cut),
    # DDP would wait for their gradients.
    Transform("freeze_unused", lambda p: p.profile.unused or not p.is_trained, _freeze_unused),
    Transform(
        "precision",
        lambda p: p.layout.precision.name != "fp32",
        lambda p: p.layout.precision.apply(p.network, p.mesh.device, trained=p.is_trained),
    ),
    # FSDP moves one unit at a time, as it shards it, and takes only contiguous weights.
    Transform("device", lambda p: p.mesh.device.type != "cpu" and p.layout.shards == 1, _move),
    Transform("channels_last", lambda p: p.layout.shards == 1, lambda p: to_channels_last(p.network)),
    # The compiler sees all of the above. Recomputation wraps it, as it restores Python state that no graph holds.
    Transform("compile", lambda p: p.layout.settings.compile, _compile),
    Transform("recompute", lambda p: p.layout.recomputed and p.is_trained, _recompute),
    # Both need the weights in their final type and memory format.
    Transform("shard", lambda p: p.layout.shards > 1, _shard),
    Transform("replicate", lambda p: p.layout.shards == 1, _replicate),
    # Outermost, so that a known image skips all the rest.
    Transform("feature_cache", _has_fixed_backbone, _cache_features),
)

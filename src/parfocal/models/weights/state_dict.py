"""Filling a network from named tensors, which may have another head, input size or number of channels."""

import math
import re
import sys
from collections import Counter
from collections.abc import Collection, Mapping

from timm.layers import resample_abs_pos_embed
from timm.models import adapt_input_conv
from torch import Tensor, nn

from parfocal.config.sections.quantization import QUANTIZERS
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log
from parfocal.core.patterns import is_inside
from parfocal.models.weights.foreign_layouts import in_our_layout
from parfocal.models.weights.transformers_layout import in_timm_layout

_NUMBER = re.compile(r"\d+")


def load_weights(
    network: nn.Module,
    stored: Mapping[str, Tensor],
    heads: Collection[str],
    origin: object,
    *,
    keep_head: bool,
    is_guessed: bool = False,
) -> bool:
    """Fill the whole backbone, or fail. Returns whether the head was filled too, which needs its shapes to fit.

    A network that nobody has named `is_guessed`, and must not take only some blocks of a deeper one.
    """
    wanted = network.state_dict()
    head = {name for name in wanted if any(is_inside(name, module) for module in heads)}
    backbone = [name for name in wanted if name not in head and not name.endswith("num_batches_tracked")]

    def unfilled(tensors: Mapping[str, Tensor], names: Collection[str]) -> list[str]:
        return [name for name in names if name not in tensors or tensors[name].shape != wanted[name].shape]

    tensors = {name: tensor for name, tensor in stored.items() if not is_inside(name, QUANTIZERS) or name in wanted}
    if unfilled(tensors, backbone):
        timms = stored.keys() if "blocks.0.norm1.weight" in stored else ()
        tensors = in_our_layout(in_timm_layout(tensors), wanted)
        for name in {"pos_embed"} & tensors.keys() & set(unfilled(tensors, backbone)) - set(timms):
            tensors[name] = _reshaped(
                name, tensors[name], wanted[name], network, antialias=False
            )  # as Transformers and MMPretrain do
    if unfilled(tensors, backbone):
        converted = _converted_by_timm(tensors, network)
        tensors = min(converted, tensors, key=lambda candidate: len(unfilled(candidate, backbone)))
        for name in set(unfilled(tensors, backbone)) & tensors.keys():
            tensors[name] = _reshaped(name, tensors[name], wanted[name], network)
    if missing := unfilled(tensors, backbone):
        raise BadInputError(_explain_missing(missing, backbone, stored, wanted, origin))
    keep_head = keep_head and not unfilled(tensors, head)
    network.load_state_dict({n: t for n, t in tensors.items() if n in wanted and (keep_head or n not in head)}, False)
    if unused := [name for name in tensors if name not in wanted and not any(is_inside(name, h) for h in heads)]:
        kinds = {_NUMBER.sub("N", name) for name in backbone}
        if is_guessed and (deeper := [name for name in unused if _NUMBER.sub("N", name) in kinds]):
            raise BadInputError(
                f"The weights {origin} are of a deeper network than the default one, which has no place for "
                f"{some_of(deeper, 3)}. Name their network in model.name."
            )
        log.warning(f"The network has no place for these weights of {origin}: {some_of(unused, 3)}.")
    return keep_head


def _converted_by_timm(tensors: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Each timm family can rename its original authors' weights, and resize what depends on the input size."""
    family = type(network).__module__
    convert = getattr(sys.modules.get(family), "checkpoint_filter_fn", None) if family.startswith("timm.") else None
    try:
        return dict(convert(dict(tensors), network)) if convert else tensors
    except Exception:  # they assume the weights are the family's; where they are not, the caller says what is missing
        return tensors


def _reshaped(name: str, tensor: Tensor, wanted: Tensor, network: nn.Module, *, antialias: bool = True) -> Tensor:
    is_grey_or_colour_conv = tensor.ndim == wanted.ndim == 4 and {tensor.shape[1], wanted.shape[1]} == {1, 3}
    if is_grey_or_colour_conv:
        return (
            adapt_input_conv(3, tensor.repeat(1, 3, 1, 1) / 3) if wanted.shape[1] == 3 else adapt_input_conv(1, tensor)
        )
    if "pos_embed" in name and tensor.ndim == wanted.ndim == 3:
        grid = getattr(getattr(network, "patch_embed", None), "grid_size", None) or [math.isqrt(wanted.shape[1])] * 2
        extra_tokens = wanted.shape[1] - math.prod(grid)
        if min(grid) and 0 <= extra_tokens < tensor.shape[1] and math.sqrt(tensor.shape[1] - extra_tokens).is_integer():
            return resample_abs_pos_embed(tensor, list(grid), num_prefix_tokens=extra_tokens, antialias=antialias)  # type: ignore[no-any-return]
    return tensor


def _explain_missing(
    missing: list[str], backbone: list[str], stored: Mapping[str, Tensor], wanted: Mapping[str, Tensor], origin: object
) -> str:
    problem = f"The weights {origin} leave {len(missing)} of the backbone's {len(backbone)} tensors unfilled"
    needed = set(missing)
    prefixes = Counter(
        name[: dot + 1] for name in stored for dot in range(len(name)) if name[dot] == "." and name[dot + 1 :] in needed
    )
    if prefixes and (likeliest := prefixes.most_common(1)[0])[1] > len(missing) / 2:
        return f"{problem}. Their names start with {likeliest[0]!r}: add model.prefix={likeliest[0]}"
    shown = [
        f"{name} is {tuple(stored[name].shape)} there and {tuple(wanted[name].shape)} here" if name in stored else name
        for name in missing
    ]
    return f"{problem}: {some_of(shown, 3)}. Check model.name and model.args, or set model.pretrained=false."

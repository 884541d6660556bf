"""A network that a loss calls and nothing trains, such as a teacher, in half precision."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from parfocal.distributed.mesh import Mesh
from parfocal.kernels import cpu_half
from parfocal.kernels.forward import replace_forward, replacements_undone
from parfocal.layout.precision import Precision


def follows_precision(mesh: Mesh) -> bool:
    """For what no loss scale guards. bf16 has fp32's range, where fp16 could overflow."""
    layout = mesh.layout
    is_safe = layout.precision.name == "bf16" and not layout.is_of_first_release
    return is_safe and not cpu_half.is_slow(mesh.device, torch.bfloat16)


@contextmanager
def in_precision(networks: Sequence[nn.Module], mesh: Mesh) -> Iterator[None]:
    """For a step alone, so that whoever else calls them, as `align`'s plain loop does, gets fp32."""
    with replacements_undone(networks):
        for network in networks if follows_precision(mesh) else ():
            replace_forward(network, _in_half, network.forward, mesh.layout.precision, mesh.device)
        yield


def _in_half(
    forward: Callable[..., Any], precision: Precision, device: torch.device, /, *args: Any, **kwargs: Any
) -> Any:
    with precision.autocast(device), precision.wide_norms(device):
        return tree_map_only(
            Tensor, lambda one: one.float() if one.is_floating_point() else one, forward(*args, **kwargs)
        )

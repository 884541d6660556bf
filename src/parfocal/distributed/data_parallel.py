"""One network over several replicas: whole on each with DDP, or sharded among them with FSDP."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from parfocal.distributed.mesh import Mesh
from parfocal.layout.partition import Root

_HAS_NEW_NAME = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
_LEAVE_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if _HAS_NEW_NAME else "broadcast_buffers": False}


def shard(root: Root, mesh: Mesh, *, trained: bool) -> None:
    network = root.network
    # FSDP wants one type in each unit, so modules stored in another are units of their own.
    usual = mesh.layout.precision.weight_dtype if trained else torch.float32
    types = (usual, torch.float64)  # `align` may have widened all weights alike
    odd = [m for m in network.modules() if any(p.dtype not in types for p in m.parameters(recurse=False))]
    blocks = [network.get_submodule(name) for name in mesh.layout.blocks]
    units = [m for m in reversed(list(network.modules())) if m in {*odd, *blocks} and list(m.parameters())]
    policy = MixedPrecisionPolicy(reduce_dtype=_gradient_dtype(mesh), cast_forward_inputs=False)
    for unit in units:
        fully_shard(unit, mesh=mesh.shard_mesh, mp_policy=policy, reshard_after_forward=mesh.pipeline is None)
    fully_shard(root, mesh=mesh.shard_mesh, mp_policy=policy, reshard_after_forward=False)


def replicate(root: Root, mesh: Mesh) -> tuple[nn.Module, list[nn.Parameter]]:
    """The module to call, and the weights whose gradients it leaves to the caller to average."""
    trainable = [parameter for parameter in root.parameters() if parameter.requires_grad]
    retyped = [parameter for parameter in trainable if _gradient_dtype(mesh) not in (None, parameter.dtype)]
    for parameter in retyped:
        parameter.grad_dtype = _gradient_dtype(mesh)
    if mesh.replicas is None or not trainable:
        return root, []
    if retyped:  # DDP takes only gradients of their weight's own type
        return root, trainable
    wrapped = DistributedDataParallel(root, process_group=mesh.replicas, gradient_as_bucket_view=True, **_LEAVE_BUFFERS)
    return wrapped, []


def _gradient_dtype(mesh: Mesh) -> torch.dtype | None:
    precision = mesh.layout.precision
    return None if precision.name == "fp32" else precision.gradient_dtype

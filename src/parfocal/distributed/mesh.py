"""A process group arranged for a layout: where this process stands, and whom it reduces with."""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from parfocal.distributed.process_group import ProcessGroup
from parfocal.layout.arrangement import Layout


class Mesh:
    """Ranks count shards fastest, then replicas, then stages, so the shards of a copy stay on one host.

    A group is None where this process is its only member.
    """

    def __init__(self, process_group: ProcessGroup, layout: Layout) -> None:
        self.process_group, self.device, self.layout = process_group, process_group.device, layout
        self.stage, self.replica = divmod(process_group.rank, layout.replicas)
        self.is_first, self.is_last = self.stage == 0, self.stage == layout.stages - 1
        self.everyone = dist.group.WORLD if process_group.size > 1 else None
        self.replicas = self.pipeline = self.shards = self.norm_group = None
        self.shard_mesh: DeviceMesh | None = None
        if process_group.size > 1:
            grid = self._device_mesh(stage=layout.stages, replica=layout.replicas)
            self.pipeline, self.replicas = _group(grid, "stage"), _group(grid, "replica")
        if layout.shards > 1:
            grid = self._device_mesh(stage=layout.stages, copy=layout.replicas // layout.shards, shard=layout.shards)
            self.shard_mesh = grid["shard"] if layout.shards == layout.replicas else grid["copy", "shard"]
            self.shards = _group(grid, "shard")
        if (members := layout.replicas_per_norm_group) > 1:
            self.norm_group = _group(self._device_mesh(group=process_group.size // members, member=members), "member")

    def rank_of_stage(self, stage: int) -> int:
        """The process that runs that stage for this replica."""
        return stage * self.layout.replicas + self.replica

    def _device_mesh(self, **sizes: int) -> DeviceMesh:
        return init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def summed(tensor: Tensor, group: Any) -> Tensor:
    """The tensor, summed in place over a group's processes."""
    if group is not None:
        dist.all_reduce(tensor, group=group)
    return tensor


def _group(grid: DeviceMesh, axis: str) -> Any:
    return grid.get_group(axis) if grid[axis].size() > 1 else None

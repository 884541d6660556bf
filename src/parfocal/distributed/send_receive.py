"""Handing values to the next pipeline stage."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from parfocal.distributed.mesh import Mesh


@dataclass(frozen=True)
class _Slot:
    shape: tuple[int, ...]
    dtype: torch.dtype
    axes: tuple[int, ...]
    """In memory order. A tensor is sent along these, so that channels-last survives the journey without a copy."""


@dataclass(frozen=True)
class Outline:
    """Nested values with their tensors taken out."""

    structure: Any
    slots: tuple[_Slot, ...]

    @classmethod
    def of(cls, values: Any) -> tuple["Outline", list[Tensor]]:
        """The outline, and the tensors as they travel."""
        slots, tensors = [], []

        def take_out(value: Tensor) -> _Slot:
            is_channels_last = value.ndim == 4 and value.stride(1) == 1 and not value.is_contiguous()
            axes = (0, 2, 3, 1) if is_channels_last else tuple(range(value.ndim))
            tensors.append(value.permute(axes).contiguous())
            slots.append(_Slot(tuple(tensors[-1].shape), value.dtype, axes))
            return slots[-1]

        return cls(tree_map_only(Tensor, take_out, values), tuple(slots)), tensors

    def filled(self, tensors: Iterator[Tensor]) -> Any:
        def put_back(slot: _Slot) -> Tensor:
            return next(tensors).permute([slot.axes.index(axis) for axis in range(len(slot.axes))])

        return tree_map_only(_Slot, put_back, self.structure)


def send(mesh: Mesh, values: Any, note: Any) -> None:
    """Send values of any shape on, with a small Python object beside them."""
    outline, tensors = Outline.of(values)
    receiver = mesh.rank_of_stage(mesh.stage + 1)
    dist.send_object_list([outline, note], receiver, group=mesh.process_group.messages)
    for tensor in tensors:
        dist.send(tensor, receiver, group=mesh.pipeline)


def receive(mesh: Mesh) -> tuple[Any, Any]:
    message: list[Any] = [None, None]
    sender = mesh.rank_of_stage(mesh.stage - 1)
    dist.recv_object_list(message, sender, group=mesh.process_group.messages)
    outline, note = message
    tensors = [torch.empty(slot.shape, dtype=slot.dtype, device=mesh.device) for slot in outline.slots]
    for tensor in tensors:
        dist.recv(tensor, sender, group=mesh.pipeline)
    return outline.filled(iter(tensors)), note

"""What a forward and backward pass hold in memory, measured on tensors that have shapes and no data."""

import copy
import math
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from parfocal.core.contracts import Batch, Task, Tensors, all_tensors, first_tensor, floats_as, map_tensors
from parfocal.distributed.mesh import Mesh
from parfocal.distributed.process_group import ProcessGroup
from parfocal.execution.network.placement import PlacedNetwork
from parfocal.execution.network.transforms import KERNELS
from parfocal.layout.arrangement import Layout
from parfocal.models.analysis.profile import NetworkProfile
from parfocal.models.layers.noise import CoinTables
from parfocal.planner.timeline import Call, Timeline

_TRACED_SIZES = (4, 8)
"""Each makes two groups that BatchNorm accepts."""
_VECTOR_WIDTH = 16


@dataclass(frozen=True)
class Footprint:
    """Two traces. Every figure is linear in the samples of a micro-batch, so they give all the others."""

    small: Timeline
    large: Timeline

    def at(self, samples: int) -> Timeline:
        small, large = self.small.activations, self.large.activations
        if len(small) != len(large):  # the network's code branches on the size
            small = large * small.max() / large.max()
        steps = (samples - _TRACED_SIZES[0]) / (_TRACED_SIZES[1] - _TRACED_SIZES[0])
        return replace(self.large, activations=small + (large - small) * steps)


def splits_norms(task: Task, layout: Layout) -> bool:
    """Whether BatchNorm runs on several groups, each of which then keeps the output of a fused activation."""
    rows = layout.micro_batch * max(one.views for one in task.passes)
    return layout.norm_batch is not None and rows >= 2 * layout.norm_batch


def measure_footprint(task: Task, profile: NetworkProfile, layout: Layout) -> Footprint:
    """For this layout's precision, recomputation and `splits_norms`, on one device."""
    norm_batch = 1 if splits_norms(task, layout) else None
    plain = replace(layout, stages=1, replicas=1, shards=1, cuts=(), norm_batch=norm_batch)
    network = copy.deepcopy(task.network, {id(tensor): tensor for _, _, tensor in _own_tensors(task.network)})
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes: dict[int, Tensor] = {}
        for module, name, tensor in list(_own_tensors(network)):
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            fake = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
            setattr(module, name, fakes.setdefault(id(tensor), fake))
        placed = PlacedNetwork(
            network,
            profile,
            Mesh(ProcessGroup(torch.device("cpu")), plain),
            without=(*KERNELS, "compile", "feature_cache"),
        )
        return Footprint(*(_trace(task, placed, samples, layout.batch_size) for samples in _TRACED_SIZES))


def _trace(task: Task, placed: PlacedNetwork, samples: int, batch_size: int) -> Timeline:
    weights = [weight for weight in placed.weights.values() if weight.requires_grad]
    meter = _Meter(placed.network)
    if placed.random_layers.tables is not None:  # so that each trace counts them
        placed.random_layers.tables = CoinTables()
    with ExitStack() as stack:
        for name, module in placed.network.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(meter.enter_module, name)))
            stack.enter_context(module.register_forward_hook(meter.leave_module))
        for weight in weights:
            stack.enter_context(weight.register_post_accumulate_grad_hook(meter.take_gradient))
        stack.enter_context(meter)
        outputs: list[Tensors] = []
        for one, example in zip(task.passes, task.example_inputs(samples), strict=True):
            inputs, rows = map_tensors(_blank, example), len(first_tensor(example))
            keys = torch.empty(2, rows, dtype=torch.int64, device="cpu")
            placed.norm_groups.norm_batch = rows // 2  # two groups keep as much as any larger number
            with torch.set_grad_enabled(one.is_trained):
                outputs += placed.run((inputs,), rows, keys)
            del inputs
        loss = _loss(task, [floats_as(torch.float32, output) for output in outputs], samples, batch_size)
        outputs.clear()
        meter.turn_back()
        loss.backward()
    for weight in weights:
        weight.grad = None
    return meter.timeline()


def _loss(task: Task, outputs: list[Tensors], samples: int, batch_size: int) -> Tensor:
    """The task's own where it can be traced, as DINO's holds several tensors as large as its outputs."""
    labels = indices = torch.zeros(max(samples, batch_size), dtype=torch.int64, device="cpu")
    if task.train_targets is not None:
        labels = torch.zeros(len(indices), *task.train_targets.shape[1:], dtype=task.train_targets.dtype, device="cpu")
    try:
        return task.loss(outputs, Batch((), labels, indices), range(samples)).total
    except Exception:  # it needs class centres, which are counted apart, or it looks at values
        return torch.stack([one.sum() for output in outputs for one in all_tensors(output) if one.requires_grad]).sum()


def _blank(example: Tensor) -> Tensor:
    """Batches arrive channels-last."""
    blank = torch.empty(example.shape, dtype=example.dtype, device="cpu")
    return blank.contiguous(memory_format=torch.channels_last) if blank.ndim == 4 else blank


class _Meter(TorchDispatchMode):
    """Follows the storages that operations make, until Python lets go of them."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._alive = self._gradients = self._origin = 0
        self._history: list[tuple[int, int, int, int, int]] = []
        self._calls: list[Call] = []
        self._open_calls: list[int] = []
        self._nodes_made: list[int] = []
        """Autograd's count at each moment of the forward pass, which leads from a node back to its operation."""
        self._is_going_back = False
        self._resting = [tensor.untyped_storage() for _, _, tensor in _own_tensors(network)]
        self._sizes = dict.fromkeys(map(id, self._resting), 0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self._alive += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage))
        self._record(*_weight_copies(func, args))
        return result

    def enter_module(self, name: str, *_: object) -> None:
        if not self._is_going_back:
            self._open_calls.append(len(self._calls))
            self._calls.append(Call(name, len(self._history), len(self._history)))
            self._record()

    def leave_module(self, *_: object) -> None:
        if not self._is_going_back:
            index = self._open_calls.pop()
            self._calls[index] = replace(self._calls[index], end=len(self._history))

    def turn_back(self) -> None:
        self._record()
        self._is_going_back = True

    def take_gradient(self, weight: Tensor) -> None:
        assert weight.grad is not None
        key = id(weight.grad.untyped_storage())
        size, self._sizes[key] = self._sizes.get(key, 0), 0
        self._alive, self._gradients = self._alive - size, self._gradients + size
        self._record()

    def timeline(self) -> Timeline:
        activations, gradients, workspace, reordered, origins = np.array(self._history, np.float64).T
        shares = gradients / max(1.0, gradients.max())
        return Timeline(
            activations, shares, workspace, reordered, origins.astype(np.int64), len(self._nodes_made), self._calls
        )

    def _record(self, workspace: int = 0, reordered: int = 0) -> None:
        if not self._is_going_back:
            self._origin = len(self._history)
            self._nodes_made.append(torch._C._autograd._get_sequence_nr())
        elif (node := torch._C._current_autograd_node()) is not None:
            # A node that accumulates a gradient has the highest number, and stays with the one before it.
            self._origin = min(self._origin, bisect_right(self._nodes_made, node._sequence_nr()))
        self._history.append((self._alive, self._gradients, workspace, reordered, self._origin))

    def _release(self, key: int) -> None:
        self._alive -= self._sizes.pop(key)


def _weight_copies(func: Any, args: Any) -> tuple[int, int]:
    """A convolution's `workspace` and `reordered`, which no trace can see.

    oneDNN takes the weight in a blocked format. It makes the gradient in one too, with each group's channels padded
    to whole vectors (256 times the size of a depthwise weight), and converts that in two steps.
    """
    is_backward = func is torch.ops.aten.convolution_backward.default
    if not is_backward and func is not torch.ops.aten.convolution.default:
        return 0, 0
    weight = args[2 if is_backward else 1]
    workspace = size = weight.numel() * weight.itemsize
    if is_backward and args[10][1]:  # the weight's gradient is asked for
        groups = args[9]
        channels = (len(weight) // groups, weight.shape[1])
        workspace += size * math.prod(count + -count % _VECTOR_WIDTH for count in channels) // math.prod(channels)
    return workspace, 0 if weight.is_contiguous() else size


def _own_tensors(network: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in network.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            yield module, name, tensor

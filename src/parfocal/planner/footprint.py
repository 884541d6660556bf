"""What a forward and backward pass hold in memory, measured on tensors that have shapes and no data."""

import copy
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from parfocal.core.contracts import Batch, Task, Tensors, all_tensors, first_tensor, floats_as, map_tensors
from parfocal.distributed.mesh import Mesh
from parfocal.distributed.process_group import ProcessGroup
from parfocal.execution.placement import PlacedNetwork
from parfocal.execution.transforms import KERNELS
from parfocal.layout.arrangement import Layout
from parfocal.models.profile import NetworkProfile

_TRACED_SIZES = (2, 4)


@dataclass(frozen=True)
class _Trace:
    activations: npt.NDArray[np.float64]
    """Bytes alive after each operation, other than the weights and their gradients."""
    gradients: npt.NDArray[np.float64]
    """The share of all gradients that exists by then."""
    kept_before: dict[str, float]
    """Bytes that the backward pass will need, made before each module starts. All of them under the key ''."""


@dataclass(frozen=True)
class Footprint:
    """Two traces. Every figure is linear in the samples of a micro-batch, so they give all the others."""

    small: _Trace
    large: _Trace

    def peak(self, samples: int, gradient_bytes: float = 0) -> float:
        """Of the whole network, where `gradient_bytes` come into being as the backward pass goes."""
        if len(self.small.activations) != len(self.large.activations):  # the network's code branches on the size
            return float(_at(samples, self.small.activations.max(), self.large.activations.max()) + gradient_bytes)
        activations = _at(samples, self.small.activations, self.large.activations)
        return float((activations + self.large.gradients * gradient_bytes).max())

    def kept_before(self, module: str, samples: int) -> float:
        return _at(samples, self.small.kept_before[module], self.large.kept_before[module])  # type: ignore[no-any-return]


def measure_footprint(task: Task, profile: NetworkProfile, layout: Layout) -> Footprint:
    """For this layout's precision and recomputation, on one device."""
    plain = replace(layout, stages=1, replicas=1, shards=1, cuts=(), norm_batch=None)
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


def _trace(task: Task, placed: PlacedNetwork, samples: int, batch_size: int) -> _Trace:
    weights = [weight for weight in placed.weights.values() if weight.requires_grad]
    meter, kept_before = _Meter(placed.network), dict[str, float]()

    def mark(name: str, *_: object) -> None:
        if not meter.is_going_back and torch.is_grad_enabled():
            starts.setdefault(name, meter.alive)

    with ExitStack() as stack:
        for name, module in placed.network.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(mark, name)))
        for weight in weights:
            stack.enter_context(weight.register_post_accumulate_grad_hook(meter.take_gradient))
        stack.enter_context(meter)
        outputs: list[Tensors] = []
        for one, example in zip(task.passes, task.example_inputs(samples), strict=True):
            at_start, starts = meter.alive, dict[str, int]()
            inputs, rows = map_tensors(_blank, example), len(first_tensor(example))
            keys = torch.empty(2, rows, dtype=torch.int64, device="cpu")
            with torch.set_grad_enabled(one.is_trained):
                outputs += placed.run((inputs,), rows, keys)
            del inputs
            for name, alive in (starts | {"": meter.alive}).items():
                kept_before[name] = kept_before.get(name, 0.0) + alive - at_start
        loss = _loss(task, [floats_as(torch.float32, output) for output in outputs], samples, batch_size)
        outputs.clear()
        meter.is_going_back = True
        loss.backward()
    for weight in weights:
        weight.grad = None
    activations, gradients = np.array(meter.history, np.float64).T
    return _Trace(activations, gradients / max(1.0, gradients.max()), kept_before)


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
        self.alive, self.is_going_back = 0, False
        self.history: list[tuple[int, int]] = []
        self._gradients = 0
        self._resting = [tensor.untyped_storage() for _, _, tensor in _own_tensors(network)]
        self._sizes = dict.fromkeys(map(id, self._resting), 0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage))
        self.history.append((self.alive, self._gradients))
        return result

    def take_gradient(self, weight: Tensor) -> None:
        assert weight.grad is not None
        key = id(weight.grad.untyped_storage())
        size, self._sizes[key] = self._sizes.get(key, 0), 0
        self.alive, self._gradients = self.alive - size, self._gradients + size

    def _release(self, key: int) -> None:
        self.alive -= self._sizes.pop(key)


def _at(samples: int, small: Any, large: Any) -> Any:
    return small + (large - small) * (samples - _TRACED_SIZES[0]) / (_TRACED_SIZES[1] - _TRACED_SIZES[0])


def _own_tensors(network: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in network.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            yield module, name, tensor

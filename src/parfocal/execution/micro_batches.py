"""How the micro-batches of a step flow through the processes: one after another, or down a pipeline."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

from parfocal.distributed.mesh import Mesh
from parfocal.distributed.send_receive import Outline, receive, send
from parfocal.layout.partition import Values

_NEEDS_EVERY_GRADIENT = torch.__version__ < "2.14"
"""A stage of PyTorch 2.11 fails on an input that got none, and one of 2.14 does not. Until then each is given zeros."""


@dataclass(frozen=True)
class Work:
    """One step's work on this process, by micro-batch. Lists have one entry for each pass of the task."""

    inputs: Callable[[range], list[Values]]
    forward: Callable[[list[Values], range], list[Values]]
    loss: Callable[[list[Values], range], Tensor]


class Flow(Protocol):
    def prepare(self, work: Work) -> None:
        """Called before each step, while running statistics are still safe from trial passes."""

    def run(self, work: Work) -> None:
        """Leave the reduced gradients on the parameters."""


class Accumulation:
    """Each micro-batch goes forward and backward before the next starts."""

    def __init__(self, entry: nn.Module, mesh: Mesh) -> None:
        self._entry, self._micro_batches = entry, mesh.layout.micro_batches(mesh.replica)

    def prepare(self, work: Work) -> None:
        return

    def run(self, work: Work) -> None:
        def loss_of(rows: range) -> Tensor:
            return work.loss(work.forward(work.inputs(rows), rows), rows)

        for rows in self._micro_batches:
            # DDP reduces once, at the end. FSDP does so each time, and never holds whole gradients.
            waits = isinstance(self._entry, DistributedDataParallel) and rows != self._micro_batches[-1]
            with self._entry.no_sync() if waits else nullcontext():  # type: ignore[operator]
                self._entry(work=partial(loss_of, rows)).backward()


class Pipeline:
    """Runs one stage under `torch.distributed.pipelining`, which hands on flat tuples of tensors of fixed shapes."""

    def __init__(self, entry: nn.Module, mesh: Mesh, trained: Sequence[bool]) -> None:
        self._entry, self._mesh, self._trained = entry, mesh, trained
        self._micro_batches = mesh.layout.micro_batches(mesh.replica)
        self._schedule: Any = None
        self._incoming: list[Outline] = []
        self._dtypes: list[torch.dtype] = []
        entry.register_forward_pre_hook(_number_as_int, prepend=True, with_kwargs=True)

    def prepare(self, work: Work) -> None:
        """Send one micro-batch down the pipeline, once, to learn what crosses each cut."""
        if self._schedule is not None:
            return
        mesh, rows = self._mesh, self._micro_batches[0]
        values = work.inputs(rows) if mesh.is_first else receive(mesh)[0]
        self._incoming = [Outline.of(one)[0] for one in values]
        self._dtypes = [tensor.dtype for one in values for tensor in Outline.of(one)[1]]
        takes = (torch.zeros(1, dtype=torch.int64),) if mesh.is_first else self._examples(values)
        root = self._entry.module if isinstance(self._entry, DistributedDataParallel) else self._entry
        with torch.no_grad():
            outputs = root(work=partial(work.forward, values, rows))
        if not mesh.is_last:
            send(mesh, outputs, None)
        wide = reduce(
            torch.promote_types, (one.dtype for one, trained in self._flat(outputs) if trained), torch.float32
        )
        loss = torch.zeros((), dtype=wide, device="meta", requires_grad=True)
        gives = (loss,) if mesh.is_last else self._examples(outputs)
        stage = PipelineStage(
            self._entry, mesh.stage, mesh.layout.stages, mesh.device, takes, gives, group=mesh.pipeline
        )
        count = len(self._micro_batches)
        # 1F1B needs a micro-batch for each stage; with fewer the two schedules would be the same anyway.
        is_1f1b = mesh.layout.settings.pipeline_schedule == "1f1b" and count >= mesh.layout.stages
        schedule = Schedule1F1B if is_1f1b else ScheduleGPipe
        self._schedule = schedule(stage, count, loss_fn=lambda loss, _: loss, scale_grads=False)

    def run(self, work: Work) -> None:
        numbers = torch.arange(len(self._micro_batches), device="cpu")
        self._schedule.step(
            *((numbers,) if self._mesh.is_first else ()),
            number=numbers,
            work=partial(self._stage, work),
            target=numbers if self._mesh.is_last else None,
            return_outputs=False,
        )

    def _stage(self, work: Work, *received: Tensor, number: int) -> Tensor | tuple[Tensor, ...]:
        rows = self._micro_batches[number]
        # Cloned, because the piece may start with an in-place operation.
        tensors = (tensor.to(dtype, copy=True) for tensor, dtype in zip(received, self._dtypes, strict=False))
        values = work.inputs(rows) if self._mesh.is_first else [outline.filled(tensors) for outline in self._incoming]
        outputs = work.forward(values, rows)
        flat = [(work.loss(outputs, rows), True)] if self._mesh.is_last else self._flat(outputs)
        if _NEEDS_EVERY_GRADIENT and (inputs := [one for one in received if one.requires_grad]):
            place = [takes for _, takes in flat].index(True)
            flat[place] = flat[place][0] + sum(one.flatten()[:0].sum() for one in inputs).to(flat[place][0]), True  # type: ignore[union-attr]
        sent = tuple(
            # What comes from frozen layers has no history, but the next stage still sends back a gradient.
            tensor.detach().requires_grad_() if takes_gradient and not tensor.requires_grad else tensor
            for tensor, takes_gradient in flat
        )
        return sent[0] if self._mesh.is_last else sent

    def _examples(self, values: list[Values]) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(t, device="meta", requires_grad=gradient) for t, gradient in self._flat(values))

    def _flat(self, values: list[Values]) -> list[tuple[Tensor, bool]]:
        """Masks and indices travel as floats, as PyTorch 2.11 asks for a gradient of all that a stage receives."""
        return [
            (tensor, trained) if tensor.is_floating_point() else (tensor.double(), False)
            for one, trained in zip(values, self._trained, strict=True)
            for tensor in Outline.of(one)[1]
        ]


def _number_as_int(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Before FSDP moves the micro-batch's number to the device, where reading it would stall."""
    return args, {key: int(value) if key == "number" else value for key, value in kwargs.items()}

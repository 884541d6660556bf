"""The processes of one job, and the small messages between them."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from parfocal.core.errors import BadInputError, ParfocalError
from parfocal.core.messages import quiet
from parfocal.distributed.heartbeat import LONGEST_SILENCE, heartbeat
from parfocal.layout.devices import find_device, using

T = TypeVar("T")

_PATIENCE = timedelta(hours=1)
"""How long a process waits for the others, which may be listing a large data set or writing a model."""


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1
    host_size: int = 1
    """Processes on this machine."""
    messages: Any = None
    """A gloo group, so that a message never waits for a device."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.messages)
        return values

    def gather_on_main(self, value: T) -> list[T]:
        """Every process's value on the main one, and nothing on the others."""
        values = [value] * self.size if self.is_main else []
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self.messages)
        return values

    def from_main(self, action: Callable[[], T]) -> T:
        """Have the main process act, and give all of them its result, or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [action()]
            except ParfocalError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, src=0, group=self.messages)
        if isinstance(outcome[0], ParfocalError):
            raise outcome[0]
        return outcome[0]  # type: ignore[no-any-return]

    def on_all(self, action: Callable[[], T]) -> T:
        """Have each process act, and give it its own result. If any fails, all get the first one's error."""
        try:
            result, failure = action(), None
        except ParfocalError as error:
            failure = error
        if first := next(filter(None, self.gather(failure)), None):
            raise first
        return result

    def highest(self, *numbers: int) -> list[int]:
        """Each number's highest value on any process: how they agree on what only one has noticed."""
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(values, dist.ReduceOp.MAX, group=self.messages)
        return values.tolist()


@contextmanager
def alone(device_name: str) -> Iterator[ProcessGroup]:
    device = find_device(device_name)
    with using(device):
        yield ProcessGroup(device)


@contextmanager
def joined(
    device_name: str, store: dist.Store, rank: int, size: int, host_rank: int, host_size: int
) -> Iterator[ProcessGroup]:
    device = find_device(device_name, host_size, host_rank)
    backend = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"}.get(device.type)
    if backend is None:
        raise BadInputError(f"Processes cannot work together on {device.type}. Use one, or execution.device=cpu.")
    with using(device), quiet(rank > 0):
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
        process_group = ProcessGroup(device, rank, size, host_size, new_message_group())
        yield process_group
        # Not after a failure: the others may be gone, and waiting for them would hide the cause.
        dist.barrier(group=process_group.messages)
        dist.destroy_process_group()


@contextmanager
def joined_under_torchrun(device_name: str) -> Iterator[ProcessGroup]:
    store, rank, size = next(dist.rendezvous("env://", timeout=_PATIENCE))
    host_rank, host_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    with (
        joined(device_name, _fresh_keys(store, rank, size), rank, size, host_rank, host_size) as process_group,
        heartbeat(new_message_group(LONGEST_SILENCE)),
    ):
        yield process_group


def new_message_group(patience: timedelta = _PATIENCE) -> Any:
    return dist.new_group(backend="gloo", timeout=patience)


def _fresh_keys(store: dist.Store, rank: int, size: int) -> dist.Store:
    """After a restart, torchrun's store may still hold the addresses of the dead processes.

    Its restart count can differ between hosts, so each rank leaves a token of its own and waits for the main process
    to answer that very token with the prefix to use.
    """
    token = os.urandom(8).hex()
    if rank > 0:
        store.set(f"parfocal/asks/{rank}", token)
        prefix = store.get(f"parfocal/answers/{token}").decode()
        store.set(f"parfocal/{prefix}/heard/{rank}", "")
        return dist.PrefixStore(prefix, store)
    waiting = set(range(1, size))
    while waiting := {other for other in waiting if not store.check([f"parfocal/{token}/heard/{other}"])}:
        for other in waiting:
            store.set(f"parfocal/answers/{store.get(f'parfocal/asks/{other}').decode()}", token)
        time.sleep(0.05)
    return dist.PrefixStore(token, store)

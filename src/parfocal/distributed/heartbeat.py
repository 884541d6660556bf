"""Noticing that another host has gone or frozen. NCCL would wait for it, with this process stuck behind the device."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from parfocal.core.messages import log

LONGEST_SILENCE = timedelta(seconds=60)
"""The time limit for the group of the beats. A frozen host closes no connection, so only this tells of it."""
_SECONDS_BETWEEN_BEATS = 2.0
_SECONDS_TO_END_BY_ITSELF = 15.0


@contextmanager
def heartbeat(group: Any) -> Iterator[None]:
    """End this process soon after any other of the gloo `group` ends, unless it has left the block by then."""
    has_left = threading.Event()
    thread = threading.Thread(target=_beat, args=(group, has_left), name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_left.set()
    thread.join()


def _beat(group: Any, has_left: threading.Event) -> None:
    all_have_left = torch.zeros(1, device="cpu")
    try:
        while not all_have_left:
            all_have_left.fill_(has_left.wait(_SECONDS_BETWEEN_BEATS))
            dist.all_reduce(all_have_left, dist.ReduceOp.MIN, group=group)
    except RuntimeError:
        if not has_left.wait(_SECONDS_TO_END_BY_ITSELF):
            log.error("error: Another rank has gone or does not answer; its own error, or its host, is the cause.")
            os._exit(1)

"""Ctrl-C or a scheduler's SIGTERM, kept until all processes can act on it together."""

import time

from parfocal.distributed.process_group import ProcessGroup

_SECONDS_TO_FINISH = 5.0
"""What an evaluation may still take. torchrun kills its ranks 30 s after a signal, and they have yet to save."""


class StopAskedError(Exception):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


class StopSignal:
    def __init__(self, process_group: ProcessGroup) -> None:
        self._process_group, self.number, self._heard_at = process_group, 0, 0.0

    def hear(self, number: int) -> None:
        self._heard_at = self._heard_at if self.number else time.monotonic()
        self.number = number

    def check_stop(self) -> None:
        """Between the batches of an evaluation, which a resume then repeats."""
        is_overdue = time.monotonic() - self._heard_at >= _SECONDS_TO_FINISH
        if number := self._process_group.highest(self.number * is_overdue)[0]:
            raise StopAskedError(number)

"""TensorBoard's events. They are written at once: `SummaryWriter`'s queue is lost in a kill, and hides a full disk."""

import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from parfocal.core.io.files import replacing, writing

Scalars = Mapping[str, float]
_RECORD_HEAD, _RECORD_TAIL = struct.Struct("<QI"), 4


class EventWriter:
    def __init__(self, folder: Path, history: Iterable[tuple[int, Scalars]]) -> None:
        """Begin with just these steps, at the times that they have in our earlier file."""
        now, earlier = time.time(), list(folder.glob("*tfevents*.parfocal"))
        times = dict(pair for file in earlier for pair in _times(file))
        # A new name, or a TensorBoard that is watching would read on from its place in the old file.
        self._path = folder / f"events.out.tfevents.{now * 1e6:.0f}.parfocal"
        with writing(folder):
            folder.mkdir(exist_ok=True)
        with replacing(self._path) as temporary, temporary.open("wb") as file:
            records = RecordWriter(file)
            records.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
            records.write(Event(wall_time=now, session_log=SessionLog(status=SessionLog.START)).SerializeToString())
            for step, scalars in history:
                records.write(_event(step, scalars, times.get((step, next(iter(scalars), "")), now)))
        with writing(f"in {folder}"):
            for stale in earlier:
                with suppress(PermissionError):  # on Windows, while TensorBoard reads it; the new file's start voids it
                    stale.unlink()

    def add(self, step: int, scalars: Scalars) -> None:
        with writing(self._path), self._path.open("ab") as file:
            RecordWriter(file).write(_event(step, scalars, time.time()))


def _event(step: int, scalars: Scalars, moment: float) -> bytes:
    values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
    return bytes(Event(wall_time=moment, step=step, summary={"value": values}).SerializeToString())


def _times(path: Path) -> Iterator[tuple[tuple[int, str], float]]:
    """When each event was logged, by its step and first tag, as far as the file can be read."""
    with suppress(OSError, struct.error, DecodeError):
        data, start = path.read_bytes(), 0
        while start < len(data):
            size, _ = _RECORD_HEAD.unpack_from(data, start)
            start += _RECORD_HEAD.size
            if (event := Event.FromString(data[start : start + size])).summary.value:
                yield (event.step, event.summary.value[0].tag), event.wall_time
            start += size + _RECORD_TAIL

"""Checkpoints: PyTorch's distributed format in safetensors, written in the background, whole or not at all.

checkpoints/step-00000120/
    state.json          the format version, the counters, and the checksum of each file
    tensors/            one safetensors file per process, each tensor with its offset in the whole
    centers/            a recognition run's class centres and their optimizer state, by ranges of classes
    model.safetensors   the run's best model at that moment, if there was one
"""

import shutil
import warnings
import zlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException, HuggingFaceStorageReader, HuggingFaceStorageWriter

from parfocal.core.allocator import release_freed_memory
from parfocal.core.errors import BadInputError, RunFailedError, first_line, some_of
from parfocal.core.files import flush_to_disk, read_text, read_versioned_json, write_json
from parfocal.core.messages import log
from parfocal.engine.center_files import save_centers
from parfocal.engine.run_folder import RunFolder, place_copy
from parfocal.execution.centers.table import CenterTable
from parfocal.execution.sharded import host_copy
from parfocal.execution.team import Team, new_message_group
from parfocal.models.description import RUN_WEIGHTS

CHECKPOINT_VERSION = 1
_STATE, _TENSORS = "state.json", "tensors"

# PyTorch says this even when it is told that one process is meant. The filter is global, as a thread does the saving.
warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    values: dict[str, Any]

    @property
    def weights(self) -> Path:
        return self.path / RUN_WEIGHTS

    def shapes(self) -> dict[str, tuple[int, ...]]:
        stored: Any = self._reader().read_metadata().state_dict_metadata
        return {name: tuple(entry.size) for name, entry in stored.items()}

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Read these tensors in place: of a sharded one, just this process's part."""
        shapes = self.shapes()
        if wrong := [name for name, tensor in tensors.items() if shapes.get(name) != tuple(tensor.shape)]:
            raise BadInputError(f"The network has changed since {self.path} was saved; it lacks {some_of(wrong, 3)}.")
        dcp.load(tensors, storage_reader=self._reader(), no_dist=True)

    def _reader(self) -> HuggingFaceStorageReader:
        return HuggingFaceStorageReader(str(self.path / _TENSORS))


def newest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """The newest that is intact."""
    paths = _checkpoint_paths(folder)
    for path in reversed(paths):
        try:
            state = read_versioned_json(read_text(path / _STATE), path / _STATE, newest=2**31)
            damage = next(
                (f"{name} differs" for name, crc in state["files"].items() if _checksum(path / name) != crc), None
            )
        except (BadInputError, OSError, KeyError) as error:
            damage = first_line(error)
        if damage is None:
            read_versioned_json(read_text(path / _STATE), path / _STATE, CHECKPOINT_VERSION)
            return Checkpoint(path, state["step"], state["values"])
        log.warning(f"The checkpoint {path} is damaged, and is passed over: {damage}")
    if paths:
        raise BadInputError(f"Every checkpoint in {folder.checkpoints} is damaged. Start a new run with -o.")
    return None


class CheckpointWriter:
    """`save` returns once the state is copied. A failure is raised by the next `save` or `wait`."""

    def __init__(self, folder: RunFolder, team: Team, keep: int | str) -> None:
        self._folder, self._team, self._keep = folder, team, keep
        # Its own group, as its messages cross with those of training.
        self._group = new_message_group() if team.size > 1 else None
        self._pending: Future[None] | None = None

    def save(
        self, step: int, tensors: Mapping[str, Tensor], values: Mapping[str, Any], centers: CenterTable | None
    ) -> None:
        self.wait()
        partial = self._folder.checkpoints / ".partial"
        self._team.from_main(lambda: self._begin(partial))
        if centers is not None:
            try:
                save_centers(centers, partial)
            except OSError as error:
                shutil.rmtree(partial, ignore_errors=True)
                raise self._failure(error) from error
        copies = {name: host_copy(tensor) for name, tensor in tensors.items()}
        release_freed_memory()  # the thread's buffers come from a heap of its own
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending = thread.submit(self._write, partial, step, copies, values)
        thread.shutdown(wait=False)

    def wait(self, patience: float | None = None) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result(patience)

    def confirm(self) -> None:
        """Training has gone on well from the newest checkpoint, so the spare one that was kept for it can go."""
        if self._team.is_main and (self._pending is None or self._pending.done()):
            self._remove_oldest(spare=0)

    def withdraw(self, step: int) -> None:
        """Training diverged straight from this step. Its weights were finite, but already beyond saving."""
        paths = _checkpoint_paths(self._folder)
        if self._team.is_main and len(paths) > 1 and _step_of(paths[-1]) == step:
            _remove(paths[-1])

    def _begin(self, partial: Path) -> None:
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
        except OSError as error:
            raise self._failure(error) from error
        if self._folder.weights.exists():
            place_copy(self._folder.weights, partial / RUN_WEIGHTS)

    def _write(self, partial: Path, step: int, tensors: dict[str, Tensor], values: Mapping[str, Any]) -> None:
        try:
            writer = HuggingFaceStorageWriter(str(partial / _TENSORS), save_distributed=True)
            writer.per_thread_copy_ahead = 0  # all is on the host already, and this thread must not touch a device
            dcp.save(tensors, storage_writer=writer, process_group=self._group, no_dist=self._group is None)
            if self._team.is_main:
                self._commit(partial, step, values)
        except (OSError, CheckpointException) as error:
            shutil.rmtree(partial, ignore_errors=True)
            failures = [failure for failure, _ in getattr(error, "failures", {}).values()]
            raise self._failure(failures[0] if failures else error) from error

    def _commit(self, partial: Path, step: int, values: Mapping[str, Any]) -> None:
        files = {
            file.relative_to(partial).as_posix(): _checksum(file) for file in sorted(partial.rglob("*.safetensors"))
        }
        write_json(partial / _STATE, {"version": CHECKPOINT_VERSION, "step": step, "files": files, "values": values})
        for folder in (partial / _TENSORS, partial):
            flush_to_disk(folder)
        # Any at this step or later is damaged, or the run would have resumed from it.
        for path in _checkpoint_paths(self._folder):
            if _step_of(path) >= step:
                _remove(path)
        partial.rename(self._folder.checkpoints / f"step-{step:08d}")
        flush_to_disk(self._folder.checkpoints)
        self._remove_oldest(spare=1)

    def _remove_oldest(self, spare: int) -> None:
        for path in _checkpoint_paths(self._folder)[: -self._keep - spare] if isinstance(self._keep, int) else ():
            _remove(path)

    def _failure(self, error: BaseException) -> RunFailedError:
        return RunFailedError(
            f"Cannot write a checkpoint in {self._folder.checkpoints}: {first_line(error)}. "
            "The earlier ones are intact; make room, and go on with --resume."
        )


def _checkpoint_paths(folder: RunFolder) -> list[Path]:
    return sorted((path for path in folder.checkpoints.glob("step-*") if path.name[5:].isdecimal()), key=_step_of)


def _step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _remove(path: Path) -> None:
    """Renamed first, so that a half-deleted checkpoint never looks like one."""
    doomed = path.with_name(".removed")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed))


def _checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return f"crc32:{crc:08x}"

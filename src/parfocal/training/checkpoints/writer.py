"""Writing checkpoints in the background, whole or not at all, and removing old ones."""

import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException, HuggingFaceStorageWriter

from parfocal.core.io.files import WriteError, flush_to_disk, writing
from parfocal.core.system.allocator import release_freed_memory
from parfocal.distributed.process_group import ProcessGroup, new_message_group
from parfocal.distributed.shards import host_copy
from parfocal.execution.centers.table import CenterTable
from parfocal.training.checkpoints.centers import save_centers
from parfocal.training.checkpoints.checksums import file_checksums
from parfocal.training.checkpoints.reader import TENSORS, write_state
from parfocal.training.runs.folder import SPARE, RunFolder, step_of

_PARTIAL, _REMOVED = ".partial", ".removed"


class CheckpointWriter:
    """`save` returns once the state is copied. A failure is raised by the next `save`, `confirm` or `wait`.

    The run's model, record and recipe are copied in the background too, so `wait` before you change them.
    """

    def __init__(self, folder: RunFolder, process_group: ProcessGroup, keep: int | str) -> None:
        self._folder, self._process_group, self._keep = folder, process_group, keep
        self._partial = folder.checkpoints / _PARTIAL
        self._what = f"a checkpoint in {folder.checkpoints}"
        # A group of its own, as its messages cross with those of training.
        self._savers = replace(process_group, messages=new_message_group()) if process_group.size > 1 else process_group
        self._pending: Future[None] | None = None

    def save(
        self, step: int, tensors: Mapping[str, Tensor], values: Mapping[str, Any], centers: CenterTable | None
    ) -> None:
        self.wait()
        self._process_group.from_main(self._begin)
        with self._all_or_nothing():
            center_files = [] if centers is None else self._process_group.on_all(lambda: self._save_centers(centers))
        copies = {name: host_copy(tensor) for name, tensor in tensors.items()}
        release_freed_memory()  # the thread's buffers come from a heap of its own
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending = thread.submit(self._write, step, copies, values, center_files)
        thread.shutdown(wait=False)

    def wait(self, patience: float | None = None) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result(patience)

    def confirm(self) -> None:
        """Training has gone on well from the newest checkpoint, so the spare one that was kept for it can go."""
        if self._pending is None or self._pending.done():
            self.wait()
            if self._process_group.is_main:
                self._remove_oldest(spare=0)

    def withdraw(self, step: int) -> None:
        """Training diverged straight from this step. Its weights were finite, but already beyond saving."""
        paths = self._folder.saved_checkpoints()
        if self._process_group.is_main and len(paths) > 1 and step_of(paths[-1]) == step:
            _remove(paths[-1])

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Half a checkpoint would only keep the disk full."""
        try:
            yield
        except WriteError:
            shutil.rmtree(self._partial, ignore_errors=True)
            raise

    def _begin(self) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)
        with writing(self._what):
            self._partial.mkdir(parents=True)

    def _save_centers(self, centers: CenterTable) -> list[Path]:
        with writing(self._what):
            return save_centers(centers, self._partial)

    def _write(self, step: int, tensors: dict[str, Tensor], values: Mapping[str, Any], files: list[Path]) -> None:
        with self._all_or_nothing():
            files = files + self._write_tensors(tensors)
            own = self._savers.on_all(lambda: self._secure(files))
            checksums = {name: crc for part in self._savers.gather_on_main(own) for name, crc in part.items()}
            if self._process_group.is_main:
                self._commit(step, checksums, values)

    def _write_tensors(self, tensors: dict[str, Tensor]) -> list[Path]:
        writer, group = _TensorWriter(self._partial / TENSORS), self._savers.messages
        try:
            if self._process_group.size > 1:
                dcp.save(tensors, storage_writer=writer, process_group=group)
            else:
                writer.write_alone(tensors)
        except CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise WriteError.of(self._what, cause) from error
        except Exception as error:
            raise WriteError.of(self._what, error) from error
        return sorted(writer.files)

    def _secure(self, files: list[Path]) -> dict[str, str]:
        """Put this process's files on the disk, and give their checksums. It still has them in its page cache."""
        with writing(self._what):
            files = files + (self._copy_run_files() if self._process_group.is_main else [])
            with ThreadPoolExecutor(1, "checkpoint") as thread:  # while this one waits for the disk
                names = [file.relative_to(self._partial).as_posix() for file in files]
                checksums = thread.submit(file_checksums, self._partial, names)
                for path in (*files, *{file.parent for file in files}):
                    flush_to_disk(path)
                return checksums.result()

    def _copy_run_files(self) -> list[Path]:
        """Never hard links: one bad block, or one `cp` over the model, would then spoil every checkpoint."""
        folder = self._folder
        names = {file: file.name + SPARE for file in (folder.record, folder.recipe)}
        names |= {folder.weights: folder.weights.name}
        return [shutil.copyfile(file, self._partial / name) for file, name in names.items() if file.exists()]

    def _commit(self, step: int, checksums: Mapping[str, str], values: Mapping[str, Any]) -> None:
        write_state(self._partial, step, checksums, values)
        with writing(self._what):
            if self._folder.metrics.exists():  # or a power cut would leave a gap before this checkpoint
                flush_to_disk(self._folder.metrics)
            self._partial.rename(self._folder.checkpoint(step))
            flush_to_disk(self._folder.checkpoints)
        self._remove_oldest(spare=1)

    def _remove_oldest(self, spare: int) -> None:
        for path in self._folder.saved_checkpoints()[: -self._keep - spare] if isinstance(self._keep, int) else ():
            _remove(path)


def clear_after(folder: RunFolder, step: int) -> None:
    """Going on from `step`: drop what a kill left, and set later checkpoints aside, lest they count as kept ones."""
    for name in (_PARTIAL, _REMOVED):
        shutil.rmtree(folder.checkpoints / name, ignore_errors=True)
    for path in folder.saved_checkpoints():
        if step_of(path) > step:
            aside = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            with writing(aside):
                path.rename(aside)


class _TensorWriter(HuggingFaceStorageWriter):
    """Notes the files of this process, as a listing of a shared folder can lag."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder), save_distributed=True)
        self.per_thread_copy_ahead = 0  # all is on the host already, and this thread must not touch a device
        self.files: set[Path] = set()

    def write_data(self, plan: Any, planner: Any) -> Any:
        written = super().write_data(plan, planner)
        self.files |= {Path(self.path, result.storage_data.relative_path) for result in written.wait()}
        return written

    def write_alone(self, tensors: dict[str, Tensor]) -> None:
        """The steps of `dcp.save`, which would warn that there is one process. A thread cannot safely filter that."""
        planner = dcp.DefaultSavePlanner()
        planner.set_up_planner(tensors, self.storage_meta(), is_coordinator=True)
        self.set_up_storage_writer(is_coordinator=True, rank=0)
        plans, metadata = planner.create_global_plan([self.prepare_local_plan(planner.create_local_plan())])
        (plan,) = self.prepare_global_plan(plans)
        self.finish(metadata, [self.write_data(planner.finish_plan(plan), planner).wait()])


def _remove(path: Path) -> None:
    """Renamed first, so that a half-deleted checkpoint never looks like one."""
    doomed = path.with_name(_REMOVED)
    shutil.rmtree(doomed, ignore_errors=True)
    with writing(f"in {path.parent}"):
        path.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)

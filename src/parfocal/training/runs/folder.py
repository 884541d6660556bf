"""The run folder: its files, and who may write to it."""

import errno
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from parfocal.config.formats import to_yaml
from parfocal.config.loader import RUN_RECIPE, RUN_RECORD, is_run, load_recipe
from parfocal.config.recipe import Recipe
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.io.files import check_writable, write_text, writing
from parfocal.core.messages import log
from parfocal.models.metadata import RUN_WEIGHTS
from parfocal.training.runs.record import RunRecord

SPARE = ".spare"
"""Ends the name of a checkpoint's copy of `run.json` or `recipe.yaml`, so that it does not pass for a run."""

_LOCK = ".lock"
_locked_here: dict[Path, object] = {}
"""The system's lock does not hold against another thread of the same process."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def recipe(self) -> Path:
        return self.path / RUN_RECIPE

    @property
    def record(self) -> Path:
        return self.path / RUN_RECORD

    @property
    def weights(self) -> Path:
        return self.path / RUN_WEIGHTS

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def inventory(self) -> Path:
        return self.path / "images.jsonl.gz"

    @property
    def diff(self) -> Path:
        return self.path / "git.diff"

    @property
    def assignment(self) -> Path:
        return self.path / "splits.npz"

    @property
    def remedies(self) -> Path:
        return self.path / "out_of_memory.jsonl"

    @property
    def pseudo_labels(self) -> Path:
        return self.path / "pseudo_labels.npz"

    @property
    def teacher(self) -> "RunFolder":
        return RunFolder(self.path / "teacher")

    @property
    def alone(self) -> "RunFolder":
        """Of the student without its teacher."""
        return RunFolder(self.path / "alone")

    def fold(self, number: int) -> Path:
        return self.path / "folds" / str(number)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def saved_checkpoints(self) -> list[Path]:
        """The oldest first."""
        return sorted((path for path in self.checkpoints.glob("step-*") if path.name[5:].isdecimal()), key=step_of)

    def read_recipe(self) -> Recipe:
        """The resolved one. Reading it imports none of the code that it names."""
        return load_recipe(self.recipe, trust_code=True)

    def read_record(self) -> RunRecord:
        try:
            return RunRecord.read(self.record)
        except BadInputError as error:
            raise BadInputError(f"{error}{self._spare_of(self.record)}") from error

    def _spare_of(self, file: Path) -> str:
        spares = [spare for path in self.saved_checkpoints() if (spare := path / (file.name + SPARE)).is_file()]
        return f" If {file.name} was lost or damaged, copy {spares[-1]} in its place." if spares else ""

    def check_usable(self, *, resume: bool) -> None:
        """Refuse a folder where starting would overwrite something."""
        if self.path.exists() and not self.path.is_dir():
            raise BadInputError(f"{self.path} is a file. Name a folder for the run with -o.")
        check_writable(self.path, "the run")
        if self.checkpoints.is_dir():
            check_writable(self.checkpoints, "checkpoints")
        self._check_free()
        if self.record.exists():
            if not resume:
                raise BadInputError(f"{self.path} already holds a run. Add --resume to go on, or name another with -o.")
            self.read_record()
        if not is_run(self.path):
            ours = [self.recipe, self.weights, self.metrics, self.checkpoints, self.tensorboard, self.inventory]
            ours.append(self.assignment)
            if taken := [path.name for path in (*ours, self.diff) if path.exists()]:
                raise BadInputError(
                    f"{self.path} is not a whole run, and starting one would overwrite its {some_of(taken)}. "
                    "Name another folder with -o."
                    + self._spare_of(self.recipe if self.record.exists() else self.record)
                )

    def _check_free(self) -> None:
        if (self.path / _LOCK).exists() and self.path.resolve() not in _locked_here:
            with self.locked():
                pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other processes. The system lets go when this one ends, however it ends."""
        refusal = f"is training in {self.path}. Wait for it to end, or name another folder with -o."
        with ExitStack() as stack:
            if _locked_here.setdefault(place := self.path.resolve(), stack) is not stack:
                raise BadInputError(f"Another thread {refusal}")
            stack.callback(_locked_here.pop, place)
            with writing(f"in {self.path}"):
                self.path.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context((self.path / _LOCK).open("a"))
            try:
                _lock(file)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise BadInputError(f"Another process {refusal}") from error
                log.warning(f"{self.path} cannot be locked ({error.strerror}), so start no second run in it.")
            yield

    def amend(self, record: RunRecord) -> None:
        """Add to the record what was found after training."""
        if record != self.read_record():
            with self.locked():
                record.write(self.record)

    def write_start(self, record: RunRecord, recipe: Recipe) -> None:
        """In the order that a kill cannot spoil: the record marks a folder as ours, but must not outgrow the recipe."""
        if not (is_ours := self.record.exists()):
            record.write(self.record)
        write_text(self.recipe, to_yaml(recipe.as_tree()))
        if is_ours:
            record.write(self.record)


def _lock(file: IO[str]) -> None:
    """Until the file is closed. `filelock` would use flock, which forked workers inherit."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))

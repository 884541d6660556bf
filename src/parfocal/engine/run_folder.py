"""The run folder: its files, and who may write to it."""

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from parfocal.core.errors import BadInputError, some_of
from parfocal.core.files import check_writable, replacing, write_text
from parfocal.engine.record import RunRecord
from parfocal.models.description import RUN_WEIGHTS
from parfocal.recipe.loading import RUN_RECIPE, RUN_RECORD, is_run
from parfocal.recipe.parsing import to_yaml
from parfocal.recipe.schema import Recipe

_LOCK = ".lock"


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
    def export(self) -> Path:
        return self.weights.with_suffix(".onnx")

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    def check_usable(self, *, resume: bool) -> None:
        """Refuse a folder where starting would overwrite something."""
        if self.path.exists() and not self.path.is_dir():
            raise BadInputError(f"{self.path} is a file. Name a folder for the run with -o.")
        check_writable(self.path, "the run")
        if self.record.exists():
            if not resume:
                raise BadInputError(f"{self.path} already holds a run. Add --resume to go on, or name another with -o.")
            RunRecord.read(self.record)
        if not is_run(self.path):
            ours = (self.recipe, self.weights, self.metrics, self.checkpoints, self.tensorboard)
            if taken := [path.name for path in ours if path.exists()]:
                raise BadInputError(
                    f"{self.path} is not a whole run, and starting one would overwrite its {some_of(taken)}. "
                    "Name another folder with -o."
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other processes. The system lets go when this one ends, however it ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / _LOCK).open("w") as file:
            if sys.platform != "win32":
                import fcntl

                try:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, forked workers do not inherit it
                except OSError as error:
                    if error.errno in (errno.EACCES, errno.EAGAIN):  # some network file systems have no locks at all
                        raise BadInputError(f"Another process is training in {self.path}.") from error
            yield

    def write_start(self, record: RunRecord, recipe: Recipe) -> None:
        record.write(self.record)
        write_text(self.recipe, to_yaml(recipe.as_tree()))


def place_copy(source: Path, target: Path) -> None:
    """A hard link where there can be one. That is safe because our files are replaced, and never changed."""
    with replacing(target) as temporary:
        try:
            os.link(source, temporary)
        except OSError:
            shutil.copyfile(source, temporary)

"""What hosts must have in common. None of it would fail by itself: they would train, and get it wrong."""

import os
import time
from pathlib import Path

from parfocal.config.paths import path_keys
from parfocal.config.validation import flat_keys
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.io.files import writing
from parfocal.core.patterns import is_inside
from parfocal.distributed.process_group import ProcessGroup
from parfocal.layout.arrangement import Layout
from parfocal.training.runs.record import describe_splits
from parfocal.training.setup.assembly import Assembly

_SECONDS_FOR_FILES_TO_SHOW = 30.0


def check_same_job(assembly: Assembly, layout: Layout, process_group: ProcessGroup) -> None:
    paths = path_keys(assembly.recipe.task)
    own = {
        key: value
        for key, value in flat_keys(assembly.recipe)
        if key not in ("data.workers", "execution.device")
        and (isinstance(value, float) or not any(is_inside(key, path) for path in paths))  # such as a teacher's weight
    }
    own |= {"the images": describe_splits(assembly.splits), "the layout": str(layout)}
    own |= {"the teacher": assembly.teacher and assembly.teacher()}
    first, *others = process_group.gather(own)
    for rank, theirs in enumerate(others, start=1):
        if differing := [name for name in first | theirs if theirs.get(name) != first.get(name)]:
            raise BadInputError(
                f"Ranks 0 and {rank} differ in {some_of(differing)}. Give every host the same recipe and data. "
                "Where their devices differ, set execution.precision and execution.micro_batch."
            )


def check_shared_folder(folder: Path, process_group: ProcessGroup) -> None:
    """Each process writes its own part of a checkpoint, and all parts must land in one place."""
    marker = folder / process_group.from_main(lambda: _leave_marker(folder))
    deadline = time.monotonic() + _SECONDS_FOR_FILES_TO_SHOW
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = process_group.gather(marker.exists())
    process_group.from_main(marker.unlink)
    if blind := [rank for rank, sees in enumerate(seen) if not sees]:
        raise BadInputError(
            f"Rank {some_of(blind)} cannot see what rank 0 writes in {folder}. Name a folder on a shared file system."
        )


def _leave_marker(folder: Path) -> str:
    with writing(f"in {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        (marker := folder / f".shared-{os.urandom(8).hex()}").touch()
    return marker.name

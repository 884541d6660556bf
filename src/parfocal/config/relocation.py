"""A run stores absolute paths. When its project is moved or renamed, they are found again from the run's new place."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from parfocal.config.paths import path_keys
from parfocal.core.io.files import is_pattern
from parfocal.core.patterns import is_inside
from parfocal.tasks import DEFAULT_TASK

_MOST_LEVELS = 4
"""Between a run and the project's own folder."""


def relocated(tree: Mapping[str, Any], run: Path) -> dict[str, Any]:
    """A stored recipe, with each path that no longer exists where the move of its training data has taken it."""
    data = tree.get("data")
    train = data.get("train") if isinstance(data, dict) else None
    if not isinstance(train, str) or (move := _move(train, run)) is None:
        return dict(tree)
    before, now = move
    keys = path_keys(str(tree.get("task", DEFAULT_TASK)))

    def moved(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: moved(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
        is_path = isinstance(value, str) and any(is_inside(key, known) for known in keys)
        if is_path and Path(value).is_relative_to(before) and not _exists(Path(value)):
            return str(now / Path(value).relative_to(before))
        return value

    return {name: moved(value, name) for name, value in tree.items()}


def _move(stored: str, run: Path) -> tuple[Path, Path] | None:
    """The folder that was moved, before and now: the longest end of the path that exists above the run."""
    if not (path := Path(stored)).is_absolute() or _exists(path):
        return None
    for before in reversed(path.parents):
        for now in run.resolve().parents[:_MOST_LEVELS]:
            if _exists(now / path.relative_to(before)):
                return before, now
    return None


def _exists(path: Path) -> bool:
    """Or lies in an archive, or is a pattern for files in a folder."""
    is_inside_file = any(os.path.isfile(parent) for parent in path.parents)  # noqa: PTH113 (it never raises)
    return os.path.lexists(path) or is_inside_file or (is_pattern(path) and path.parent.is_dir())

"""The registry of tasks. Each is one package, and the rest of Parfocal knows it only by its `TaskSpec`."""

from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from parfocal.core.errors import BadInputError, first_line, suggestion

if TYPE_CHECKING:
    from parfocal.models.metadata import ModelMetadata
    from parfocal.tasks.spec import TaskSpec

BUILT_IN = ("classify", "regress", "recognize", "dino")
"""Each is a package here, with `spec.TASK` and `model.METADATA`."""
DEFAULT_TASK = "classify"
BACKBONE_TASK = "dino"
"""That of a hub model without a head."""
_GROUP = "parfocal.tasks"


@cache
def registered() -> dict[str, EntryPoint]:
    """Ours, and those that installed packages list in the same form, as entry points."""
    ours = {name: EntryPoint(name, f"{__name__}.{name}.spec:TASK", _GROUP) for name in BUILT_IN}
    return ours | {entry.name: entry for entry in entry_points(group=_GROUP)} | ours


def usable_tasks() -> list[str]:
    """Without those whose package is broken, which only a recipe that names them should hear of."""
    names = []
    for name in registered():
        with suppress(BadInputError):
            task_spec(name)
            names.append(name)
    return names


def metadata_class(name: str) -> "type[ModelMetadata]":
    """Ours come without the rest of their task, and so without PyTorch."""
    return import_module(f"{__name__}.{name}.model").METADATA if name in BUILT_IN else task_spec(name).metadata


@cache
def task_spec(name: str) -> "TaskSpec":
    from parfocal.tasks.spec import TaskSpec

    if (entry := registered().get(name)) is None:
        raise BadInputError(
            f"task should be one of {', '.join(registered())}, not {name!r}."
            + (suggestion(name, registered()) or " If a package adds that task, install it.")
        )
    try:
        spec = entry.load()
    except (ImportError, AttributeError) as error:
        raise BadInputError(f"The task {name} cannot be imported from {entry.value}: {first_line(error)}") from error
    if not isinstance(spec, TaskSpec):
        raise BadInputError(f"The task {name} should be a TaskSpec, and {entry.value} is a {type(spec).__name__}.")
    return spec

"""Networks and data sets that a program hands over as objects. A recipe knows them by a name."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from parfocal.core.errors import BadInputError

IN_MEMORY = "in_memory:"

_objects: dict[str, Any] = {}


def is_in_memory(name: object) -> bool:
    return str(name).startswith(IN_MEMORY)


def keep(value: object, kind: type, likeness: bytes) -> str:
    """The name follows from `likeness`, so that another process that has the same object opens the same run."""
    name = IN_MEMORY + re.sub(r"\W", "_", f"{kind.__name__}_{hashlib.sha256(likeness).hexdigest()[:12]}")
    _objects[name] = value
    return name


def kept(name: str) -> Any:
    if name not in _objects:
        raise BadInputError(
            f"{name} was handed over as a Python object, which this process does not have. In Python, make the same "
            "object and call parfocal.provide(it) first. An exported .onnx file needs no object."
        )
    return _objects[name]


def refuse_other_processes(processes: int, names: Iterable[str]) -> None:
    if processes > 1 and (name := next(filter(is_in_memory, names), None)):
        raise BadInputError(
            f"{name} is an object of this process, so execution.processes must be 1. For more, start your script "
            "with torchrun, or name files and package.module:callable."
        )

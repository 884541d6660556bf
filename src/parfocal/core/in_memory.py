"""Networks and data sets that a program hands over as objects. A recipe knows them by a name.

A name is `in_memory:KIND_OUTLINE.ESSENCE.DETAIL…`, of digests, so that another process can find the same object. Two
objects are one to a run if their outline and essence are equal. The details, such as a network's first weights, only
choose between such objects. The first release stored names that end after the outline.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from parfocal.core.errors import BadInputError

IN_MEMORY = "in_memory:"
_DECISIVE_PARTS = 2

_objects: dict[str, Any] = {}
"""In the order in which they were last provided."""


def is_in_memory(name: object) -> bool:
    return str(name).startswith(IN_MEMORY)


def name_for(kind: type, outline: bytes, essence: bytes, *details: bytes) -> str:
    first, *others = (hashlib.sha256(part).hexdigest()[:12] for part in (outline, essence, *details))
    return IN_MEMORY + ".".join([re.sub(r"\W", "_", f"{kind.__name__}_{first}"), *others])


def is_outline(name: str) -> bool:
    return "." not in name


def keep(value: object, name: str) -> str:
    _objects.pop(name, None)
    _objects[name] = value
    return name


def stands_for(name: object, stored: object) -> bool:
    """Whether the object of this name serves a run that has stored that one."""
    if not (is_in_memory(name) and is_in_memory(stored)):
        return False
    decisive = str(stored).split(".")[:_DECISIVE_PARTS]
    return str(name).split(".")[: len(decisive)] == decisive


def kept(name: str) -> Any:
    """Of the objects that can stand for it, the one that is most alike, and of those the latest."""
    if not (found := [one for one in reversed(_objects) if stands_for(one, name)]):
        outline = name.partition(".")[0]
        if any(stands_for(one, outline) for one in _objects):
            raise BadInputError(
                f"{name} was handed over as a Python object, and those provided here differ from it in their settings "
                f"or images. Make the same object and call parfocal.provide(it). If a library's upgrade has changed "
                f"it, call parfocal.provide(it, name={name!r})."
            )
        raise BadInputError(
            f"{name} was handed over as a Python object, which this process does not have. In Python, make the same "
            "object and call parfocal.provide(it) first. An exported .onnx file needs no object."
        )
    return _objects[max(found, key=lambda one: list(map(str.__eq__, one.split("."), name.split("."))))]


def refuse_other_processes(processes: int, names: Iterable[str]) -> None:
    if processes > 1 and (name := next(filter(is_in_memory, names), None)):
        raise BadInputError(
            f"{name} is an object of this process, so execution.processes must be 1. For more, start your script "
            "with torchrun, or name files and package.module:callable."
        )

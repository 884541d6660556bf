"""Users' own code, named as `package.module:callable`."""

import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parfocal.core.errors import BadInputError, first_line, suggestion
from parfocal.core.in_memory import is_in_memory, kept

_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def names_code(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def import_callable(reference: str, key: str) -> Callable[..., Any]:
    """Import what the recipe's `key` names. The working folder is searched last, as under `python -m`."""
    if not names_code(reference):
        raise BadInputError(f"{key}: {reference!r} is not of the form package.module:callable.")
    if is_in_memory(reference):
        return kept(reference)  # type: ignore[no-any-return]
    module_name, _, attributes = reference.partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        found: Any = importlib.import_module(module_name)
    except Exception as error:
        raise BadInputError(
            f"{key}: cannot import {module_name!r} ({type(error).__name__}: {first_line(error)}). "
            "It must be installed, on PYTHONPATH, or in the working folder."
        ) from error
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            raise BadInputError(f"{key}: {module_name} has no {attribute!r}.{suggestion(attribute, dir(found))}")
        found = getattr(found, attribute)
    if not callable(found):
        raise BadInputError(f"{key}: {reference} is a {type(found).__name__}, which cannot be called.")
    return found  # type: ignore[no-any-return]

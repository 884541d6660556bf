"""A recipe as people would write it: without what goes without saying."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from parfocal.config.draft import Draft
from parfocal.config.paths import path_keys
from parfocal.config.recipe import Recipe
from parfocal.config.sections.optimization import Schedule


def shortened(recipe: Recipe, folder: Path) -> dict[str, Any]:
    """The tree of a file in `folder` that loads as this recipe."""
    defaults = Draft({"task": recipe.task}).validated()
    tree = {"version": recipe.version, "task": recipe.task} | differences(recipe, defaults)
    for *sections, name in (key.split(".") for key in path_keys(recipe.task)):
        owner: Any = tree
        for section in sections:
            owner = owner.get(section, {})
        if (
            isinstance(path := owner.get(name), str)
            and Path(path).is_absolute()
            and Path(path).is_relative_to(Path.cwd())
        ):
            owner[name] = Path(os.path.relpath(path, folder.resolve())).as_posix()
    return tree


def differences(section: BaseModel, defaults: BaseModel | None) -> dict[str, Any]:
    """The keys that turn the `defaults` into this section."""
    tree: dict[str, Any] = {}
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        usual = field.get_default(call_default_factory=True) if defaults is None else getattr(defaults, name)
        if value == usual:
            continue
        if isinstance(value, Schedule) and value.windows:
            tree[name] = [{"kind": window.kind} | differences(window, None) for window in value.windows]
        elif isinstance(value, BaseModel):
            tree[name] = differences(value, usual)
        elif isinstance(value, tuple) and any(isinstance(item, BaseModel) for item in value):
            tree[name] = [differences(item, None) for item in value]
        else:
            tree[name] = _whole(section.model_dump(mode="json", include={name})[name])
    return tree


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value

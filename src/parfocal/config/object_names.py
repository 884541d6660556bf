"""The names of Python objects in a recipe that goes on with a stored one."""

from typing import Any

from parfocal.config.recipe import Recipe
from parfocal.core.in_memory import stands_for


def with_stored_names(requested: Recipe, stored: Recipe) -> Recipe:
    """An object that was made again has another name, if only for its first weights."""
    return Recipe.of(_renamed(requested.as_tree(), stored.as_tree()))


def _renamed(value: Any, stored: Any) -> Any:
    if isinstance(value, dict) and isinstance(stored, dict):
        return {key: _renamed(item, stored.get(key)) for key, item in value.items()}
    return stored if stands_for(value, stored) else value

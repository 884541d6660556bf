"""`provide`, and taking Python objects where a recipe has names."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from parfocal.api.network_names import network_name
from parfocal.config.draft import Overrides
from parfocal.core.errors import BadInputError
from parfocal.core.in_memory import IN_MEMORY, is_in_memory, keep
from parfocal.data.readers.objects import keep_dataset


class _Copies:
    """A constructor for the module as it was when it was provided."""

    def __init__(self, module: nn.Module) -> None:
        self.module = copy.deepcopy(module).cpu()

    def __call__(self) -> nn.Module:
        return copy.deepcopy(self.module)


def provide(value: nn.Module | Dataset[Any], *, name: str | None = None) -> str:
    """The name by which a recipe knows this network or data set, in this process.

    Functions that are given such an object call this themselves. Call it to open, in a later process, a run that was
    trained from one. With `name`, the object takes the place of the one that a run has stored under that name.
    """
    if name is not None and not is_in_memory(name):
        raise BadInputError(f"{name!r} is not the name of an object. A run's recipe.yaml has it, as {IN_MEMORY}…")
    if not isinstance(value, nn.Module):
        return keep_dataset(value, name)
    return keep(_Copies(value), name or network_name(value))


def named(overrides: Overrides) -> Overrides:
    """With each object provided, and its name in its place."""
    return with_names(overrides) if isinstance(overrides, Mapping) else overrides


def with_names(value: Any, *, is_data: bool = False) -> Any:
    if isinstance(value, Mapping):
        return {key: with_names(item) for key, item in value.items()}
    is_foreign_data = hasattr(value, "features") and hasattr(value, "__getitem__")  # as Hugging Face's is
    return provide(value) if is_data or is_foreign_data or isinstance(value, nn.Module | Dataset) else value

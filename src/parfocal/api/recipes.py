"""From what a command is given to a `Recipe`. The dialect and the task are chosen here, and nowhere below."""

import os
from collections.abc import Mapping
from typing import Any

from torch.utils.data import Dataset

from parfocal.api.provide import named, with_names
from parfocal.config.draft import Draft, Overrides
from parfocal.config.loader import Source, load_draft
from parfocal.config.recipe import Recipe
from parfocal.config.sections.fields import autos
from parfocal.core.in_memory import is_in_memory, refuse_other_processes
from parfocal.core.messages import log
from parfocal.importers.dialects import find_foreign
from parfocal.importers.importer import import_recipe
from parfocal.models.weights.pretrained import data_defaults, input_config
from parfocal.tasks import BUILT_IN, DEFAULT_TASK, registered, task_spec
from parfocal.training.setup.defaults import CROP_AND_FLIP_KEYS

AnySource = Source | Dataset[Any]


def recipe_from(source: AnySource, overrides: Overrides, *, trust_code: bool, stored_task: str | None = None) -> Recipe:
    """`stored_task` is that of a run that is resumed."""
    source = source if isinstance(source, str | os.PathLike) else with_names(source, is_data=True)
    if not isinstance(source, Mapping) and (foreign := find_foreign(source)) is not None:
        (imported := import_recipe(foreign, named(overrides))).say(foreign.path)
        recipe = imported.recipe
    else:
        recipe = _with_task(load_draft(source, named(overrides), trust_code=trust_code), stored_task)
    refuse_other_processes(recipe.execution.processes, [recipe.model.name, *recipe.data.places])
    if is_in_memory(name := recipe.model.name) and (config := input_config(name)):
        own = {key: value for key, value in data_defaults(config).items() if f"data.{key}" not in CROP_AND_FLIP_KEYS}
        recipe = recipe.changed(data=autos(recipe.data, **own))
    return recipe


def _with_task(draft: Draft, stored_task: str | None) -> Recipe:
    """Where neither `task` nor the default task's section is set, a task may claim the data."""
    if draft.tree.get("task") is not None or DEFAULT_TASK in draft.tree:
        return draft.validated()
    if stored_task is None:
        shared = Draft({key: value for key, value in draft.tree.items() if key not in registered()}, draft.origins)
        recipe, claims = shared.validated(), {name: task_spec(name).claim for name in BUILT_IN}
        for name, claim in claims.items():
            if claim is not None and (reason := claim(recipe)):
                log.info(f"{reason}, so the task is {name}. If that is wrong, add task={DEFAULT_TASK}.")
                stored_task = name
                break
    draft.tree["task"] = stored_task or DEFAULT_TASK
    return draft.validated()

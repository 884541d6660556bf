"""A run's resolved recipe, and the keys in which several differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from markupsafe import Markup

from parfocal.config.draft import Draft
from parfocal.core.io.files import read_text
from parfocal.reports.history import History
from parfocal.reports.html.markup import folded, joined, note, swatch, table, tag

_ABSENT = "not set"


def resolved_recipe(run: History) -> Markup:
    defaults = dict(_flat(Draft({"task": run.recipe.task}).validated().as_tree()))
    requested = dict(_flat(run.record.requested))
    rows = [
        (tag("code", key), tag("code", value))
        for key, value in _flat(run.recipe.as_tree())
        if requested.get(key) != defaults.get(key) and value != defaults.get(key) and key in requested
    ]
    return joined(
        note("The keys that were set. The whole recipe has every default, and what each auto became."),
        table((), rows, "text"),
        folded("The whole recipe", tag("pre", read_text(run.folder.recipe))),
    )


def differing_keys(runs: Sequence[History]) -> dict[str, list[str]]:
    """Each with the value in each run."""
    recipes = [dict(_flat(run.recipe.as_tree())) for run in runs]
    values = {key: [recipe.get(key, _ABSENT) for recipe in recipes] for recipe in recipes for key in recipe}
    return {key: row for key, row in values.items() if len(set(row)) > 1}


def recipe_differences(runs: Sequence[History]) -> Markup:
    if not (keys := differing_keys(runs)):
        return note("The recipes are the same.")
    heading = ["Key", *([swatch(colour), run.name] for colour, run in enumerate(runs))]
    rows = [
        [tag("code", key), *(tag("code", value, class_="grey" if value == _ABSENT else None) for value in row)]
        for key, row in keys.items()
    ]
    return joined(note("Every other key of the resolved recipes is the same."), table(heading, rows, "text"))


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Dotted keys, with their values as an override would write them."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

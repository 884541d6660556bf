"""`convert`."""

import os
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parfocal.config.draft import Overrides
from parfocal.config.formats import to_yaml
from parfocal.config.minimal import shortened
from parfocal.core.errors import BadInputError, similar_path
from parfocal.core.io.files import user_path
from parfocal.core.io.outputs import Output
from parfocal.importers.dialects import find_foreign
from parfocal.importers.importer import import_recipe
from parfocal.importers.ledger import Note


@dataclass(frozen=True)
class ConvertResult:
    system: str
    recipe: dict[str, Any]
    """With every default filled in."""
    notes: list[Note]
    path: Path | None
    text: str = field(repr=False)
    """The short recipe, as YAML."""


def convert(
    file: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> ConvertResult:
    """Translate a recipe of MMPretrain, PLSC, Graphcore's DINO or Jacinto, without its data or weights.

    A file that Parfocal did not write, or that was changed since, is replaced only with `overwrite`.
    """
    if (foreign := find_foreign(file)) is None:
        if not (path := user_path(file)).exists():
            raise BadInputError(f"{file} does not exist.{similar_path(path)}")
        raise BadInputError(f"{file} is no recipe of MMPretrain, PLSC, Graphcore's DINO or Jacinto.")
    target = None if output is None else user_path(output)
    if target is not None:
        if target.suffix.lower() not in (".yaml", ".yml") or target.resolve() == foreign.path.resolve():
            raise BadInputError(f"Cannot write the recipe to {target}: name another file that ends in .yaml.")
        Output(target, "the recipe", overwrite).check()
    imported = import_recipe(foreign, overrides)
    heading = [f"From {':'.join(filter(None, [foreign.path.name, foreign.entry]))}, a recipe of {foreign.system}."]
    heading += [f"{note.key}: {note.reason}" for note in imported.notes if note.status == "approximated"]
    comments = (textwrap.fill(line, 120, initial_indent="# ", subsequent_indent="#   ") for line in heading)
    text = "\n".join(
        [*comments, to_yaml(shortened(imported.recipe, target.parent if target else Path()), compact=True)]
    )
    if target is not None:
        Output(target, "the recipe", overwrite).write_text(text)
    return ConvertResult(imported.system, imported.recipe.as_tree(), imported.notes, target, text)

"""From what the user names (a data folder, a recipe file, a bundled recipe, a run) to a validated recipe."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from parfocal.config.draft import Draft, Overrides
from parfocal.config.formats import RECIPE_SUFFIXES, Document, read_document
from parfocal.config.recipe import Recipe
from parfocal.config.relocation import relocated
from parfocal.config.sections.data import SYNTHETIC
from parfocal.config.task_keys import without_unread_keys
from parfocal.core.errors import BadInputError, similar_path
from parfocal.core.in_memory import is_in_memory
from parfocal.core.io.files import is_pattern, user_path
from parfocal.tasks import DEFAULT_TASK

Source = str | os.PathLike[str] | Mapping[str, Any]

BUNDLED = Path(__file__).parent.parent / "recipes"
RUN_RECORD = "run.json"
RUN_RECIPE = "recipe.yaml"


def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}


def is_run(folder: Path) -> bool:
    return (folder / RUN_RECORD).is_file() and (folder / RUN_RECIPE).is_file()


def read_stored_recipe(run: Path) -> Document:
    """With the paths that have moved along with the run where they are now."""
    document = read_document(run / RUN_RECIPE)
    return replace(document, tree=relocated(document.tree, run))


def load_recipe(source: Source, overrides: Overrides = (), *, trust_code: bool = False) -> Recipe:
    """Read a source with all that it extends, apply the overrides, and validate."""
    return load_draft(source, overrides, trust_code=trust_code).validated()


def load_draft(source: Source, overrides: Overrides = (), *, trust_code: bool = False) -> Draft:
    """It still tells which keys were set."""
    loader = _Loader()
    loader.read_source(source)
    given = loader.draft.override(overrides)
    if loader.run_folder is not None:
        for key, reference in loader.draft.validated().named_code().items():
            if not any(tuple(key.split("."))[: len(override)] == override for override in given):
                refuse_untrusted(reference, key, loader.run_folder, trust_code)
    return loader.draft


def refuse_untrusted(reference: str, key: str, run_folder: Path, trust_code: bool) -> None:
    if not trust_code and not is_in_memory(reference):
        raise BadInputError(
            f"The run {run_folder} names Python code ({key}: {reference}), and importing it would run it. "
            "If you trust the run, add --trust-code."
        )


def run_of(source: Source) -> Path | None:
    """The run folder that this source is, or whose recipe it is."""
    if isinstance(source, Mapping):
        return None
    path = user_path(source)
    folder = path.parent if path.name == RUN_RECIPE else path
    return folder if is_run(folder) else None


def source_name(source: Source) -> str:
    """A short name for runs made from this source."""
    if isinstance(source, Mapping):
        return "run"
    path = user_path(source).resolve()
    return (path.stem if path.is_file() else path.name.rpartition(":")[2]) or "run"


class _Loader:
    def __init__(self) -> None:
        self.draft = Draft()
        self.run_folder: Path | None = None
        """A run that some of the recipe came from, and that may be somebody else's."""

    def read_source(self, source: Source) -> None:
        if isinstance(source, Mapping):
            tree = dict(source)
            self._read_bases(tree.pop("extends", None), Path.cwd(), "extends", ())
            self.draft.merge(tree, Path.cwd(), {})
            return
        text = os.fspath(source)
        path = user_path(text)
        if is_run(path):
            self._read_file(path / RUN_RECIPE, ())
        elif path.is_file() and path.suffix.lower() in RECIPE_SUFFIXES:
            self._read_file(path, ())
        elif text and (path.exists() or text == SYNTHETIC or is_in_memory(text)):
            self.draft.override({"data.train": str(path.absolute()) if path.exists() else text})
        elif is_pattern(path) or any(parent.is_file() for parent in path.parents):  # in an archive
            self.draft.override({"data.train": str(path.absolute())})
        elif text in bundled_recipes():
            self._read_file(bundled_recipes()[text], ())
        else:
            raise BadInputError(f"{text!r} is no folder, file or bundled recipe.{_likely_source(path)}")

    def _read_file(self, path: Path, extending: tuple[Path, ...]) -> None:
        if path.resolve() in [child.resolve() for child in extending]:
            raise BadInputError(f"`extends` goes round in a cycle: {' -> '.join(map(str, (*extending, path)))}.")
        if is_run(path.parent) or is_run(path.resolve().parent):
            self.run_folder = path.parent
        is_stored = path.name == RUN_RECIPE and is_run(path.parent)
        document = read_stored_recipe(path.parent) if is_stored else read_document(path)
        origins = {key: f"{path}:{line}" for key, line in document.lines.items()}
        document.tree.pop("$schema", None)
        place = f"{origins.get(('extends',), path)}: extends"
        self._read_bases(document.tree.pop("extends", None), path.parent, place, (*extending, path))
        tree = document.tree
        if is_stored:
            tree = without_unread_keys(tree, str(tree.get("task", DEFAULT_TASK)))
        self.draft.merge(tree, path.parent, origins)

    def _read_bases(self, bases: object, folder: Path, place: str, extending: tuple[Path, ...]) -> None:
        for base in [] if bases is None else bases if isinstance(bases, list | tuple) else [bases]:
            if not isinstance(base, str | os.PathLike):
                raise BadInputError(f"{place} should be a path, a bundled recipe's name, or a list of them.")
            path = folder / user_path(base)
            if is_run(path):
                path /= RUN_RECIPE
            elif not path.is_file():
                if base not in bundled_recipes():
                    raise BadInputError(f"{place}: {path} is no file or bundled recipe.{_likely_source(path)}")
                path = bundled_recipes()[str(base)]
            self._read_file(path, extending)


def _likely_source(path: Path) -> str:
    return similar_path(path, bundled_recipes()) or f" The bundled recipes are: {', '.join(bundled_recipes())}."

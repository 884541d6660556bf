"""Resolving a config with its bases, as MMEngine does. The file is read, and never run."""

import ast
import importlib.util
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parfocal.config.formats import DEEPEST, RECIPE_SUFFIXES, read_document, read_recipe_text
from parfocal.core.errors import BadInputError, first_line, some_of
from parfocal.importers.expressions import COPY_MODULE, DEEPCOPY, Evaluator, UnsupportedError

_BASE, _DELETE = "_base_", "_delete_"
_FILE_FACT = re.compile(r"\{\{\s*file(Dirname|Basename|BasenameNoExtension|Extname)\s*\}\}")
_FROM_ENVIRONMENT = re.compile(r"\{\{\s*\$(\w+)\s*:\s*([^\s}]*)\s*\}\}")
_STEPS_PER_FILE = 2000
_FAULTS = (
    UnsupportedError,
    AttributeError,
    TypeError,
    ValueError,
    LookupError,
    ArithmeticError,
    RecursionError,
    MemoryError,
    RuntimeError,
)


def resolve_config(path: Path, configs: Path | None = None) -> dict[str, Any]:
    """`configs` is where to look for bases that are not beside the file, before an installed `mmpretrain`."""
    return _Resolver(configs).resolve(path, ())


class _Resolver:
    def __init__(self, configs: Path | None) -> None:
        self._configs, self._evaluator = configs, Evaluator()

    def resolve(self, path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
        evaluator = self._evaluator
        statements, own = ([], read_document(path).tree) if path.suffix in RECIPE_SUFFIXES else (_parse(path), {})
        declaring = [one for one in statements if isinstance(one, ast.Assign) and ast.unparse(one.targets[0]) == _BASE]
        line = declaring[-1].lineno if declaring else 1
        try:
            evaluator.names, evaluator.line = {}, line
            evaluator.charge(_STEPS_PER_FILE)
            named = evaluator.value(declaring[-1].value) if declaring else own.pop(_BASE, [])
            bases: dict[str, Any] = {}
            for name in [named] if isinstance(named, str) else named:
                evaluator.line = line
                found = self.resolve(self._find(name, (*children, path)), (*children, path))
                if twice := sorted(bases.keys() & found.keys()):
                    evaluator.line = line
                    raise UnsupportedError(f"two bases define {some_of(twice)}")
                bases |= found
            evaluator.names = names = {_BASE: bases}
            for statement in (statement for statement in statements if statement not in declaring):
                self._run(statement)
            hidden = [
                name
                for name, value in names.items()
                if name == _BASE or name.startswith("__") or value is COPY_MODULE or value is DEEPCOPY
            ]
            own |= evaluator.copied({name: value for name, value in names.items() if name not in hidden}, settle=True)
            return _merged(evaluator.copied(bases, settle=True), own, "")
        except _FAULTS as error:
            cause = f"there is no {error}" if isinstance(error, KeyError) else first_line(error)
            cause = "division by zero" if isinstance(error, ZeroDivisionError) else cause
            raise BadInputError(f"{path}:{evaluator.line}: {cause}.") from error

    def _run(self, statement: ast.stmt) -> None:
        evaluator = self._evaluator
        evaluator.line = statement.lineno
        match statement:
            case ast.Assign(targets=targets, value=node):
                value = evaluator.value(node)
                for target in targets:
                    evaluator.assign(target, value)
            case ast.AugAssign(target=target, op=kind, value=node):
                before = evaluator.value(target)
                after = evaluator.value(ast.copy_location(ast.BinOp(target, kind, node), statement))
                if isinstance(before, list):  # in place, so that its other names see it
                    before[:] = after
                else:
                    evaluator.assign(target, after)
            case ast.Delete(targets=targets):
                for target in targets:
                    is_item = isinstance(target, ast.Attribute | ast.Subscript)
                    holder, key = evaluator.place(target) if is_item else (evaluator.names, ast.unparse(target))  # type: ignore[arg-type]
                    del holder[key]
            case ast.Expr(value=node):
                evaluator.value(node)
            case ast.Import(names=[ast.alias(name="copy", asname=name)]):
                evaluator.names[name or "copy"] = COPY_MODULE
            case ast.ImportFrom(module="copy", names=[ast.alias(name="deepcopy", asname=name)]):
                evaluator.names[name or "deepcopy"] = DEEPCOPY
            case _:
                raise UnsupportedError(
                    f"`{ast.unparse(statement).splitlines()[0][:60]}` is beyond what a config may hold. Parfocal does "
                    "not run it, and reads only assignments, expressions and `import copy`"
                )

    def _find(self, name: str, chain: tuple[Path, ...]) -> Path:
        package, _, relative = name.rpartition("::")
        if package not in ("", "mmpretrain", "mmcls"):
            raise UnsupportedError(f"the base {name} is one of {package}, which Parfocal does not read")
        inside = re.sub(r"^(\.\.?/)+", "", relative)
        places = [] if package else [chain[-1].parent / relative]
        found = next((place for place in (*places, *self._elsewhere(inside)) if place.is_file()), None)
        if found is None:
            raise UnsupportedError(
                f"the base {name} is not beside the file. Install mmpretrain (pip install --no-deps mmpretrain), or "
                "name its configs folder with import.configs=FOLDER"
            )
        if found.suffix not in (".py", *RECIPE_SUFFIXES):
            raise UnsupportedError(f"the base {name} is no .py, .json or .yaml file")
        if found.resolve() in [child.resolve() for child in chain]:
            raise UnsupportedError(f"_base_ goes round in a cycle: {' -> '.join(one.name for one in (*chain, found))}")
        if len(chain) > DEEPEST:
            raise UnsupportedError(f"its bases are more than {DEEPEST} deep")
        return found

    def _elsewhere(self, relative: str) -> Iterator[Path]:
        spec = importlib.util.find_spec("mmpretrain")  # which imports nothing
        installed = (spec.submodule_search_locations or ()) if spec else ()
        for folder in (*filter(None, [self._configs]), *map(Path, installed)):
            for root in (folder / ".mim/configs", folder / "mmpretrain/.mim/configs", folder / "configs", folder):
                yield root / relative
                if root.is_dir() and "/" not in relative:  # it was beside the file, in some model's folder
                    yield from sorted(family / relative for family in root.iterdir())


def _parse(path: Path) -> list[ast.stmt]:
    facts = {
        "Dirname": path.parent.as_posix(),
        "Basename": path.name,
        "BasenameNoExtension": path.stem,
        "Extname": path.suffix,
    }
    text = _FILE_FACT.sub(lambda found: facts[found[1]], read_recipe_text(path))

    def from_environment(found: re.Match[str]) -> str:
        if not (value := os.environ.get(found[1], found[2])):
            raise BadInputError(f"{path}:{text.count(chr(10), 0, found.start()) + 1}: set the variable {found[1]}.")
        return value

    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(_FROM_ENVIRONMENT.sub(from_environment, text)).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        problem = getattr(error, "msg", "it is nested too deeply")
        raise BadInputError(f"{path}:{getattr(error, 'lineno', None) or 1}: not valid Python: {problem}.") from error


def _merged(base: dict[str, Any], child: dict[str, Any], prefix: str) -> dict[str, Any]:
    for key, value in child.items():
        if isinstance(value, dict) and key in base and not value.pop(_DELETE, False):
            if not isinstance(base[key], dict):
                raise UnsupportedError(f"{prefix}{key} is no dict in the base. To replace it, add _delete_=True")
            value = _merged(base[key], value, f"{prefix}{key}.")
        base[key] = value
    return base

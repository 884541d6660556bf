"""Name patterns: shell-style wildcards over dotted names. A pattern that names a module covers all inside it."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from parfocal.core.errors import BadInputError, some_of, suggestion


def lineage(name: str) -> list[str]:
    """`a.b.c` gives `a`, `a.b` and `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def is_inside(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(module + ".")


def select(patterns: Iterable[str], names: Sequence[str], key: str) -> set[str]:
    """The names that the patterns cover. A pattern that covers nothing is an error in the recipe's `key`."""
    selected: set[str] = set()
    for pattern in patterns:
        covered = {name for name in names if any(fnmatchcase(part, pattern) for part in lineage(name))}
        if not covered:
            raise BadInputError(f"{key}: the pattern {pattern!r} matches nothing.{_hint(pattern, names)}")
        selected |= covered
    return selected


def outermost(names: Iterable[str]) -> set[str]:
    """The names that lie inside none of the others."""
    given = set(names)
    return {name for name in given if given.isdisjoint(lineage(name)[:-1])}


def _hint(pattern: str, names: Sequence[str]) -> str:
    if any(fnmatchcase(name, f"*.{pattern}") for name in names):
        return f" Did you mean '*.{pattern}'?"
    known = dict.fromkeys(part for name in names for part in lineage(name))
    roots = [name for name in known if name and "." not in name]
    return f"{suggestion(pattern, known)} Names start with: {some_of(roots, 12)}."

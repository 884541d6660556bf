"""Validation errors in plain words: the place, the key, what was expected and the likely fix."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from parfocal.config.formats import Key
from parfocal.config.recipe import RECIPE_VERSION, Recipe, recipe_class, whole_schema
from parfocal.config.sections.fields import Section
from parfocal.core.errors import suggestion
from parfocal.tasks import registered

_WRONG_KIND = ("_type", "_parsing", "literal_error")
_PLAIN_WORDS = {
    "a valid integer": "a whole number",
    "a valid number": "a number",
    "a valid string": "text",
    "a valid boolean": "true or false",
    "a valid tuple": "a list",
    "a valid dictionary": "a mapping of keys to values",
}


def section_of(annotation: Any) -> type[Section] | None:
    """The section that a field holds, alone or in a list."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_of, get_args(annotation))), None)


def owner_of(key: Key) -> str | None:
    """The task in whose section it lies."""
    return key[0] if key and key[0] in registered() else None


def section_at(key: Key) -> type[Section] | None:
    section: type[Section] | None = recipe_class(task) if (task := owner_of(key)) else Recipe
    for name in (name for name in key if not name.isdecimal()):
        field = section.model_fields.get(name) if section else None
        section = section_of(field.annotation) if field else None
    return section


def all_keys(section: type[Section] | None = None, prefix: str = "") -> Iterator[str]:
    for name, field in (section or whole_schema()).model_fields.items():
        yield prefix + name
        if inner := section_of(field.annotation):
            yield from all_keys(inner, f"{prefix}{name}.")


def explain(error: ValidationError, tree: Mapping[str, Any], origins: Mapping[Key, str]) -> str:
    """One line for each wrong key. pydantic reports each alternative of a union, so those are put together."""
    by_key: dict[Key, list[ErrorDetails]] = {}
    for detail in error.errors():
        by_key.setdefault(_key_of(detail), []).append(detail)
    lines = []
    for key, details in by_key.items():
        if all(detail["type"] == "too_short" for detail in details) and any(k[: len(key)] == key != k for k in by_key):
            continue  # the list is short only because its items are wrong
        place = next((origins[key[:depth]] for depth in range(len(key), 0, -1) if key[:depth] in origins), None)
        lines.append((f"{place}: " if place else "") + _describe(key, details, tree))
    return "\n".join(lines)


def _key_of(detail: ErrorDetails) -> Key:
    """The recipe key in pydantic's location, which also holds the names of union members."""
    key: list[str] = []
    for part in map(str, detail["loc"]):
        if (section := section_at(tuple(key))) is None:
            break
        if (
            part in section.model_fields
            or (not key and part in registered())
            or part.isdecimal()
            or detail["type"] == "extra_forbidden"
        ):
            key.append(part)
    return tuple(key)


def _describe(key: Key, details: list[ErrorDetails], tree: Mapping[str, Any]) -> str:
    dotted, first = ".".join(key), details[0]
    if first["type"] == "extra_forbidden":
        return f"unknown key {dotted!r}.{_likely_key(key, first['input'])}"
    if first["type"] == "missing" and len(first["loc"]) == len(key):
        return f"{dotted} is required."
    if key == ("version",) and first["type"] == "less_than_equal":
        return f"the recipe has version {tree['version']}; this release reads up to {RECIPE_VERSION}. Upgrade Parfocal."
    # An alternative of the right kind that failed a check says more than those of the wrong kind.
    telling = [detail for detail in details if not detail["type"].endswith(_WRONG_KIND)] or details
    value = telling[0]["input"]
    if telling[0]["type"] == "value_error":
        choices = [choice for detail in details for choice in _choices(detail)]
        reason = str(telling[0]["ctx"]["error"]) + (f", or one of {', '.join(choices)}" if choices else "")
        subject = dotted if isinstance(value, dict) else f"{dotted} cannot be {_shown(value)}"
        return f"{subject}{': ' if subject else ''}{reason}.{suggestion(str(value), choices)}"
    expected = " or ".join(dict.fromkeys(_expectation(detail) for detail in telling))
    choices = [choice for detail in telling for choice in _choices(detail)]
    return f"{dotted} should be {expected}, not {_shown(value)}.{suggestion(str(value), choices)}"


def _expectation(detail: ErrorDetails) -> str:
    if detail["type"] in ("missing", "too_short", "too_long"):
        return "a longer list" if detail["type"] != "too_long" else "a shorter list"
    if detail["type"] == "string_too_short":
        return "some text"
    text = re.sub(r"^Input should be |, (unable to|got a) .*| or instance of .*", "", detail["msg"])
    return _PLAIN_WORDS.get(text, text)


def _choices(detail: ErrorDetails) -> list[str]:
    return re.findall(r"'(.*?)'", detail["ctx"]["expected"]) if detail["type"] == "literal_error" else []


def _shown(value: Any) -> str:
    text = "empty" if value is None else str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def _likely_key(key: Key, value: Any) -> str:
    prefix = "".join(f"{name}." for name in key[:-1])
    section = section_at(key[:-1]) if key[:-1] else whole_schema()
    siblings = list(section.model_fields) if section else []
    if "." in key[-1] and prefix + key[-1] in all_keys():
        return f" In a file, nest it: {key[-1].replace('.', ': {')}: ...{'}' * key[-1].count('.')}."
    elsewhere = [known for known in all_keys() if known.rpartition(".")[2] == key[-1].lower().replace("-", "_")]
    if 0 < len(elsewhere) <= 2:
        return f" Did you mean {' or '.join(map(repr, elsewhere))}?"
    if close := suggestion(key[-1], siblings):
        return close.replace("'", f"'{prefix}", 1)
    return f" The keys here are: {', '.join(siblings)}."


def flat_keys(recipe: Recipe) -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value."""

    def within(tree: dict[str, Any], key: Key) -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            if isinstance(value, dict) and section_at((*key, name)):
                yield from within(value, (*key, name))
            else:
                yield ".".join((*key, name)), value

    return within(recipe.as_tree(), ())

"""Write docs/recipe-reference.md from the recipe's schema. `make docs` runs this, and a test checks the result."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from parfocal.config.recipe import Recipe, whole_schema
from parfocal.config.sections.fields import Section
from parfocal.config.sections.optimization import Curve, WeightDecaySchedule, Window
from parfocal.config.validation import section_of

PAGE = Path(__file__).parents[1] / "docs" / "recipe-reference.md"
INTRODUCTION = """# Recipe reference

Every key, with its default. `make docs` writes this page from the schema. [Recipes](recipes.md) explains durations,
patterns and overrides. `N` stands for a place in a list.
"""
TABLE_HEAD = ["", "| Key | Default | Meaning |", "|---|---|---|"]


def rows(section: type[Section], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        is_inherited = name not in section.__annotations__
        if is_inherited and (section is WeightDecaySchedule or (section is Window and name in Curve.model_fields)):
            continue
        inner = section_of(field.annotation)
        if inner is not field.annotation:
            yield f"| `{prefix}{name}` | {default_of(field, inner)} | {' '.join((field.description or '').split())} |"
        if inner is not None and prefix:
            yield from rows(inner, f"{prefix}{name}." if inner is field.annotation else f"{prefix}{name}.N.")


def default_of(field: FieldInfo, inner: type[Section] | None) -> str:
    if field.is_required():
        return "required"
    value = to_jsonable_python(field.get_default(call_default_factory=True))
    value = value[0]["name"] if inner is not None and value else value
    if isinstance(value, list):
        value = [round(item, 3) for item in value]
    return f"`{value if isinstance(value, str) and value else json.dumps(value)}`"


def page() -> str:
    lines = [INTRODUCTION.rstrip(), *TABLE_HEAD, *rows(Recipe, "")]
    for name, field in whole_schema().model_fields.items():
        if (section := section_of(field.annotation)) is not None:
            lines += ["", f"## `{name}`", *TABLE_HEAD, *rows(section, f"{name}.")]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

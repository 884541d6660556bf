"""The JSON Schema of a recipe file, for editors."""

from typing import Any

from parfocal.config.recipe import whole_schema
from parfocal.config.validation import all_keys, section_at

_TEXT = {"type": "string"}


def recipe_json_schema() -> dict[str, Any]:
    """pydantic's schema, widened by what a file may hold besides: `extends` and the short forms."""
    schema = whole_schema().model_json_schema()
    schema["properties"]["$schema"] = _TEXT
    schema["properties"]["extends"] = {
        "description": "Recipes to start from: paths, or names of bundled recipes.",
        "type": "array",
        "items": _TEXT,
    }
    schema = _allow_lone_items(schema)
    sections = filter(None, (section_at(tuple(key.split("."))) for key in all_keys()))
    for name, forms in {one.__name__: one.SHORT_FORMS for one in sections if one.SHORT_FORMS}.items():
        schema["$defs"][name] = {"anyOf": [schema["$defs"][name], *forms]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _allow_lone_items(node: Any) -> Any:
    if isinstance(node, list):
        return [_allow_lone_items(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _allow_lone_items(value) for key, value in node.items()}
    if node.get("type") == "array" and "items" in node:
        notes = {key: node.pop(key) for key in ("description", "default", "title") if key in node}
        return {**notes, "anyOf": [node, node["items"]]}
    return node

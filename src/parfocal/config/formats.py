"""YAML, JSON and TOML text to plain trees, remembering the line of each key."""

import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, time
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.files import read_text

Key = tuple[str, ...]
RECIPE_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
MOST_VALUES = 200_000
"""With aliases expanded: a few nested aliases could otherwise fill the memory."""
DEEPEST = 32
LARGEST_FILE = 4 << 20
_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)
_BEFORE_VALUE = re.compile(r'^[ \xa0]*(-\xa0)?([\w."-]+(:\xa0+|[ \xa0]*=[ \xa0]*))?', re.MULTILINE)


@dataclass(frozen=True)
class Document:
    tree: dict[str, Any]
    lines: dict[Key, int]


def read_recipe_text(path: Path) -> str:
    if path.is_file() and path.stat().st_size > LARGEST_FILE:
        raise BadInputError(f"{path} is no recipe: it is larger than {LARGEST_FILE >> 20} MB.")
    return read_text(path)


def read_document(path: Path, repeated: list[Key] | None = None) -> Document:
    """With a list for them, YAML keys may be `repeated`, and the last wins, as in the parsers of other systems."""
    text = _as_if_typed(read_recipe_text(path))
    try:
        if path.suffix.lower() in (".json", ".toml"):
            is_json = path.suffix.lower() == ".json"
            tree = _plain(json.loads(text, object_pairs_hook=_unique_keys) if is_json else tomllib.loads(text))
            lines = dict(_searched_lines(tree, text, (), 0))
        else:
            tree, lines = _yaml_with_lines(text, repeated)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or first_line(error)
        fix = " Indent with spaces, not tabs." if "'\\t'" in problem else _likely_fix(problem)
        raise BadInputError(f"{path}{f':{mark.line + 1}' if mark else ''}: not valid YAML: {problem}.{fix}") from error
    except json.JSONDecodeError as error:
        fix = _likely_fix(error.msg) or " JSON has no comments, and no comma after the last item."
        raise BadInputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}.{fix}") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise BadInputError(f"{path}: cannot be read: {first_line(error)}.{_likely_fix(str(error))}") from error
    if not isinstance(tree, dict | None):
        raise BadInputError(f"{path}: a recipe is a mapping of keys to values, such as `train: {{epochs: 5}}`.")
    return Document(tree or {}, lines)


def _as_if_typed(text: str) -> str:
    """Without what copying from a web page brings along: a code fence, and no-break spaces around a key."""
    return _BEFORE_VALUE.sub(lambda found: found[0].replace("\xa0", " "), _FENCE.sub("", text))


def _likely_fix(problem: str) -> str:
    return " Inside double quotes, write a path with / and not with \\." if "escape" in problem.lower() else ""


def parse_value(text: str) -> Any:
    """The YAML value of an override. Text that is no YAML, such as the pattern `*.bias`, stays text."""
    bracketed = text.lstrip().startswith(("[", "{"))
    try:
        value, _ = _yaml_with_lines(text)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        if bracketed:
            problem = getattr(error, "problem", None) or first_line(error)
            raise ValueError(f"not valid YAML ({problem}); put quotes around items that start with *") from error
        return text
    return value


def to_yaml(tree: dict[str, Any], *, compact: bool = False) -> str:
    """`compact` puts each mapping of plain values on one line."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = None if compact else False
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    yaml.representer.add_representer(_Inline, _represent_inline)
    yaml.representer.add_representer(_Escaped, _represent_escaped)
    text = StringIO()
    yaml.dump(_styled(tree), text)
    return text.getvalue()


class _Inline(list[Any]):
    """A list of scalars, written on one line."""


def _represent_inline(representer: Any, items: _Inline) -> Any:
    return representer.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)


class _Escaped(str):
    """Text that ruamel reads back only from double quotes: it has a Unicode line break, or starts with `:` or `?`."""


def _represent_escaped(representer: Any, text: _Escaped) -> Any:
    return representer.represent_scalar("tag:yaml.org,2002:str", str(text), style='"')


def _styled(value: Any) -> Any:
    if isinstance(value, dict):
        return {_styled(key): _styled(item) for key, item in value.items()}
    if isinstance(value, list):
        items = [_styled(item) for item in value]
        return items if any(isinstance(item, dict | list) for item in value) else _Inline(items)
    return _Escaped(value) if isinstance(value, str) and re.search(r"^[:?]|[\x85\u2028\u2029]", value) else value


def _yaml_with_lines(text: str, repeated: list[Key] | None = None) -> tuple[Any, dict[Key, int]]:
    lines: dict[Key, int] = {}
    root = YAML(typ="safe", pure=True).compose(text)
    for count, (key, line) in enumerate(_node_lines(root, (), repeated)):
        if count > MOST_VALUES:
            raise ValueError(f"it holds more than {MOST_VALUES:,} values once its aliases are expanded")
        lines[key] = line
    return None if root is None else _plain(YAML(typ="safe", pure=True).constructor.construct_document(root)), lines


def _node_lines(node: Node | None, key: Key, repeated: list[Key] | None) -> Iterator[tuple[Key, int]]:
    _check_depth(len(key))
    if isinstance(node, MappingNode):
        if repeated is not None:
            last = {str(pair[0].value): pair for pair in node.value}
            repeated += [(*key, str(pair[0].value)) for pair in node.value if last[str(pair[0].value)] is not pair]
            node.value = list(last.values())
        children = [(str(name.value), name, value) for name, value in node.value]
    elif isinstance(node, SequenceNode):
        children = [(str(place), item, item) for place, item in enumerate(node.value)]
    else:
        return
    for name, marked, value in children:
        yield (*key, name), marked.start_mark.line + 1
        yield from _node_lines(value, (*key, name), repeated)


def _searched_lines(tree: Any, text: str, key: Key, start: int) -> Iterator[tuple[Key, int]]:
    """The JSON and TOML parsers keep no positions, so look for each key after its parent."""
    for name, value in tree.items() if isinstance(tree, dict) else ():
        if found := re.compile(rf"(?<![\w-]){re.escape(name)}[\"']?\s*[:=.\]]").search(text, start):
            yield (*key, name), text.count("\n", 0, found.start()) + 1
            yield from _searched_lines(value, text, (*key, name), found.end())


def _plain(value: Any, depth: int = 0) -> Any:
    """Keys and dates as text: a class may be called 3, and a folder 2024-05-01."""
    _check_depth(depth)
    if isinstance(value, dict):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, depth + 1) for item in value]
    return value.isoformat() if isinstance(value, date | time) else value


def _check_depth(depth: int) -> None:
    if depth > DEEPEST:
        raise ValueError(f"it is nested more than {DEEPEST} levels deep")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping

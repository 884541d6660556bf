"""Nested JSON and XML as flat records. The exports of labelling tools give just an image and its label."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from parfocal.core.errors import BadInputError, first_line
from parfocal.data.decode.decoder import has_image_suffix

Record = dict[str, Any]
_DEEPEST = 16


def records_in(document: Any) -> list[Any]:
    """From a whole JSON file: an array of records, COCO's tables, or a mapping between images and labels."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    if all(isinstance(document.get(key), list) for key in ("images", "annotations", "categories")):
        return _coco(document)
    if isinstance(labels := document.get("labels"), dict) and isinstance(names := document.get("classes"), list):
        numbered = dict(enumerate(names))  # FiftyOne's
        return [
            {"image": key, "label": numbered.get(one, one) if type(one) is int else one} for key, one in labels.items()
        ]
    values = list(document.values())
    if len(tables := [one for one in values if isinstance(one, list) and one and isinstance(one[0], dict)]) == 1:
        return tables[0]
    if values and all(isinstance(one, dict) for one in values):
        return [{"key": key} | one for key, one in document.items()]
    if all(isinstance(one, list) for one in values) and not any(map(has_image_suffix, document)):
        return [{"image": image, "label": key} for key, images in document.items() for image in images]
    return [{"image": key, "label": one} for key, one in document.items()]


def flat(record: Record) -> Record:
    """By dotted keys. Where the way leads through a list, the values are collected in one."""
    found = flattened(record)
    if "annotations" in record and "data" in record:  # Label Studio's. Its predictions and drafts are no labels
        annotations = record["annotations"] if isinstance(record["annotations"], list) else []
        done = [one for one in annotations if isinstance(one, dict) and not one.get("was_cancelled")]
        results = flattened({"": done[-1:]}).items()
        labels = _leaves(
            value for key, value in results if re.search(r"\.value\.(choices|taxonomy|\w*labels|rating|number)$", key)
        )
        return {key.removeprefix("data."): one for key, one in found.items() if key.startswith("data.")} | {
            "label": labels
        }
    if "data_row.external_id" in found:  # Labelbox's
        labels = _leaves(value for key, value in found.items() if re.search(r"_answers?\.name$", key))
        return {"image": found["data_row.external_id"], "label": labels}
    return found


def flattened(record: Record) -> Record:
    found: Record = {}

    def visit(key: str, value: Any, is_listed: bool, depth: int) -> None:
        if depth > _DEEPEST:
            return
        if isinstance(value, dict):
            for name, item in value.items():
                visit(f"{key}.{name}" if depth else str(name), item, is_listed, depth + 1)
        elif isinstance(value, list):
            if not value:
                found.setdefault(key, [])
            for item in value:
                visit(key, item, True, depth + 1)
        elif is_listed and isinstance(found.setdefault(key, []), list):
            found[key].append(value)
        else:
            found[key] = value

    visit("", record, False, 0)
    return found


def cvat_records(path: Path) -> list[Record]:
    """CVAT's tags. Expat refuses the entities that would fill the memory, and reads no other file."""
    try:
        images = ElementTree.parse(path).getroot().iter("image")
        return [{"image": one.get("name"), "label": [tag.get("label") for tag in one.iter("tag")]} for one in images]
    except (ElementTree.ParseError, OSError, ValueError) as error:
        raise BadInputError(f"{path} cannot be read as XML: {first_line(error)}.") from error


def _coco(document: Record) -> list[Record]:
    """An image has the categories of its annotations."""
    names = {one["id"]: one["name"] for one in document["categories"]}
    labels: dict[object, dict[object, None]] = {}
    for one in document["annotations"]:
        labels.setdefault(one["image_id"], {})[names[one["category_id"]]] = None
    return [{"image": one["file_name"], "label": list(labels.get(one["id"], ()))} for one in document["images"]]


def _leaves(values: Iterable[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list) else [value])]

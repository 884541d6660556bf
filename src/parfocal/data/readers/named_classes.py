"""`data.classes`: names for labels that are numbers, or folders."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

from parfocal.config.sections.data import Data
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.io.files import read_text
from parfocal.data.class_names import is_number, sorted_classes
from parfocal.data.dataset import Dataset, Numbers
from parfocal.data.stores import Files


def class_names(data: Data) -> tuple[str, ...]:
    names = data.classes or ()
    if isinstance(names, str):
        text = read_text(path := Path(names), data.encoding)
        lines = _of_mmengine(text, path) if path.suffix.lower() == ".json" else text.strip().splitlines()
        names = tuple(line.strip() for line in lines)
    if not all(names) or (data.classes and not names):
        raise BadInputError(f"data.classes: {data.classes} has a blank where a name should be.")
    if twice := sorted(name for name, count in Counter(names).items() if count > 1):
        raise BadInputError(f"data.classes names {some_of(twice)} twice. Give each class a name of its own.")
    return names


def with_class_names(images: Dataset, data: Data, *, is_table: bool, needs_labels: bool) -> Dataset:
    if not (names := class_names(data)) or isinstance(images.classes, Numbers) or not any(images.classes):
        return images
    labels = list(images.classes)
    are_numbers, are_folders = all(map(is_number, labels)), not is_table and isinstance(images.store, Files)
    if {*labels} <= {*names} and not (is_table and are_numbers):
        return images
    if not is_table and len(labels) == len(names):
        in_order = sorted(labels) if data.folder_order == "text" else sorted_classes(labels)
        place_of = {label: place for place, label in enumerate(in_order)}
        places = [place_of[label] for label in labels]
    elif are_numbers and int(labels[-1]) < len(names) and (not are_folders or _count_from_0(labels, data, len(names))):
        places = list(map(int, labels))
    elif not needs_labels:
        return images
    else:
        remedy = "Each class needs a folder with an image." if are_folders else "Numbers count from 0."
        raise BadInputError(
            f"data.classes has {len(names)} names, which do not fit the {len(labels)} labels of {images.origin}: "
            f"{some_of(labels[::-1] if are_numbers else labels)}. {remedy} Correct that, or set data.classes=null."
        )
    return replace(images, classes=[names[place] for place in places]).relabelled(names, "data.classes")


def _count_from_0(folders: list[str], data: Data, classes: int) -> bool:
    """Whether some of the numbered folders tell their places. Those from 1 may lack the first class, or the last."""
    return int(folders[0]) == 0 and (data.folder_order == "numbers" or classes <= 10)


def _of_mmengine(text: str, path: Path) -> list[str]:
    """The classes that head one of its lists of images."""
    try:
        about = json.loads(text)["metainfo"]
        named = about.get("classes") or [
            one["category_name"] for one in sorted(about["categories"], key=lambda one: one["id"])
        ]
        return list(map(str, named))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadInputError(
            f"data.classes: {path} has no metainfo with classes. Name them, or set it to null."
        ) from error

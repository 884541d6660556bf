"""The order of class names, and names that are probably one class."""

import unicodedata
from collections.abc import Callable, Iterable

from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log


def is_number(name: str) -> bool:
    return name.isascii() and name.isdecimal()


def sorted_classes(names: Iterable[str]) -> tuple[str, ...]:
    """As numbers if they all are, else as text."""
    classes = sorted(set(names))
    if all(map(is_number, classes)):
        classes.sort(key=lambda name: (len(digits := name.lstrip("0")), digits))
    return tuple(classes)


def warn_of_lookalikes(origin: str, classes: Iterable[str]) -> None:
    if groups := spellings_alike(classes, _essence):
        log.warning(
            f"These labels of {origin} differ only by case, spacing, Unicode form or leading zeros, and are separate "
            f"classes: {some_of(groups)}. If they mean the same, spell them alike."
        )


def spellings_alike(names: Iterable[str], key: Callable[[str], str]) -> list[str]:
    """Each group of names with one key, written so that the difference shows."""
    first: dict[str, str] = {}
    groups: dict[str, list[str]] = {}
    for name in names:
        if (earlier := first.setdefault(key(name), name)) != name:
            groups.setdefault(earlier, [earlier]).append(name)
    return [" / ".join(map(ascii, group)) for group in groups.values()]


def _essence(name: str) -> str:
    if not name.isascii():
        name = "".join(char for char in unicodedata.normalize("NFKC", name) if unicodedata.category(char) != "Cf")
    name = "".join(name.casefold().replace("_", " ").split())
    return name.lstrip("0") if is_number(name) else name


def label_outside(place: str, label: object, class_count: int) -> BadInputError:
    return BadInputError(
        f"{place}: the label {label} is not one of the {class_count:,} classes, which count from 0. "
        "Correct it, or set recognize.classes."
    )


def folder_class(path: str, depth: int | None) -> str:
    """The class that the first `depth` folders of a relative path name, or all of them."""
    return class_name("/".join(path.split("/")[:-1][:depth]))


def class_name(text: str) -> str:
    """One spelling for accents, which macOS stores decomposed; and valid text whatever the file system holds."""
    return unicodedata.normalize("NFC", text.encode(errors="surrogateescape").decode(errors="backslashreplace"))

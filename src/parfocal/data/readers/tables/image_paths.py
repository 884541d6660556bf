"""From a path as a list or a table writes it to the file as it is really spelled."""

import os
import re
import unicodedata
from itertools import islice
from pathlib import Path

from parfocal.core.errors import BadInputError, some_of
from parfocal.data.decode.decoder import IMAGE_SUFFIXES, has_image_suffix

_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(IMAGE_SUFFIXES))
END_OF_PATH = re.compile(rf"(?:{_SUFFIX})[\"']?(?=\s)", re.IGNORECASE)
_NUMBER = re.compile(r"([0-9]+)(?:\.0+)?")
_MOST_FOLDERS_SEARCHED = 50


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def looks_like_image(text: str) -> bool:
    return has_image_suffix(unquoted(text.strip()))


class ImageFinder:
    """One listing for each folder is far quicker than asking for each file."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[str, frozenset[str]] = {}
        self._loose_listings: dict[str, dict[str, tuple[str, ...]]] = {}

    def matches(self, written: str) -> tuple[str, ...]:
        """The file of this very name. Without one, the images that have it but for case, extension or leading zeros."""
        folder, slash, name = written.rpartition("/")
        if name in self._listing(folder + slash):
            return (written,)
        plain = unquoted(written.strip())
        forms = (unicodedata.normalize(form, plain.replace("\\", "/")) for form in ("NFC", "NFD"))
        spellings = [(plain, *_split(plain))] if plain.isascii() and "\\" not in plain else None
        spellings = spellings or [(one, *_split(one)) for one in (plain, plain.replace("\\", "/"), *forms)]
        for spelling, folder, name in spellings:
            if name in self._listing(folder):
                return (spelling,)
        for _, folder, name in spellings:
            if found := self._loose_listing(folder).get(_loose(name)):
                exact = [one for one in found if one.rpartition(".")[0] == name] if len(found) > 1 else None
                return tuple(folder + one for one in exact or found)
        return ()

    def refusal(self, place: str, written: str, root_key: str) -> BadInputError:
        """Why `written` is not exactly one image."""
        shown = repr(written.strip()[:200])
        if found := self.matches(written):
            return BadInputError(f"{place}: {shown} could be any of {some_of(found)}. Write the file's whole name.")
        elsewhere = next((folder for folder in self._neighbours() if ImageFinder(folder).matches(written)), None)
        fix = f"There is one in {elsewhere}. " if elsewhere else ""
        return BadInputError(
            f"{place}: there is no image {shown} in {self.root}. {fix}"
            f"If the paths start from another folder, set {root_key}. Otherwise correct or remove the line."
        )

    def _neighbours(self) -> list[Path]:
        try:
            inside = islice((entry for entry in self.root.iterdir() if entry.is_dir()), _MOST_FOLDERS_SEARCHED)
            return [*sorted(inside), self.root.absolute().parent]
        except OSError:
            return []

    def _listing(self, folder: str) -> frozenset[str]:
        if (names := self._listings.get(folder)) is None:
            try:
                with os.scandir(self.root / folder) as entries:
                    names = frozenset(entry.name for entry in entries if not entry.is_dir())
            except (OSError, ValueError):
                names = frozenset()
            self._listings[folder] = names
        return names

    def _loose_listing(self, folder: str) -> dict[str, tuple[str, ...]]:
        if (loose := self._loose_listings.get(folder)) is None:
            loose = self._loose_listings[folder] = {}
            for name in self._listing(folder):
                stem, dot, suffix = name.rpartition(".")
                if stem and dot + suffix.lower() in IMAGE_SUFFIXES:
                    for key in (_loose(stem), _loose(name)):
                        loose[key] = tuple(sorted((*loose[key], name))) if key in loose else (name,)
        return loose


def _split(path: str) -> tuple[str, str]:
    cut = path.rfind("/") + 1
    return path[:cut], path[cut:]


def _loose(name: str) -> str:
    """A spreadsheet saves the id 007 as 7 or 7.0."""
    if number := _NUMBER.fullmatch(name):
        return number[1].lstrip("0") or "0"
    return unicodedata.normalize("NFC", name).casefold()

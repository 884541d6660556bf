"""From a path as a list or a table writes it to the file as it is really spelled."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from parfocal.core.errors import BadInputError, some_of
from parfocal.data.decode.decoder import IMAGE_SUFFIXES, has_image_suffix
from parfocal.data.readers.folders import all_images
from parfocal.data.readers.split_names import ROLE_OF, role_in, role_of_path

_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(IMAGE_SUFFIXES))
END_OF_PATH = re.compile(rf"(?:{_SUFFIX})[\"']?(?=\s)", re.IGNORECASE)
_NUMBER = re.compile(r"([0-9]+)(?:\.0+)?")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
"""Label Studio puts it before the name of a file that it is given."""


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

    def narrowed(self, found: tuple[str, ...], cells: Sequence[str]) -> tuple[str, ...]:
        """Of several files, those in the folders that the row's other cells name: its class, or its split."""
        said = {_loose(cell.strip()) for cell in cells}
        said |= {ROLE_OF[cell] for cell in said if cell in ROLE_OF}
        shared = [len(said & {*map(_loose, path.split("/")[:-1]), role_of_path(_split(path)[0])}) for path in found]
        return tuple(path for path, count in zip(found, shared, strict=True) if count == max(shared))

    def refusal(self, place: str, written: str, root_key: str) -> BadInputError:
        """Why `written` is not exactly one image."""
        shown = repr(written.strip()[:200])
        if found := self.matches(written):
            is_one_folder = len({_split(path)[0] for path in found}) == 1
            fix = "Write the file's whole name." if is_one_folder else f"Name their folder in {root_key}."
            return BadInputError(f"{place}: {shown} could be any of {some_of(found)}. {fix}")
        return BadInputError(
            f"{place}: there is no image {shown} in {self.root}. "
            f"If the paths start from another folder, set {root_key}. Otherwise correct or remove the line."
        )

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


class TreeFinder(ImageFinder):
    """Finds an image in any subfolder: the written path must end the real one, or the real one the written."""

    def __init__(self, root: Path, paths: Iterable[str]) -> None:
        super().__init__(root)
        self._by_name: dict[str, list[str]] = {}
        for path in paths:
            self._by_name.setdefault(_loose(_split(path)[1].rpartition(".")[0]), []).append(path)

    def matches(self, written: str) -> tuple[str, ...]:
        written = unquoted(written.strip()).replace("\\", "/")
        if "://" in written or "?d=" in written:  # an address, as labelling tools keep them
            written = unquote(written.rpartition("?d=")[2].partition("?")[0])
        folder, name = _split(written)
        found = self._named(name) or self._named(_UPLOAD_PREFIX.sub("", name))
        asked = [_loose(part) for part in reversed(folder.split("/")) if part not in ("", ".", "..")]
        is_foreign = bool(re.match(r"/|\w+:/|\.\./", written))  # so only its end can be of this machine
        agreement = {}
        for path in found:
            real = [_loose(part) for part in reversed(path.split("/")[:-1])]
            same = len(list(takewhile(bool, map(str.__eq__, asked, real))))
            if is_foreign or same == min(len(asked), len(real)):
                agreement[path] = same
        return tuple(path for path, same in agreement.items() if same == max(agreement.values()))

    def _named(self, name: str) -> list[str]:
        if not has_image_suffix(name):
            return self._by_name.get(_loose(name), [])
        alike = self._by_name.get(_loose(name.rpartition(".")[0]), [])
        return [path for path in alike if _loose(_split(path)[1]) == _loose(name)]


def finders(table: Path, root: Path, *, may_go_up: bool) -> Iterator[ImageFinder]:
    """Ever wider: from `root` itself; in the folders of the table's own split; in all below it.

    A folder without images, such as `annotations/`, stands for the one above it.
    """
    yield ImageFinder(root)
    if not root.is_dir():
        return
    above = Path(os.path.abspath(root)).parent  # noqa: PTH100 (links stay as they are)
    if not (paths := all_images(root)) and may_go_up and above not in (above.parent, Path.home()):
        root, paths = above, all_images(above)
    if role := role_in(table.stem):
        yield TreeFinder(root, (path for path in paths if role_of_path(_split(path)[0]) == role))
    yield TreeFinder(root, paths)


def _split(path: str) -> tuple[str, str]:
    cut = path.rfind("/") + 1
    return path[:cut], path[cut:]


def _loose(name: str) -> str:
    """A spreadsheet saves the id 007 as 7 or 7.0."""
    if number := _NUMBER.fullmatch(name):
        return number[1].lstrip("0") or "0"
    return unicodedata.normalize("NFC", name).casefold()

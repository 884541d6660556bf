"""What a folder holds, from evidence: which folders are splits, and whether folders or a table give the labels."""

import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from parfocal.config.sections.data import Data
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.io.files import UndecodableError
from parfocal.core.messages import log
from parfocal.data.class_names import class_name
from parfocal.data.readers import cifar, idx, recordio, shards
from parfocal.data.readers.archives import is_archive, is_download, on_disk, unpacked
from parfocal.data.readers.folders import all_images, has_images, image_files, other_files, subfolders
from parfocal.data.readers.split_names import mentions_validation, role_in, role_of_path, without_role
from parfocal.data.readers.tables.grids import TABLE_SUFFIXES, column_key
from parfocal.data.readers.tables.label_cells import names_subject
from parfocal.data.readers.tables.label_columns import candidates, counts_rows, is_titled
from parfocal.data.readers.tables.reader import found_rows, open_table, read_table
from parfocal.data.readers.tables.split_column import find_roles
from parfocal.data.readers.tables.table import ImageTable

_MOST_WRAPPERS = 6
_MOST_TABLES = 24
"""In one folder. More are notes on single images."""
_LISTS = (*TABLE_SUFFIXES, ".txt", ".lst", ".list")
_ROLES = ("train", "val", "test")


class Found(NamedTuple):
    train: Path
    val: Path | None = None
    test: Path | None = None


def find_splits(path: Path, data: Data | None = None, *, needs_labels: bool = True, may_nest: bool = False) -> Found:
    """The sources of the splits at `path`. Inside an archive, their paths lead through it.

    With `may_nest`, several levels of folders may name a class together.
    """
    data = data or Data()
    real = unpacked(path) if is_download(path) else on_disk(path)
    if not real.is_dir() or not data.discover:
        return Found(path)
    found = _Search(data, needs_labels, may_nest).splits(real)
    train, val, test = (one and path / one.relative_to(real) for one in found)
    assert train is not None
    return Found(train, val, test)


@dataclass(frozen=True)
class _Search:
    data: Data
    needs_labels: bool
    may_nest: bool

    def splits(self, folder: Path) -> Found:
        for _ in range(_MOST_WRAPPERS):
            if found := _own_format(folder):
                return found
            children = _with_images(folder)
            if roles := _split_folders(folder, children):
                return self._of_split_folders(folder, roles, children)
            if found := self._tables(folder, children):
                return found
            if (inner := _wrapped(folder, children)) is None:
                break
            if is_archive(inner):
                return find_splits(inner, self.data, needs_labels=self.needs_labels, may_nest=self.may_nest)
            folder = inner
        else:
            children = _with_images(folder)
        if self.needs_labels and not self.may_nest:
            _refuse_parts(folder, children)
        return Found(folder)

    def _of_split_folders(self, folder: Path, roles: Mapping[str, Path], children: Sequence[Path]) -> Found:
        """Each split has class folders, or a table in it or beside it. Or one table lists them all."""
        sources = {role: _unwrapped(split) for role, split in roles.items()}
        bare = [role for role in sources if not _has_class_folders(sources[role]) or self.data.table.label_column]
        tables = self._listings(folder) if self.needs_labels and bare else []
        if "train" in bare and tables:
            return self._of_listings(folder, tables)
        if "train" in bare and self.needs_labels and not _has_class_folders(sources["train"]):
            raise BadInputError(
                f"The folders {some_of([split.name for split in roles.values()])} of {folder} are splits, and their "
                "images have no class folders and no table, so they have no labels. Put each class in a folder of its "
                "own, or list the images and their labels in a table. Only task=dino trains without labels."
            )
        for role in bare:
            sources[role] = next((one for one in tables if _role(one, folder) == role), sources[role])
        if others := [child.name for child in children if child not in roles.values()]:
            log.warning(f"{roles['train']} is the training split, so the images in {some_of(others)} are left out.")
        return Found(*(sources.get(role) for role in _ROLES))  # type: ignore[arg-type]

    def _tables(self, folder: Path, children: Sequence[Path]) -> Found | None:
        if not self.needs_labels and not any(Path(name).stem == "train" for name in other_files(folder)):
            return None
        if not (tables := self._listings(folder)):
            return None
        labelled = folder if len(children) > 1 else next(map(_unwrapped, children), folder)
        roles = {_role(table, folder) for table in tables}
        is_named = self.data.table.label_column or folder / "train" in [one.with_suffix("") for one in tables]
        if _has_class_folders(labelled) and not is_named and not ("train" in roles and len(roles - {None}) > 1):
            tables = [table for table in tables if self._overrules(table, labelled)]
        return self._of_listings(folder, tables) if tables else None

    def _listings(self, folder: Path) -> list[Path]:
        """The tables near the top of the folder whose cells name images."""
        places = [folder, *(folder / name for name in subfolders(folder)[:_MOST_TABLES])]
        places += [place / name for place in places[1:] if len(inner := subfolders(place)) < 4 for name in inner]
        tables = []
        for place in places:
            if len(names := [name for name in other_files(place) if name.lower().endswith(_LISTS)]) <= _MOST_TABLES:
                tables += [place / name for name in names if self._lists_images(place / name)]
        return tables

    def _lists_images(self, path: Path) -> bool:
        is_named = path.stem == "train" and path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".jsonl")
        try:
            with open_table(path, self.data) as (grid, finder):
                return is_named or 0 < len(grid.head) <= 2 * found_rows(grid, finder)
        except BadInputError as error:  # if it is needed, reading it says what is wrong
            return is_named or (isinstance(error, UndecodableError) and path.suffix.lower() in (".csv", ".tsv"))

    def _of_listings(self, folder: Path, tables: Sequence[Path]) -> Found:
        by_role = {role: [one for one in tables if _role(one, folder) == role] for role in (*_ROLES, None)}
        # The same table in two formats is one, and `train` beside `trainval` is the part of it to train on.
        forms = {one.with_suffix(""): one for one in sorted(by_role["train"] or by_role[None] or tables, key=_format)}
        choices = [one for one in forms.values() if not mentions_validation(one.stem)] or list(forms.values())
        if len(choices) > 1:
            choices = [one for one in choices if self._has_labels(one)] or choices
        if len(choices) > 1:
            raise BadInputError(
                f"Several tables list the images of {folder}. Name the one to train on:"
                + "".join(f"\n  {shlex.quote(f'data.train={one}')}" for one in choices[:_MOST_TABLES])
            )
        train = choices[0]

        def sibling(role: str) -> Path | None:
            own = [one for one in by_role[role] if one != train]
            return min(own, key=lambda one: (without_role(one.name) != without_role(train.name), one), default=None)

        return Found(train, sibling("val"), sibling("test"))

    def _read(self, path: Path) -> ImageTable | None:
        try:
            return read_table(path, self.data)
        except BadInputError:
            return None

    def _has_labels(self, path: Path) -> bool:
        """Not so a sample submission, whose one answer never varies."""
        if (table := self._read(path)) is None:
            return True
        if named := self.data.table.label_column:
            titles = {column_key(table.name(at)) for at in table.columns}
            return all(isinstance(name, int) or column_key(name) in titles for name in named)
        found = candidates(table, with_numbers=True)
        return any(len(table.columns[at].values) > 1 and not counts_rows(table, at) for one in found for at in one)

    def _overrules(self, path: Path, folder: Path) -> bool:
        """Whether a table knows better than the class folders. It lists most of their images, and says more."""
        if (table := self._read(path)) is None or 2 * len(table) <= len(all_images(folder)):
            return False
        names = set(map(class_name, subfolders(folder)))
        for column in table.columns.values():
            if names.issuperset(filter(None, column.values)) and len(column.values) > 1:
                # Predictions have the folders' names too, but do not always agree with them.
                rows = zip(table.paths, column.codes.tolist(), strict=True)
                agrees = all(column.values[code] in posixpath.dirname(one).split("/") for one, code in rows)
                return agrees and (
                    find_roles(table.images().columns) is not None or any(map(names_subject, table.header))
                )
        stems = {re.sub(r"[\d\W_]", "", name) for name in names}
        are_parts = len(stems) == 1 and stems != {""} and self._has_labels(path)
        return are_parts or any(is_titled(table, at) and len(one.values) > 1 for at, one in table.columns.items())


def _own_format(folder: Path) -> Found | None:
    """The layouts that tell their splits in their own way."""
    for layout in (idx, cifar, recordio):
        if pair := layout.find_splits(folder):
            return Found(pair[0], pair[1], folder / "test.rec" if (folder / "test.rec").is_file() else None)
    listed = {role: folder / "meta" / f"{role}.txt" for role in _ROLES}
    if (folder / "train").is_dir() and (listed["train"].is_file() or listed["val"].is_file()):  # MMPretrain's
        train, val, test = (one if one.is_file() else folder / role for role, one in listed.items())
        return Found(train, val if val.exists() else None, test if test.exists() else None)
    if len(archives := _archives(folder)) == 1 and is_download(archives[0]):
        return None
    return (pair := shards.find_splits(folder)) and Found(*pair, shards.find_test(folder))


def _archives(folder: Path) -> list[Path]:
    return list(filter(is_archive, (folder / name for name in other_files(folder))))


def _with_images(folder: Path) -> list[Path]:
    children = (folder / name for name in subfolders(folder))
    return [child for child in children if has_images(child) or shards.holds_shards(child)]


def _wrapped(folder: Path, children: Sequence[Path]) -> Path | None:
    """The one folder or archive that holds all there is. A folder of images alone may be the only class."""
    if len(children) > 1:
        return None
    if children:
        inner = children[0]
        is_wrapper = (
            subfolders(inner)
            or inner.name == folder.name
            or any(n.lower().endswith(_LISTS) for n in other_files(inner))
        )
        return inner if is_wrapper and not _has_loose_images(folder) else None
    inside = [*_archives(folder), *(folder / name for name in subfolders(folder))]
    if len(archives := _archives(folder)) > 1 and not has_images(folder):
        raise BadInputError(
            f"The images of {folder} are still packed. Unpack {some_of([one.name for one in archives])}."
        )
    return inside[0] if len(inside) == 1 and not has_images(folder) else None


def _has_loose_images(folder: Path) -> bool:
    """More than the few that illustrate a download."""
    return sum("/" not in path for path in islice(image_files(folder), 1000)) > 3


def _unwrapped(folder: Path) -> Path:
    """Below the folders that only repeat its name, or that hold nothing but one folder of class folders."""
    for _ in range(_MOST_WRAPPERS):
        if len(names := subfolders(folder)) != 1 or _has_loose_images(folder):
            break
        inner = folder / names[0]
        if inner.name != folder.name and not role_in(inner.name) and len(subfolders(inner)) < 2:
            break
        folder = inner
    return folder


def _has_class_folders(folder: Path) -> bool:
    """Or shards, which hold their labels too. One folder beside a table is where that table's images lie."""
    if shards.holds_shards(folder):
        return True
    children = list(islice((name for name in subfolders(folder) if has_images(folder / name)), 2))
    return len(children) > 1 or (bool(children) and children[0].lower() not in ("images", "img", "imgs", "data"))


def _split_folders(folder: Path, children: Sequence[Path]) -> dict[str, Path]:
    """By role. A folder with a split's name is one if it holds classes as its like do, or has a twin in name."""
    named: dict[str, Path] = {}
    for child in sorted(children, key=lambda child: len(without_role(child.name))):
        if role := role_in(child.name):
            named.setdefault(role, child)
    if (train := named.get("train")) is None:
        return {}
    twins = {role: one for role, one in named.items() if without_role(one.name) == without_role(train.name)}
    classes = set(subfolders(_unwrapped(train)))
    theirs = {child: set(subfolders(_unwrapped(child))) for child in children if child != train}
    roles = twins | {role: one for role, one in named.items() if one == train or classes & theirs[one]}
    has_rivals = any(own and not own & classes for own in theirs.values())
    is_bare = without_role(train.name) == ""
    return roles if len(roles) > 1 or not theirs or (classes and is_bare and not has_rivals) else {}


def _refuse_parts(folder: Path, children: Sequence[Path]) -> None:
    """Folders that hold the same classes are no classes themselves. Numbered ones may be anything, such as patients."""
    if not 1 < len(children) <= _MOST_TABLES:
        return
    held = [set(subfolders(_unwrapped(child))) for child in children]
    shared = set.intersection(*held)
    is_worded = not any(re.search(r"\d", name) for name in shared)
    if len(shared) > 1 and is_worded and 2 * len(shared) > len(set.union(*held)):
        raise BadInputError(
            f"The folders {some_of([child.name for child in children])} of {folder} each hold "
            f"{some_of(sorted(shared))}, so they look like splits or versions of one set, and no name says which to "
            f"train on. Name one, as in {shlex.quote(f'data.train={children[0]}')}. If they are the classes, add "
            "data.discover=false."
        )


def _role(table: Path, folder: Path) -> str | None:
    return role_of_path(table.relative_to(folder).with_suffix("").as_posix())


def _format(table: Path) -> bool:
    """Text is preferred, as it sorts last."""
    return table.suffix.lower() in (".csv", ".tsv", ".txt")

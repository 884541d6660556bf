"""From a file, a folder or a pattern to the shards that it stands for."""

import glob
import re
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log
from parfocal.data.readers import folders
from parfocal.data.readers.shards import parquet, tars
from parfocal.data.readers.split_names import SPLIT_NAMES, TEST_NAMES, TRAINING_NAMES, VALIDATION_NAMES

MOST_SHARDS = 1_000_000

_SUFFIXES = (*tars.SUFFIXES, *parquet.SUFFIXES)
_UP_TO_SPLIT = re.compile(rf".*(?<![a-z])({'|'.join(SPLIT_NAMES)})(?![a-z])[-_.]?", re.IGNORECASE)
_LOOSE_IMAGES_BESIDE_SHARDS = 3


def shards_at(path: Path) -> list[Path]:
    """In order; none if this is another layout."""
    if path.is_dir():
        names = _shards_in(path)
        if len(splits := {found[1].lower() for name in names if (found := _UP_TO_SPLIT.match(name))}) > 1:
            raise _several(path, "splits", sorted(splits))
        return [path / name for name in names]
    if path.exists():
        return [path] if _is_shard(path.name) else []
    return _expanded(path) if is_shard_pattern(path) else []


def holds_shards(folder: Path) -> bool:
    return bool(_shards_in(folder))


def is_shard_pattern(path: Path) -> bool:
    """Such as `train-{000..099}.tar` or `train-*.parquet`."""
    return _is_shard(path.name) and re.search(r"[*?]|\{.*\}|\[.*\]", str(path.relative_to(_existing(path)))) is not None


def find_splits(folder: Path) -> tuple[Path, Path | None] | None:
    """Shards that are named after their splits, here or in the subfolder where Hugging Face keeps them."""
    place, names = _shards_under(folder)
    return _named_splits(place, names) if names else None


def find_test(folder: Path) -> Path | None:
    place, names = _shards_under(folder)
    test = [name for name in names if (found := _UP_TO_SPLIT.match(name)) and found[1].lower() in TEST_NAMES]
    return _pattern_of(place, test) if test else None


def _shards_under(folder: Path) -> tuple[Path, list[str]]:
    inner = folders.subfolders(folder)
    places = (folder, *(folder / name for name in inner if name == "data" or len(inner) == 1))
    return next(((place, names) for place in places if (names := _shards_in(place))), (folder, []))


def _named_splits(folder: Path, names: list[str]) -> tuple[Path, Path | None]:
    split_of = {name: found[1].lower() if (found := _UP_TO_SPLIT.match(name)) else None for name in names}
    train, val = ([name for name in names if split_of[name] in words] for words in (TRAINING_NAMES, VALIDATION_NAMES))
    if not train:
        return folder, None
    if others := [name for name in names if split_of[name] is None]:
        log.warning(f"These shards in {folder} are named after no split, and are left out: {some_of(others)}.")
    return _pattern_of(folder, train), _pattern_of(folder, val) if val else None


def _pattern_of(folder: Path, names: list[str]) -> Path:
    if len(names) == 1:
        return folder / names[0]
    start = min((found[0] for name in names if (found := _UP_TO_SPLIT.match(name))), key=len)
    pattern = folder / f"{glob.escape(start)}*{Path(names[0]).suffix}"
    if [shard.name for shard in _expanded(pattern)] != names:
        raise _several(folder, "sets", names)
    return pattern


def _several(folder: Path, what: str, names: list[str]) -> BadInputError:
    return BadInputError(
        f"{folder} holds shards of several {what}: {some_of(names)}. Name those of one, as in '{folder}/val-*.tar'."
    )


def _is_shard(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _shards_in(folder: Path) -> list[str]:
    """None where images have been unpacked beside their archive."""
    if not (names := list(filter(_is_shard, folders.other_files(folder)))):
        return []
    images = list(islice(folders.image_files(folder), _LOOSE_IMAGES_BESIDE_SHARDS + 1))
    return [] if len(images) > _LOOSE_IMAGES_BESIDE_SHARDS or any("/" in image for image in images) else names


def _existing(path: Path) -> Path:
    """The part of a path that is taken as it is written, whatever brackets it holds."""
    return next(parent for parent in path.parents if parent.exists())


def _expanded(pattern: Path) -> list[Path]:
    root = _existing(pattern)
    written = str(pattern.relative_to(root))
    # The library lists a range whole before it gives the first name.
    if any(abs(int(last) - int(first)) >= MOST_SHARDS for first, last in re.findall(r"(\d+)\.\.(\d+)", written)):
        raise BadInputError(f"{pattern} names more than {MOST_SHARDS:,} shards.")
    shards = []
    try:
        for name in braceexpand(written, escape=False):
            found = [root / name] if (root / name).is_file() else sorted(root.glob(name))
            if not (found := [shard for shard in found if shard.is_file() and not folders.is_litter(shard.name)]):
                raise BadInputError(f"{pattern} names {root / name}, and there is no such shard.")
            shards += found
    except ValueError as error:
        raise BadInputError(f"{pattern} is not a pattern such as train-{{000..099}}.tar: {error}.") from error
    return list(dict.fromkeys(shards))

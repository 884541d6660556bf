"""Which columns hold the labels. Their values say which could; one is taken only if no other could."""

import json
import re
import shlex
from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from parfocal.config.sections.data import Data
from parfocal.core.errors import some_of
from parfocal.data.class_names import is_number
from parfocal.data.readers.tables.grids import ITEM, column_key
from parfocal.data.readers.tables.image_paths import looks_like_image
from parfocal.data.readers.tables.label_cells import are_label_sets, flag_in, is_missing_word, label_name, names_subject
from parfocal.data.readers.tables.split_column import roles_of
from parfocal.data.readers.tables.table import ImageTable, LabelError

_TITLED = re.compile(r"(label|class|classe|category|categorie|target)s?(name|id|idx|index)?s?|classlabel")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?")
_ENOUGH_ROWS = 10
"""With fewer, a column of labels may well have no repeats."""
_MOST_SHOWN, _EXAMPLES = 12, 3

Candidate = tuple[int, ...]
"""One column, or several that each are a class."""


def label_columns(
    table: ImageTable, data: Data, known: Collection[str] = (), *, are_identities: bool = False
) -> Candidate:
    """`known` are the classes that the labels are expected to have. Empty for a table of paths alone."""
    if named := data.table.label_column:
        return tuple(dict.fromkeys(map(table.column_named, named)))
    found = candidates(table, known, are_identities=are_identities)
    if len(found) > 1 and data.multi_label is True and not table.header:
        return tuple(at for at in table.columns if (at,) in found or at > table.image)
    if len(found) > 1:
        raise ambiguous(table, found)
    return found[0] if found else ()


def candidates(
    table: ImageTable, known: Collection[str] = (), *, are_identities: bool = False, with_numbers: bool = False
) -> list[Candidate]:
    """`with_numbers` lets measurements be labels too."""
    filled = [at for at, column in table.columns.items() if any(column.values)]
    if len(filled) < 2:
        return [(at,) for at in filled or list(table.columns)[:1]]
    usable = [at for at in filled if roles_of(table.name(at), table.columns[at]) is None] or filled
    flags = tuple(at for at in table.columns if _holds_flags(table, at) and (at in usable or at not in filled))
    if known_flags := tuple(at for at in flags if label_name(table.name(at)) in known):
        return [known_flags]
    likely = [at for at in usable if _could_be_labels(table, at, with_numbers)]
    titled = [at for at in usable if is_titled(table, at)]
    titled = [at for at in titled if at in likely] or [
        at for at in titled if len(table.columns[at].values) > 1 or not likely
    ]
    if fitting := _best_fitting(table, titled, known) or ([] if titled else _best_fitting(table, usable, known)):
        return _distinct(table, [at for at in fitting if at in likely] or fitting)
    flags = flags if sum(at in likely for at in flags) > 1 else ()
    if apart := [at for at in titled if at not in flags]:
        return _distinct(table, apart)
    single = [at for at in likely if at not in flags]
    single = [at for at in single if are_identities or not _names_subjects(table, at, likely)]
    # Among columns that each are a class, one may be called `label`. Unless each image has just one, it may be either.
    if titled and flags and not (np.sum([_yeses(table, at) for at in flags], 0) == 1).all():
        single += titled
    return [*[flags] * bool(flags), *_distinct(table, single)] or _distinct(table, usable)


def are_classes(table: ImageTable, chosen: Candidate, known: Collection[str] = ()) -> bool:
    """Whether each of these columns is a class, with a yes or a no for each image."""
    is_several = len(chosen) > 1 or any(label_name(table.name(at)) in known for at in chosen)
    return is_several and all(table.name(at) and _has_only_flags(table, at) for at in chosen)


def is_titled(table: ImageTable, column: int) -> bool:
    """Whether its title says that it holds labels. Of a nested key, the last part counts."""
    return bool(_TITLED.fullmatch(column_key(table.name(column).rpartition(".")[2])))


def holds_measurements(table: ImageTable, column: int) -> bool:
    values = [value for value in table.columns[column].values if not is_missing_word(value)]
    fractions = sum(len(value) < 40 and bool(_FRACTION.fullmatch(value)) for value in values)
    is_numeric = all(re.fullmatch(r"[-+\d.,eE ]+", value) for value in values[:1000])
    return is_numeric and fractions > 0 and not are_label_sets(values)


def ambiguous(table: ImageTable, found: Sequence[Candidate], what: str = "labels") -> LabelError:
    lines = []
    for candidate in found[:_MOST_SHOWN]:
        names = [table.name(at) or at + 1 for at in candidate]
        setting = json.dumps(names if len(names) > 1 else names[0], ensure_ascii=False)
        setting = str(names[0]) if len(names) == 1 and re.fullmatch(r"[^\W\d]\w*", str(names[0])) else setting
        values = [value.replace(ITEM, " ").strip()[:30] for value in table.columns[candidate[0]].values if value]
        shown = f"{table.title(candidate[0])}: {some_of(values, _EXAMPLES)}"
        shown = shown if len(candidate) == 1 else f"a class for each of {some_of(names, _EXAMPLES)}"
        lines.append(f"\n  {shlex.quote(f'data.table.label_column={setting}')}   ({shown})")
    more = f"\n  and {len(found) - _MOST_SHOWN} more" * (len(found) > _MOST_SHOWN)
    return LabelError(
        f"{table.origin}: the {what} could be in any of {len(found)} columns. Add one of these, or a list of columns:"
        + "".join(lines)
        + more
        + _odd_flag(table, found)
    )


def _could_be_labels(table: ImageTable, column: int, with_numbers: bool) -> bool:
    """It varies, and its values recur: not so row numbers, ids, times, remarks and other files."""
    own = table.columns[column]
    values = [value for value in own.values if value]
    rows = len(table) - int((own.codes == own.values.index("")).sum() if "" in own.values else 0)
    if len(own.values) < 2 <= len(table) or all(map(looks_like_image, values)) or counts_rows(table, column):
        return False
    if holds_measurements(table, column):
        return with_numbers
    kinds = {part.strip() for value in values for part in re.split(f"[;|{ITEM}]", value)} - {""}
    return 2 * len(kinds) <= rows or (len(table) < _ENOUGH_ROWS and 2 * rows > len(table))


def counts_rows(table: ImageTable, column: int) -> bool:
    values = table.columns[column].values
    is_numeric = len(values) == len(table) > 2 and all(value.isdecimal() and len(value) < 19 for value in values)
    return is_numeric and all(int(after) - int(before) == 1 for before, after in pairwise(values))


def _names_subjects(table: ImageTable, column: int, likely: Sequence[int]) -> bool:
    """It is called so, and there are far more of them than another column has values."""
    fewest = min(len(table.columns[at].values) for at in likely)
    return names_subject(table.name(column)) and len(table.columns[column].values) > 2 * fewest


def _has_only_flags(table: ImageTable, column: int) -> bool:
    values = table.columns[column].values
    return len(values) < _ENOUGH_ROWS * 2 and None not in map(flag_in, values)


def _holds_flags(table: ImageTable, column: int) -> bool:
    is_flags = bool(table.name(column)) and _has_only_flags(table, column)
    return is_flags and (len(table) < _ENOUGH_ROWS or not _yeses(table, column).all())


def _yeses(table: ImageTable, column: int) -> npt.NDArray[np.bool_]:
    own = table.columns[column]
    return np.array([bool(flag_in(value)) for value in own.values])[own.codes]


def _best_fitting(table: ImageTable, columns: Sequence[int], known: Collection[str]) -> list[int]:
    """Those that have the most of these classes, and little else."""
    counts, known = {}, set(known)
    for at in columns if known else ():
        whole = set(map(label_name, table.columns[at].values)) - {""}
        parts = {label_name(part) for value in table.columns[at].values for part in re.split(f"[;|{ITEM}]", value)} - {
            ""
        }
        counts[at] = max(
            len(names & known) if len(names & known) >= 0.9 * len(names) else 0 for names in (whole, parts)
        )
    return [at for at, count in counts.items() if 0 < count == max(counts.values())]


def _distinct(table: ImageTable, columns: Sequence[int]) -> list[Candidate]:
    """Columns that agree row by row, as a class's name and its number do, are one labelling."""
    found: dict[object, list[int]] = {}
    for at in columns:
        column = table.columns[at]
        is_telling = bool(table.name(at)) and (len(column.values) < len(table) or is_titled(table, at))
        found.setdefault(column.codes.tobytes() if is_telling else at, []).append(at)

    def order(at: int) -> tuple[bool, bool]:
        is_numbered = not is_titled(table, at) and all(map(is_number, table.columns[at].values))
        return column_key(table.name(at)) != "label", is_numbered

    return [(min(alike, key=order),) for alike in found.values()]


def _odd_flag(table: ImageTable, found: Sequence[Candidate]) -> str:
    """Where one stray cell keeps a column from being a class."""
    for at in (candidate[0] for candidate in found):
        column = table.columns[at]
        odd = [code for code, value in enumerate(column.values) if flag_in(value) is None]
        if table.header and len(odd) == 1 < len(column.values) - 1:
            place = table.place(column, odd[0])
            return f"\nIf each is a class, {place} has {column.values[odd[0]][:30]!r} in the place of 1 or 0."
    return ""

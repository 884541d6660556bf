"""The files that commands write for the user. Unless told to, they replace only Parfocal's own, unchanged."""

import filecmp
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from parfocal.core.errors import BadInputError
from parfocal.core.io.files import check_writable, flush_to_disk, writing
from parfocal.core.io.provenance import FileStatus, checksum, keep_receipt, read_seal, seal, status_of
from parfocal.core.messages import log

_EDITED_BY_HAND = (".csv", ".yaml", ".yml")
"""An unproven file of these may well be the user's corrected copy, which other files refer to by name."""
_OBJECTIONS = {
    FileStatus.FOREIGN: "which Parfocal did not write",
    FileStatus.CHANGED: "which was changed after Parfocal wrote it",
    FileStatus.UNPROVEN: "which may have been changed after Parfocal wrote it",
}


@dataclass(frozen=True)
class Output:
    path: Path
    what: str
    """As messages name it, such as `the export`."""
    overwrite: bool = False
    inputs: Sequence[Path] = ()
    """What the command reads. An export's weights come first."""
    companions: Sequence[str] = ()
    """The names of the files that are written beside it."""
    leftovers: Sequence[str] = ()
    """Those that may be. Where one is not, the earlier output's is removed."""
    editable: Sequence[str] = ()
    """Those that are the user's to edit. An edited one stays."""

    def check(self) -> None:
        """Refuse the place before any work is spent on it."""
        check_writable(self.path, self.what)
        for file in (self.path, *map(self.path.with_name, self.companions)):
            if file.is_dir() and not file.is_symlink():
                raise BadInputError(f"Cannot write {self.what} to {file}: that is a folder.")
            if objection := self._objection(file):
                raise self._refusal(file, objection)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A path to write to. It, and what is written beside it, move into place only if the block ends well."""
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.path.parent) as folder:
                yield (trial := Path(folder, self.path.name))
                self._commit(trial, sorted(set(Path(folder).iterdir()) - {trial}))

    def write_text(self, text: str) -> None:
        with self.staged() as trial:
            trial.write_text(text, encoding="utf-8", errors="surrogateescape")

    def _commit(self, trial: Path, others: list[Path]) -> None:
        # All is judged first: the old seal vouches for the old companions, and the work may have taken long.
        places = {file: self._place_for(file) for file in (*others, trial)}
        doubtful = [old for new, old in places.items() if old and self._is_doubtful(old, new)]
        stale = [self.path.with_name(name) for name in self.leftovers if not trial.with_name(name).exists()]
        statuses = {file: self._standing(file) for file in stale}
        refusal = next(filter(None, (self._late_refusal(new, old) for new, old in places.items() if old)), None)
        seal(trial, next(iter(self.inputs), None), others)
        if refusal:
            if not others:  # the work is not lost either
                trial.replace(kept := free_name(self.path, "new"))
                keep_receipt(kept)
                refusal = BadInputError(f"{refusal} This time's result is in {kept}.")
            raise refusal
        for file in doubtful + [file for file in stale if statuses[file] is FileStatus.UNPROVEN]:
            log.warning(f"{file} may have been changed after Parfocal wrote it, so it is kept as {set_aside(file)}.")
        for file, place in places.items():
            if place:
                flush_to_disk(file)
                file.replace(place)
                keep_receipt(place)
        for file in stale:
            if statuses[file] is FileStatus.OURS:
                file.unlink()

    def _standing(self, file: Path) -> FileStatus:
        return status_of(file, None if file == self.path else self.path)

    def _objection(self, file: Path) -> str | None:
        if self.overwrite:
            return None
        if file.is_symlink():
            return f"which is a link to {file.readlink()}"
        if file.exists() and any(one.exists() and file.samefile(one) for one in self.inputs):
            return "which is also an input"
        return None if (status := self._standing(file)) is FileStatus.UNPROVEN else _OBJECTIONS.get(status)

    def _refusal(self, file: Path, objection: str) -> BadInputError:
        return BadInputError(
            f"Writing {self.what} would overwrite {file}, {objection}. "
            "Move it, name another place with -o, or add --overwrite."
        )

    def _is_doubtful(self, old: Path, new: Path) -> bool:
        is_unproven = not self.overwrite and self._standing(old) is FileStatus.UNPROVEN
        return is_unproven and not filecmp.cmp(old, new, shallow=False)

    def _late_refusal(self, new: Path, old: Path) -> BadInputError | None:
        if old.suffix.lower() in _EDITED_BY_HAND and self._is_doubtful(old, new):
            return self._refusal(old, _OBJECTIONS[FileStatus.UNPROVEN])
        return self._refusal(old, objection) if (objection := self._objection(old)) else None

    def _place_for(self, new: Path) -> Path | None:
        """None for a file that the user has edited, and of which there is nothing new to say."""
        old = self.path.with_name(new.name)
        if new.name not in self.editable or not (self._objection(old) or self._is_doubtful(old, new)):
            return old
        if (before := read_seal(self.path)) and checksum(new) in before.companions:
            log.info(f"{old} was edited, and is kept.")
            return None
        beside = old.with_suffix(f".new{old.suffix}")
        beside = free_name(old, "new") if status_of(beside, self.path) in _OBJECTIONS else beside
        log.warning(f"{old} may hold your edits, so it is kept, but it tells of the earlier model. See {beside}.")
        return beside


def free_name(path: Path, tag: str) -> Path:
    names = (path.with_suffix(f".{tag}-{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def set_aside(path: Path) -> Path:
    with writing(path):
        return path.rename(free_name(path, "earlier"))

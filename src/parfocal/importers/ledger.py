"""Reading a foreign recipe so that no key is dropped silently: each is used, noted, or refused by name."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, TypeVar

from parfocal.core.errors import BadInputError, suggestion

T = TypeVar("T")
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Note:
    key: str
    status: Literal["approximated", "ignored"]
    reason: str


@dataclass
class Ledger:
    """What has been read of one file."""

    origin: str
    notes: list[Note] = field(default_factory=list)
    tables: dict[str, "Table"] = field(default_factory=dict)
    latest: str = ""
    """The key that was read last, and so the likely cause of an error."""

    def refuse_unread(self) -> None:
        for table in self.tables.values():
            for key in table.unread():
                table.refuse(key, f"Parfocal has no counterpart for this key.{suggestion(key, table.asked)}")


class Table:
    """A mapping of the file, whose keys are ticked off as they are read. Null counts as absent."""

    def __init__(self, values: Mapping[str, Any], ledger: Ledger, path: str = "") -> None:
        self.values, self.ledger, self.path, self.asked = values, ledger, path, set[str]()
        ledger.tables[path] = self

    def __bool__(self) -> bool:
        return bool(self.values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def __getitem__(self, key: str) -> Any:
        return self.get(key, _REQUIRED)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        if key in self:
            self.ledger.latest = self.name_of(key)
            return self.values[key]
        if default is _REQUIRED:
            self.refuse(key, "it is missing.")
        return default

    def implied(self, *keys: str) -> None:
        """Keys that Parfocal honours without reading, as they follow from others. With none, all of them."""
        self.asked.update(keys or self.values)

    def choice(self, key: str, options: Mapping[Any, T], default: Any = _REQUIRED) -> T:
        value = self.get(key, default)
        for option, meaning in options.items():
            if value == option:
                return meaning
        known = [str(option) for option in options]
        return self.refuse(key, f"Parfocal lacks {value!r}.{suggestion(str(value), known)} It has: {', '.join(known)}.")

    def expect(self, **usual: Any) -> None:
        """Keys that Parfocal honours only at these values."""
        for key, value in usual.items():
            if (given := self.get(key, value)) != value:
                self.refuse(key, f"Parfocal lacks {given!r}. It has only {value!r}.")

    def table(self, key: str) -> "Table":
        return self._inner(self.get(key, {}), self.name_of(key))

    def tables(self, key: str) -> list["Table"]:
        """A list of mappings, which may be written as its only item."""
        items, name = self.get(key, []), self.name_of(key)
        if isinstance(items, list | tuple):
            return [self._inner(item, f"{name}.{place}") for place, item in enumerate(items)]
        return [self._inner(items, name)]

    def ignore(self, *keys: str, reason: str) -> None:
        for key in keys:
            if self.get(key) is not None:
                self.note(key, "ignored", reason)

    def approximate(self, key: str, reason: str) -> None:
        self.note(key, "approximated", reason)

    def note(self, key: str, status: Literal["approximated", "ignored"], reason: str) -> None:
        self.asked.add(key)
        if (note := Note(self.name_of(key), status, reason)) not in self.ledger.notes:
            self.ledger.notes.append(note)

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise BadInputError(f"{self.ledger.origin}: {self.name_of(key)}: {reason}")

    def unread(self) -> Iterator[str]:
        return (key for key in self.values if key not in self.asked and key in self)

    def name_of(self, key: str) -> str:
        return ".".join(filter(None, [self.path, str(key)]))

    def _inner(self, values: Any, path: str) -> "Table":
        if not isinstance(values, Mapping):
            raise BadInputError(f"{self.ledger.origin}: {path} should be a mapping, not {str(values)[:80]!r}.")
        return self.ledger.tables[path] if path in self.ledger.tables else Table(values, self.ledger, path)

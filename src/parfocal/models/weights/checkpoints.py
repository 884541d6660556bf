"""The networks in a file of weights. A training checkpoint may hold several: as trained, averaged, or a teacher."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from parfocal.core.errors import BadInputError

AVERAGE, TEACHER = "the average (EMA)", "the teacher"

_CONTAINERS = ("state_dict", "model", "model_state_dict", "model_state", "net")
_WRAPPER_NAMES = re.compile(r"^(module\.|_orig_mod\.)+")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ROLES = {
    **dict.fromkeys(["ema", "swa", "avg", "average", "averaged", "shadow", "momentum"], AVERAGE),
    "teacher": TEACHER,
    **dict.fromkeys(["student", "online"], ""),
}
_DEEPEST = 8


@dataclass(frozen=True)
class Part:
    """The tensors whose names start alike, without that start."""

    start: str
    tensors: dict[str, Tensor]
    role: str = ""
    is_main: bool = True
    """Whether it lies where checkpoints usually keep their network."""

    @property
    def prefix(self) -> str:
        return re.sub(r"(\.module|\._orig_mod)*\.$", "", self.start)

    @property
    def rank(self) -> tuple[bool, bool]:
        """The lowest is the one to start from."""
        return not self.role, not self.role and not self.is_main


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, Tensor]
    """All of them, with the keys of nested mappings joined by dots."""
    container: str = ""

    @classmethod
    def of(cls, stored: Mapping[Any, Any]) -> Self:
        container = next((f"{key}." for key in _CONTAINERS if isinstance(stored.get(key), Mapping)), "")
        return cls(dict(_flattened(stored)), container)

    def main(self) -> dict[str, Tensor]:
        return _unwrapped(_under(self.tensors, self.container))

    def named(self, prefix: str, origin: object) -> dict[str, Tensor]:
        start = prefix.rstrip(".") + "."
        for tensors in (self.main(), _under(self.tensors, self.container), self.tensors):
            if found := _under(tensors, start):
                return _unwrapped(found)
        names = [*self.main(), *self.tensors]
        starts = ", ".join(list(dict.fromkeys(name.partition(".")[0] for name in names))[:10])
        raise BadInputError(f"model.prefix: no weights in {origin} start with {start!r}. They start with: {starts}.")

    def parts(self, fewest: float) -> list[Part]:
        """Each that has enough tensors to be the network."""
        counts = Counter(start for name in self.tensors for start in _starts(name))
        return [
            Part(start, _unwrapped(_under(self.tensors, start)), self._role(start), start.startswith(self.container))
            for start, count in counts.items()
            if count >= fewest
        ]

    def _role(self, start: str) -> str:
        if "ema_state_dict.steps" in self.tensors and self.container == "state_dict.":
            return AVERAGE if start.startswith(self.container) else ""  # MMEngine swaps the two before it saves
        if "averaging_state.n_averaged" in self.tensors and start.startswith(self.container):
            return AVERAGE  # as does Lightning's WeightAveraging
        for outer in _starts(start):
            if (steps := self.tensors.get(f"{outer}n_averaged")) is not None:
                return AVERAGE if steps.any() else ""  # before its first step, AveragedModel holds the first weights
        return next((_ROLES[word] for word in map(str.lower, _WORD.findall(start)[::-1]) if word in _ROLES), "")


def _starts(name: str) -> list[str]:
    return ["", *(name[: dot.end()] for dot in re.finditer(r"\.", name))][:_DEEPEST]


def _under(tensors: Mapping[str, Tensor], start: str) -> dict[str, Tensor]:
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


def _unwrapped(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_WRAPPER_NAMES.sub("", name): tensor for name, tensor in tensors.items()}


def _flattened(stored: Any, start: str = "", outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    for name, value in stored.items() if isinstance(stored, Mapping) else enumerate(stored):
        if isinstance(value, Tensor):
            yield f"{start}{name}", value
        elif isinstance(value, Mapping | list) and id(value) not in outer:  # settings may refer to themselves
            yield from _flattened(value, f"{start}{name}.", (*outer, id(value)))

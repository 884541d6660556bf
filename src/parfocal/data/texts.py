"""Millions of texts in two objects, so that forked workers copy nothing by reading them."""

import os
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import numpy.typing as npt

NamedArrays = Mapping[str, npt.NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Texts:
    data: bytes
    offsets: npt.NDArray[np.int64]
    """Where each text starts, and then where the last ends."""

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        if isinstance(texts, cls):
            return texts
        data, offsets = bytearray(), array("q", [0])
        for text in texts:
            data += os.fsencode(text)
            offsets.append(len(data))
        return cls(bytes(data), np.array(offsets, np.int64))

    @classmethod
    def joined(cls, parts: Sequence["Texts"]) -> Self:
        lengths = np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])
        return cls(b"".join(part.data for part in parts), np.cumsum(lengths))

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, name: str) -> Self:
        return cls(arrays[f"{name}.data"].tobytes(), arrays[f"{name}.offsets"])

    def as_arrays(self, name: str) -> dict[str, npt.NDArray[Any]]:
        return {f"{name}.data": np.frombuffer(self.data, np.uint8), f"{name}.offsets": self.offsets}

    def where(self, kept: npt.NDArray[np.bool_]) -> Self:
        lengths = np.diff(self.offsets)
        data = np.frombuffer(self.data, np.uint8)[np.repeat(kept, lengths)]
        return type(self)(data.tobytes(), np.cumsum(np.append(0, lengths[kept])))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self.data[self.offsets[index] : self.offsets[index + 1]])

    def __iter__(self) -> Iterator[str]:
        return (os.fsdecode(self.data[start:end]) for start, end in pairwise(self.offsets.data))

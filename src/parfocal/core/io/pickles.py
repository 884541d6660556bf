"""Reading pickles of arrays, without running what a pickle may ask for."""

import pickle
import pickletools
from collections.abc import Iterator
from typing import IO, Any

import numpy as np


def operations(file: IO[bytes]) -> Iterator[tuple[str, int]]:
    """The name and offset of each step of a pickle, none of which is carried out."""
    for count, (operation, argument, offset) in enumerate(pickletools.genops(file)):
        # The unpickler makes room for as many objects as this number says, so one damaged byte can cost gigabytes.
        if operation.name in ("PUT", "LONG_BINPUT") and isinstance(argument, int) and argument > count + 1:
            raise pickle.UnpicklingError(f"it is damaged at offset {offset}")
        yield operation.name, offset or 0


class ArraysOnly(pickle.Unpickler):
    """Builds NumPy arrays and plain containers, and imports nothing else."""

    def __init__(self, file: IO[bytes], *, encoding: str) -> None:
        start = file.tell()
        for _ in operations(file):
            pass
        file.seek(start)
        super().__init__(file, encoding=encoding)

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy":
            sample = np.zeros(1)
            allowed = (np.ndarray, np.dtype, sample.__reduce_ex__(2)[0], sample.__reduce_ex__(5)[0])
            if found := next((maker for maker in allowed if getattr(maker, "__name__", None) == name), None):
                return found
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in old protocols
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to import {module}.{name}, and Parfocal runs no pickled code")

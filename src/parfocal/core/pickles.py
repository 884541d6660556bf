"""Reading pickles of arrays, without running what a pickle may ask for."""

import pickle
from typing import Any

import numpy as np


class ArraysOnly(pickle.Unpickler):
    """Builds NumPy arrays and plain containers, and imports nothing else."""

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

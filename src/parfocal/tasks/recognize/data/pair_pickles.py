"""insightface's `.bin` files: a pickle of encoded images, two for each pair, and of the pairs' flags."""

import hashlib
import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from PIL import Image

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.pickles import operations
from parfocal.data.dataset import Dataset
from parfocal.data.decode.decoder import open_image
from parfocal.tasks.recognize.data.pairs import PairedImages

_IMPORTING = ("GLOBAL", "STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4")


@dataclass(frozen=True)
class _Encoded:
    origin: Path
    images: Sequence[bytes]

    def name(self, index: int) -> str:
        return f"{self.origin}#{index}"

    def open(self, index: int) -> Image.Image:
        return open_image(io.BytesIO(self.images[index]))

    def identity(self) -> bytes:
        return hashlib.sha256(b"".join(self.images)).digest()


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to import {module}.{name}")


def read_pair_pickle(path: Path) -> PairedImages:
    match _load(path):
        case [[*images], [*same]] if (
            len(images) == 2 * len(same)
            and all(isinstance(image, bytes | bytearray) for image in images)
            and all(flag in (0, 1) for flag in same)
        ):
            places = dict[bytes, int]()  # the same image is in many pairs
            pairs = [places.setdefault(bytes(image), len(places)) for image in images]
            dataset = Dataset.from_names(str(path), _Encoded(path, list(places)), [""] * len(places))
            return PairedImages.of(dataset, np.reshape(pairs, (-1, 2)), same)
    raise BadInputError(f"{path} should hold two lists: encoded images, two for each pair, and the pairs' flags.")


def _load(path: Path) -> Any:
    offset = 0
    try:
        data = path.read_bytes()
        for operation, offset in operations(io.BytesIO(data)):
            if operation in _IMPORTING:
                raise BadInputError(
                    f"{path}, at offset {offset}: the pickle asks to import something, and Parfocal never runs pickled "
                    "code. Where you trust the file, save its lists again as plain bytes and booleans, with protocol 4."
                )
        return _PlainUnpickler(io.BytesIO(data), encoding="bytes").load()
    except BadInputError:
        raise
    except Exception as error:
        raise BadInputError(f"{path}, after offset {offset}: not a whole pickle ({first_line(error)}).") from error

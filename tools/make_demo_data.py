"""Write the demo's Fashion-MNIST subset from the files of Debian's `dataset-fashion-mnist` package.

It takes the first images of each class from the training file. The official test set is not used.

    python tools/make_demo_data.py /usr/share/datasets/fashion-mnist
"""

import gzip
import struct
import sys
from pathlib import Path

import numpy as np

from parfocal.config.loader import BUNDLED
from parfocal.data.readers import idx

PER_CLASS = {"train": 560, "val": 100}


def write_idx(path: Path, array: np.ndarray) -> None:
    header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes(), mtime=0))


def main(source: Path) -> None:
    full = idx.read_split(source / "train-images-idx3-ubyte.gz")
    by_class = np.stack([np.flatnonzero(full.labels == label) for label in range(10)])
    taken = 0
    for split, count in PER_CLASS.items():
        chosen = np.sort(by_class[:, taken : taken + count], axis=None)
        taken += count
        pixels = np.stack([np.asarray(full.open(index)) for index in chosen])
        write_idx(BUNDLED / "fashion" / f"{split}-images-idx3-ubyte.gz", pixels)
        write_idx(BUNDLED / "fashion" / f"{split}-labels-idx1-ubyte.gz", full.labels[chosen])


if __name__ == "__main__":
    main(Path(sys.argv[1]))

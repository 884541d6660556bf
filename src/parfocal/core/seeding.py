"""Every random choice follows from the recipe's seed and from what the choice is for."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(seed: int, *purpose: int | str) -> int:
    """A 63-bit seed that is independent of those for any other purpose."""
    text = "/".join(str(part) for part in (seed, *purpose))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def numpy_random(seed: int, *purpose: int | str) -> np.random.RandomState:
    """NumPy's legacy generator, because it alone promises the same numbers in every release."""
    return np.random.RandomState(derive_seed(seed, *purpose) % 2**32)


def seed_globals(seed: int) -> None:
    """Seed Python, NumPy and torch on the CPU: other people's transforms and models draw from all three."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is far slower, as it also visits every device


@contextmanager
def borrowed_globals(seed: int | None = None) -> Iterator[None]:
    """Use the global generators, and hand them back as they were."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    if seed is not None:
        seed_globals(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)

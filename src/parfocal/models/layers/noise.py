"""Random numbers that are a pure function of a key, the same on every device.

They have 32 bits and are held in 64, so that no product overflows, which a compiler may assume. The arithmetic serves
NumPy's arrays on the host and PyTorch's tensors alike.
"""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from parfocal.core.seeding import derive_seed
from parfocal.core.system.transfers import upload

Numbers = TypeVar("Numbers", Tensor, np.ndarray[Any, Any])

_ALL_BITS = 2**32 - 1
_BLOCK, _START_BITS = 16, 18
"""A mask starts at one of 2^18 blocks of 16 coins."""
_TABLE_KEYS = (0x243F6A88, 0x85A308D3)
_MOST_TABLES = 64


def sample_keys(seed: int, positions: range, views: range) -> Tensor:
    """(2, views × samples): one key per row of a pass, from its sample's place in the stream and its view."""
    keys = [derive_seed(seed, "layers", position, view) for view in views for position in positions]
    return torch.from_numpy(np.array(keys, "<i8").view("<u4").reshape(-1, 2).T.astype(np.int64, order="C"))


def keyed_numbers(keys: Numbers, salt: Any, places: Any) -> Numbers:
    """Uniform below 2^32. Each of the two `keys`, the salt and the places in the rows are broadcast together."""
    return _hashed(places, _scrambled(keys[0] ^ salt, 0), _scrambled(keys[1] ^ salt, 0))  # type: ignore[no-any-return]


def as_coins(numbers: Numbers, chance: float) -> Numbers:
    return numbers < (2**32 if chance >= 1 else min(round(chance * 2**32), _ALL_BITS))


def as_uniform(numbers: Tensor) -> Tensor:
    """float32, strictly between 0 and 1."""
    return ((numbers >> 9).float() + 0.5) / 2**23


def as_starts(numbers: Numbers) -> Numbers:
    """For `CoinTables`."""
    return numbers >> (32 - _START_BITS)  # type: ignore[no-any-return]


class CoinTables:
    """A row's mask is a stretch of one endless, fixed series of coins. To copy that costs far less than to hash it."""

    def __init__(self) -> None:
        self._tables: dict[float, tuple[Tensor, Tensor]] = {}

    def coins(self, starts: Tensor, count: int, chance: float) -> Tensor:
        """bool, (rows, count)."""
        if torch.compiler.is_compiling():  # it fuses the hash with whatever reads the mask
            places = starts[:, None] * _BLOCK + torch.arange(count, device=starts.device)
            return as_coins(_hashed(places, *_TABLE_KEYS), chance)  # type: ignore[no-any-return]
        blocks = -(-count // _BLOCK)
        table, offsets = self._table(chance, blocks, starts.device)
        return table.index_select(0, (starts[:, None] + offsets[:blocks]).flatten()).view(len(starts), -1)[:, :count]

    def _table(self, chance: float, blocks: int, device: torch.device) -> tuple[Tensor, Tensor]:
        if chance not in self._tables or len(self._tables[chance][1]) < blocks:
            if len(self._tables) >= _MOST_TABLES:  # a schedule may change the chance in every step
                self._tables.clear()
            coins = as_coins(_hashed(np.arange((2**_START_BITS + blocks) * _BLOCK), *_TABLE_KEYS), chance)
            table = upload(torch.from_numpy(coins).view(-1, _BLOCK), device)
            self._tables[chance] = table, torch.arange(blocks, device=device)
        return self._tables[chance]


def _hashed(places: Any, first_key: Any, second_key: Any) -> Any:
    return _scrambled((places * 0x9E3779B9 + first_key) & _ALL_BITS, second_key) ^ 2**31


def _scrambled(bits: Any, key: Any) -> Any:
    """Two rounds of xor-shift and multiply."""
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD & _ALL_BITS
    return (bits ^ (bits >> 15) ^ key) * 0x735A2D97 & _ALL_BITS

"""Random numbers that are a pure function of a key, the same on every device."""

import math

import numpy as np
import torch
from torch import Tensor

from parfocal.core.seeding import derive_seed

_VALUES_IN_CACHE = 1 << 17
_ODD_MULTIPLIERS = (-0x61C88647, 0x21F0AAAD, 0x735A2D97)


def sample_keys(seed: int, positions: range, views: range) -> Tensor:
    """int32, (views × samples, 2): one key per row of a pass, from its sample's place in the stream and its view."""
    keys = [derive_seed(seed, "layers", position, view) for view in views for position in positions]
    return torch.from_numpy(np.array(keys, "<i8").view("<i4").reshape(-1, 2))


@torch.library.custom_op("parfocal::keyed_bits", mutates_args=())
def keyed_bits(keys: Tensor, salt: Tensor, count: int) -> Tensor:
    """int32, (rows, count): uniform over all 32-bit values. An operator, as compilers may assume no overflow."""
    row_keys = _scrambled(keys ^ salt, 0)
    counter = torch.arange(count, dtype=torch.int32, device=keys.device).mul_(_ODD_MULTIPLIERS[0])
    bits = counter + row_keys[:, :1]
    rows_at_once = max(1, _VALUES_IN_CACHE // max(1, count)) if keys.is_cpu else max(1, len(keys))
    for piece, piece_keys in zip(bits.split(rows_at_once), row_keys.split(rows_at_once), strict=True):
        _scrambled(piece, piece_keys[:, 1:])
    return bits


@keyed_bits.register_fake
def _(keys: Tensor, salt: Tensor, count: int) -> Tensor:
    return keys.new_empty(keys.shape[0], count)


def keyed_coins(keys: Tensor, salt: Tensor, shape: tuple[int, ...], chance: float) -> Tensor:
    """bool: true with this chance. The first axis of `shape` is a multiple of the rows of `keys`."""
    bits: Tensor = keyed_bits(keys, salt, math.prod(shape) // keys.shape[0]).view(shape)
    return bits >= -(2**31) if chance >= 1 else bits < min(round(chance * 2**32), 2**32 - 1) - 2**31


def keyed_uniform(keys: Tensor, salt: Tensor, shape: tuple[int, ...]) -> Tensor:
    """float32, strictly between 0 and 1."""
    bits: Tensor = keyed_bits(keys, salt, math.prod(shape) // keys.shape[0]).view(shape)
    return ((bits >> 9) + (2**22 + 0.5)).float() / 2**23


def _scrambled(bits: Tensor, key: Tensor | int) -> Tensor:
    """Two rounds of xor-shift and multiply, in place. The masks make int32's shifts logical."""
    bits ^= (bits >> 16).bitwise_and_(0xFFFF)
    bits *= _ODD_MULTIPLIERS[1]
    bits ^= (bits >> 15).bitwise_and_(0x1FFFF)
    bits ^= key
    bits *= _ODD_MULTIPLIERS[2]
    return bits

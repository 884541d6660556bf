"""Dropout and stochastic depth that follow from the sample, the view and the layer, whatever the batch around them.

The modules that draw are found by watching one forward pass. Inside those, PyTorch's random functions are answered
from each row's key. The network's code and names stay as they are.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from parfocal.core.seeding import derive_seed
from parfocal.core.system.transfers import upload
from parfocal.models.layers.noise import CoinTables, as_coins, as_starts, as_uniform, keyed_numbers

_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_FIRST_DRAW = 1


class _Masked(torch.autograd.Function):
    """One kernel each way and only the mask kept, as in PyTorch's own dropout."""

    @staticmethod
    def forward(context: Any, input: Tensor, kept: Tensor, scale: float) -> Tensor:
        context.save_for_backward(kept)
        context.scale = scale
        return torch.ops.aten.native_dropout_backward(input, kept, scale)  # type: ignore[no-any-return]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.aten.native_dropout_backward(gradient, *context.saved_tensors, context.scale), None, None


class _Draw:
    """One call of a random function. Each public method mirrors that function's arguments."""

    def __init__(self, layer: "_KeyedForward", keys: Tensor, number: int) -> None:
        self._layer, self._keys, self._number = layer, keys, number
        self._ahead = layer.ahead if number == _FIRST_DRAW else None

    def _per_row(self, shape: Sequence[int]) -> int:
        if not shape or shape[0] % self._keys.shape[1]:
            raise _NotBySampleError
        return math.prod(shape) // self._keys.shape[1]

    def _numbers(self, count: int) -> Tensor:
        """(rows, count)."""
        if count == 1 and self._ahead is not None:
            return self._ahead[0, :, None]
        places = torch.arange(count, device=self._keys.device)
        return keyed_numbers(self._keys[..., None], self._layer.salt + self._number, places)

    def _coins(self, shape: Sequence[int], chance: float) -> Tensor:
        count, tables = self._per_row(shape), self._layer.layers.tables
        if count <= 1 or tables is None:
            return as_coins(self._numbers(count), chance).view(shape)
        starts = as_starts(self._numbers(1)[:, 0]) if self._ahead is None else self._ahead[1]
        return tables.coins(starts, count, chance).reshape(shape)

    def _drop(self, input: Tensor, shape: Sequence[int], p: float) -> Tensor:
        kept, scale = self._coins(shape, 1 - p), 1 / (1 - p) if p < 1 else 0.0
        if torch.compiler.is_compiling() or kept.shape != input.shape:
            return input * kept * scale
        return _Masked.apply(input, kept, scale)  # type: ignore[no-any-return]

    def dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return self._drop(input, input.shape, p)

    def channel_dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return self._drop(input, (*input.shape[:2], *[1] * (input.ndim - 2)), p)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if is_causal or enable_gqa:
            raise _NotBySampleError
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
        if attn_mask is not None:
            scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        return self.dropout(scores.softmax(-1), dropout_p).to(value.dtype) @ value

    def bernoulli_(self, target: Tensor, p: float | Tensor = 0.5, *, generator: object = None) -> Tensor:
        if isinstance(p, Tensor):
            return target.copy_(self._uniform(target.shape) < p)
        return target.copy_(self._coins(target.shape, p))

    def uniform_(self, target: Tensor, low: float = 0.0, high: float = 1.0, *, generator: object = None) -> Tensor:
        return target.copy_(low + (high - low) * self._uniform(target.shape))

    def rand(self, *sizes: Any, size: Any = None, dtype: torch.dtype | None = None, **_: object) -> Tensor:
        return self._uniform(_shape(sizes, size)).to(dtype or torch.get_default_dtype())

    def randn(self, *sizes: Any, size: Any = None, dtype: torch.dtype | None = None, **_: object) -> Tensor:
        return self._normal(_shape(sizes, size)).to(dtype or torch.get_default_dtype())

    def rand_like(self, input: Tensor, *, dtype: torch.dtype | None = None, **_: object) -> Tensor:
        return self._uniform(input.shape).to(dtype or input.dtype)

    def randn_like(self, input: Tensor, *, dtype: torch.dtype | None = None, **_: object) -> Tensor:
        return self._normal(input.shape).to(dtype or input.dtype)

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        return as_uniform(self._numbers(self._per_row(shape))).view(shape)

    def _normal(self, shape: Sequence[int]) -> Tensor:
        return torch.erfinv(2 * self._uniform(shape) - 1) * math.sqrt(2)


class _NotBySampleError(Exception):
    """The draw has no row for each sample, so it is left to PyTorch's generator."""


_ANSWERS: dict[Any, str] = {
    functional.dropout: "dropout",
    functional.dropout1d: "channel_dropout",
    functional.dropout2d: "channel_dropout",
    functional.dropout3d: "channel_dropout",
    functional.scaled_dot_product_attention: "attention",
    Tensor.bernoulli_: "bernoulli_",
    Tensor.uniform_: "uniform_",
    torch.rand: "rand",
    torch.randn: "randn",
    torch.rand_like: "rand_like",
    torch.randn_like: "randn_like",
}
_FUNCTIONS = {function.__name__: function for function in _ANSWERS}


def draws_at_random(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call is one that keys can answer."""
    answer = _ANSWERS.get(function)
    if answer in ("dropout", "channel_dropout"):
        given = {"p": 0.5, "training": True, **dict(zip(("input", "p", "training"), args, strict=False)), **kwargs}
        return bool(given["training"] and given["p"] > 0)
    if answer == "attention":
        return bool({**dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)), **kwargs}.get("dropout_p", 0) > 0)
    return answer is not None


class RandomLayers:
    """Gives the drawing modules of one network the keys of the rows that are passing through it."""

    def __init__(self, network: nn.Module, calls: Mapping[str, int], masks: str = "table") -> None:
        """`calls` names the modules that draw, and how often each is called in one forward pass.

        `masks` is `train.masks`.
        """
        self.keys: Tensor | None = None
        self.calls: Counter[str] = Counter()
        self.tables = CoinTables() if masks == "table" else None
        self._layers: list[_KeyedForward] = []
        for name, count in calls.items():
            module = network.get_submodule(name)
            module.forward = layer = _KeyedForward(self, name, module.forward, count)
            self._layers.append(layer)
        self._first_salts = np.array([_salt(name) + _FIRST_DRAW for name in calls], np.int64)

    def on_device(self, keys: Tensor, device: torch.device) -> Tensor:
        """The keys, and for each layer the number that starts its first draw and what follows from that.

        Most layers need no more. The host hashes these in a moment, where a device would launch hundreds of kernels.
        """
        numbers = keyed_numbers(keys.numpy(), self._first_salts[:, None], 0)
        ahead = np.stack([numbers, as_starts(numbers)], 1).reshape(-1, keys.shape[1])
        return upload(torch.from_numpy(np.concatenate([keys.numpy(), ahead])), device)

    @contextmanager
    def keyed(self, keys: Tensor | None, calls: Mapping[str, int] | None = None) -> Iterator[None]:
        """One forward pass. A recomputation gives the `calls` that had been made when it first ran."""
        outer = self.keys, self.calls
        self._hand_out(keys, Counter(calls))
        try:
            yield
        finally:
            self._hand_out(*outer)

    def _hand_out(self, keys: Tensor | None, calls: Counter[str]) -> None:
        self.keys, self.calls = keys, calls
        ahead = () if keys is None else keys.split(2)[1:]
        for layer, own in zip_longest(self._layers, ahead):
            layer.ahead = own


def _salt(name: str) -> int:
    return derive_seed(0, name) % 2**30


class _KeyedForward:
    def __init__(self, layers: RandomLayers, name: str, forward: Callable[..., Any], calls: int) -> None:
        self.layers, self.name, self.forward, self.counts_calls = layers, name, forward, calls > 1
        # Tensors, so that compiled blocks can share their code. The salt has no axes, and so may stay on the CPU.
        self.salt = torch.tensor(_salt(name), device="cpu")
        self.ahead: Tensor | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = 0
        if self.counts_calls:
            call = self.layers.calls[self.name]
            self.layers.calls[self.name] += 1
        with _Answering(self, first_draw=call << 12):
            return self.forward(*args, **kwargs)

    def answer(self, function: Any, draw: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if (keys := self.layers.keys) is not None:
            try:
                return getattr(_Draw(self, keys[:2], draw), _ANSWERS[function])(*args, **kwargs)
            except _NotBySampleError:
                pass
        return function(*args, **kwargs)

    def answer_traced(self, function_name: str, draw: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.answer(_FUNCTIONS[function_name], draw, args, kwargs)


class _Answering(TorchFunctionMode):
    def __init__(self, owner: _KeyedForward, first_draw: int) -> None:
        super().__init__()
        self._owner, self._draw = owner, first_draw

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not draws_at_random(func, args, kwargs):
            return func(*args, **kwargs)
        self._draw += 1
        if args and isinstance(args[0], fx.Proxy):  # the module is being cut into pipeline stages
            traced = (func.__name__, self._draw, args, kwargs)
            return args[0].tracer.create_proxy("call_function", self._owner.answer_traced, traced, {})
        return self._owner.answer(func, self._draw, args, kwargs)


def _shape(sizes: tuple[Any, ...], size: Any) -> Sequence[int]:
    """A shape may be given as numbers, as one sequence, or by keyword."""
    return tuple(size if size is not None else sizes[0] if sizes and not isinstance(sizes[0], int) else sizes)

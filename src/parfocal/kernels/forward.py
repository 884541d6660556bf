"""Replacing what one module computes, while its class, its names and its hooks stay."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

_METHODS = ("forward", "_conv_forward")


def replace_forward(module: nn.Module, function: Callable[..., Any], *bound: Any, method: str = "forward") -> None:
    """From now on the module calls `function(*bound, *args, **kwargs)`. To wrap its present forward, bind that.

    Unlike a closure, what is bound follows the module into a deep copy.
    """
    vars(module)[method] = partial(function, *bound)


@contextmanager
def replacements_undone(modules: Iterable[nn.Module]) -> Iterator[None]:
    """After the block, these compute as they did before it."""
    before = [(vars(module), name, vars(module).get(name)) for module in modules for name in _METHODS]
    try:
        yield
    finally:
        for own, name, method in before:
            own.pop(name, None)
            own.update({name: method} if method else {})

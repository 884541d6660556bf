"""Replacing what one module computes, while its class, its names and its hooks stay."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


def replace_forward(module: nn.Module, function: Callable[..., Any], *bound: Any, method: str = "forward") -> None:
    """From now on the module calls `function(*bound, *args, **kwargs)`. To wrap its present forward, bind that.

    Unlike a closure, what is bound follows the module into a deep copy.
    """
    vars(module)[method] = partial(function, *bound)

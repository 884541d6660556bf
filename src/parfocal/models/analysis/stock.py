"""Whether a module is known to compute what its library wrote. A fast path is exact only for such a one."""

from typing import Any, TypeGuard, TypeVar

from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)

_LIBRARIES = ("torch", "torchvision", "timm", "parfocal")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def is_unchanged(module: nn.Module) -> bool:
    """Its classes are a library's, and nobody has replaced a method, on them or on the module."""
    kind = type(module)
    if any(callable(value) and hasattr(kind, name) for name, value in vars(module).items()):
        return False
    own_classes = [one for one in kind.__mro__ if issubclass(one, nn.Module) and one is not nn.Module]
    return all(_is_of_a_library(part) for one in own_classes for part in (one, *vars(one).values()))


def is_stock(module: nn.Module) -> bool:
    """Unchanged and without hooks, so that a call of it may be skipped, or given other inputs."""
    return is_unchanged(module) and not has_hooks(module)


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, hooks) for hooks in _HOOKS)


def is_exactly(module: nn.Module, kind: type[M]) -> TypeGuard[M]:
    """Of that very class and unchanged, so that its `forward` may be replaced by an equal one."""
    return type(module) is kind and is_unchanged(module)


def are_plain(*tensors: Tensor) -> bool:
    """No tensor subclass would have PyTorch compute something else from them."""
    return all(type(one) in (Tensor, nn.Parameter) for one in tensors)


def _is_of_a_library(part: Any) -> bool:
    part = getattr(part, "__func__", None) or getattr(part, "func", part)
    if not callable(part):
        return True
    # `functools.wraps` copies `__module__`, and not the globals.
    home = getattr(part, "__globals__", {}).get("__name__") or getattr(part, "__module__", "")
    return str(home).partition(".")[0] in _LIBRARIES

"""Reading a PyTorch file that also pickles objects, such as settings and logs. Nothing that it names is imported."""

import inspect
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import torch

_TENSOR_MAKERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


class PickledCodeError(pickle.UnpicklingError):
    """Its text is the name of what the file needs."""


class StandIn(dict[Any, Any]):
    """Takes the place of any object, and does nothing. It keeps a mapping's items, which may be tensors."""

    origin: ClassVar[tuple[str, str]]
    is_network = False
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *_: object, **__: object) -> Self:
        if _is_action(*cls.origin):
            raise PickledCodeError(".".join(cls.origin))
        return super().__new__(cls)

    def __call__(self, *_: object, **__: object) -> Self:
        return self

    def __init__(self, *_: object, **__: object) -> None:
        return

    append = extend = add = __init__

    def __setstate__(self, state: object) -> None:
        self.is_network = isinstance(state, dict) and "_modules" in state


def load_pytorch(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # not TorchScript, which is refused with another error and would be run below
        module = SimpleNamespace(__name__=__name__, Unpickler=_TensorsOnly, load=_load_one)
        return torch.load(path, map_location="cpu", weights_only=False, pickle_module=module)


def _load_one(file: Any, **options: Any) -> Any:
    return _TensorsOnly(file, **options).load()


class _TensorsOnly(pickle.Unpickler):
    def load(self) -> Any:
        # In the old format, PyTorch would compare a network's class with its source, and may write a patch file.
        if storage := getattr(self, "persistent_load", None):
            self.persistent_load = lambda pid: storage(pid) if pid[0] == "storage" else pid[1]  # type: ignore[method-assign]
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        module = "builtins" if module == "__builtin__" else module
        if module == "torch._utils" and name in _TENSOR_MAKERS:
            return _sealed(getattr(torch._utils, name))
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        match module, name:
            case "torch.storage", "UntypedStorage":
                return SimpleNamespace(dtype=torch.uint8)
            case "torch._utils", "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type_v2":
                return lambda make, _, arguments, __: make(*arguments)
            case "builtins", "getattr":  # how old protocols name a method or a nested class
                return lambda owner, inner: _stand_in(owner.origin[0], f"{owner.origin[1]}.{inner}")
        return _stand_in(module, name)


def _sealed(function: Callable[..., Any]) -> Callable[..., Any]:
    """A pickle can set the attributes of what it is given."""
    return lambda *arguments: function(*arguments)


def _stand_in(module: str, name: str) -> type[StandIn]:
    return type("StandIn", (StandIn,), {"origin": (module, name)})


def _is_action(module: str, name: str) -> bool:
    """Objects are rebuilt by classes and private helpers. A file that calls `os.system` was tampered with."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = inspect.getattr_static(found, part, None)
    is_public = not any(part.startswith("_") for part in f"{module}.{name}".split("."))
    return is_public and module.partition(".")[0] in sys.stdlib_module_names and inspect.isroutine(found)

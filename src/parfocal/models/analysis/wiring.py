"""Which layers hand their output to one other layer and to nothing else, as one watched forward pass shows."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from parfocal.core.contracts import Tensors, call_network
from parfocal.core.seeding import borrowed_globals
from parfocal.models.analysis.stock import is_unchanged

_OUTSIDE = "the caller"


def sole_readers(network: nn.Module, inputs: Tensors, *, as_it_is: bool = False) -> dict[str, str]:
    """In evaluation, or in the modes that the modules are in. Only where one module of a library calls both, as other
    code may take another way with other images."""
    if not any(isinstance(module, _BatchNorm) for module in network.modules()):
        return {}
    watch, modes = _Watch(), {module: module.training for module in network.modules()}
    with ExitStack() as stack, torch.no_grad(), borrowed_globals(0):
        for name, module in network.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(watch.enter, name)))
            stack.enter_context(module.register_forward_hook(watch.leave))
            stack.callback(setattr, module, "training", modes[module])
            module.training &= as_it_is
        with watch:
            watch.note_reads(call_network(network, inputs), _OUTSIDE)
    pairs = ((maker, *readers) for maker, readers in watch.readers.items() if len(readers) == 1)
    return {
        maker: reader
        for maker, reader in pairs
        if watch.calls[maker] == watch.calls[reader] and watch.callers[maker] == watch.callers[reader]
        if all(is_unchanged(network.get_submodule(caller)) for caller in watch.callers[maker])
    }


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._inside, self._makers = [""], WeakIdKeyDictionary()
        self.readers, self.callers = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        self.calls = Counter[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note_reads((args, kwargs), self._inside[-1])
        return func(*args, **(kwargs or {}))

    def note_reads(self, values: Any, reader: str) -> None:
        for value in tree_leaves(values):
            if isinstance(value, Tensor) and value in self._makers:
                self.readers[self._makers[value]].add(reader)

    def enter(self, name: str, module: nn.Module, inputs: object) -> None:
        # It may hand its input on untouched this time, as dropout does. Only a library's container never reads it.
        if not (next(module.children(), None) is not None and is_unchanged(module)):
            self.note_reads(inputs, name)
        self.calls[name] += 1
        self.callers[name].add(self._inside[-1])
        self._inside.append(name)

    def leave(self, module: nn.Module, _: object, output: Any) -> None:
        name = self._inside.pop()
        if isinstance(output, Tensor) and (
            isinstance(module, nn.Conv2d | _BatchNorm | nn.Identity) or hasattr(module, "inplace")
        ):
            self._makers[output] = name

"""Each layer's mean squared output: enough to tell where two forward passes part, and it adds up over any layout."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

Energies = dict[str, tuple[float, int]]
"""The sum of squares and the count of each layer's outputs, in the order in which the layers finish."""


@contextmanager
def watching(network: nn.Module | None, but: Collection[nn.Module] = ()) -> Iterator[Energies]:
    energies: Energies = {}
    modules = network.named_modules() if network is not None else ()
    names = {module: name or "the network" for name, module in modules if module not in but}

    def note(module: nn.Module, _: object, output: object) -> None:
        if module in names and isinstance(output, Tensor) and torch.is_grad_enabled():  # which leaves out trial passes
            total, count = energies.get(names[module], (0.0, 0))
            energies[names[module]] = total + float(output.detach().float().square().sum()), count + output.numel()

    # A hook on a module itself would turn off the fast paths, which are on trial too.
    with register_module_forward_hook(note) if names else nullcontext():
        yield energies


def first_to_depart(parts: Iterable[Energies], reference: Mapping[str, tuple[float, int]], limit: float) -> str | None:
    parts = list(parts)
    for name, (total, count) in reference.items():
        if seen := [part[name] for part in parts if name in part]:
            mean = sum(squares for squares, _ in seen) / sum(number for _, number in seen)
            if not abs(mean - total / count) <= limit * total / count:
                return name
    return None

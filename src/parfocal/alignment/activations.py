"""Each layer's mean squared output: enough to tell where two forward passes part, and it adds up over any layout."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

Energies = dict[str, tuple[float, int]]
"""The sum of squares and the count of each layer's outputs, in the order in which the layers finish."""


@contextmanager
def watching(network: nn.Module | None) -> Iterator[Energies]:
    energies: Energies = {}

    def note(name: str, _: nn.Module, __: object, output: object) -> None:
        if isinstance(output, Tensor) and torch.is_grad_enabled():  # which leaves out trial passes
            total, count = energies.get(name, (0.0, 0))
            energies[name] = total + float(output.detach().float().square().sum()), count + output.numel()

    with ExitStack() as stack:
        for name, module in network.named_modules() if network is not None else ():
            stack.enter_context(module.register_forward_hook(partial(note, name or "the network")))
        yield energies


def first_to_depart(parts: Iterable[Energies], reference: Mapping[str, tuple[float, int]], limit: float) -> str | None:
    parts = list(parts)
    for name, (total, count) in reference.items():
        if seen := [part[name] for part in parts if name in part]:
            mean = sum(squares for squares, _ in seen) / sum(number for _, number in seen)
            if not abs(mean - total / count) <= limit * total / count:
                return name
    return None

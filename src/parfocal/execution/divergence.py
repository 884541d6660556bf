"""Finding where values stop being finite."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from parfocal.distributed.process_group import ProcessGroup
from parfocal.distributed.shards import local


def first_non_finite(
    network: nn.Module, weights: Mapping[str, Tensor], process_group: ProcessGroup, repeat: Callable[[], Tensor]
) -> str:
    """Repeat the failed step's passes under watch, and say in words where it went wrong. `repeat` gives the loss."""
    layers: list[str] = []

    def watch(name: str, module: nn.Module, _: Any, output: Any) -> None:
        if not layers and not all(leaf.isfinite().all() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)):
            layers.append(f"{name or 'the network'} ({type(module).__name__})")

    with ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        for name, module in network.named_modules():
            stack.enter_context(module.register_forward_hook(partial(watch, name)))
        loss = repeat()
    gradients = [name for name, w in weights.items() if w.grad is not None and not local(w.grad).isfinite().all()]
    findings = process_group.gather((layers, gradients))  # ranks are in the order of the stages
    if layer := next((found[0] for found, _ in findings if found), None):
        return f"The first layer whose output is not finite is {layer}."
    if not loss.isfinite():
        return "The network's output is finite, and the loss computed from it is not."
    if weight := next((found[-1] for _, found in reversed(findings) if found), None):
        return f"The loss is finite; going backward, the first gradient that is not is that of {weight}."
    return "Every gradient is finite, but their norm is too large to hold."

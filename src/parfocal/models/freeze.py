"""Parts of a network that training leaves alone."""

from collections.abc import Collection, Sequence

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from parfocal.core.errors import BadInputError
from parfocal.core.patterns import is_inside, select

BACKBONE = "backbone"
_FROZEN = "parfocal_frozen_statistics"


def freeze(network: nn.Module, patterns: Sequence[str], heads: Collection[str] = ()) -> None:
    """Where no module has the name, `backbone` is all outside the `heads`."""
    tensors = [name for name, _ in (*network.named_parameters(), *network.named_buffers())]
    frozen: set[str] = set()
    if heads and BACKBONE in patterns and not hasattr(network, BACKBONE):
        frozen = {name for name in tensors if not any(is_inside(name, head) for head in heads)}
        patterns = [pattern for pattern in patterns if pattern != BACKBONE]
    frozen |= select(patterns, tensors, "model.freeze")
    for name, parameter in network.named_parameters():
        if name in frozen:
            parameter.requires_grad_(False)
    for name, module in network.named_modules():
        if isinstance(module, _BatchNorm):
            own = [f"{name}.{part}" for part, _ in module.named_parameters(recurse=False)]
            if f"{name}.running_mean" in frozen or (own and frozen.issuperset(own)):
                freeze_statistics(module)
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise BadInputError("model.freeze covers every parameter, so there is nothing to train.")


def freeze_statistics(norm: nn.Module) -> None:
    setattr(norm, _FROZEN, True)
    norm.training = False


def set_training(network: nn.Module, training: bool, exceptions: Sequence[str] = ()) -> None:
    """`network.train(training)`, except that a frozen BatchNorm keeps using its stored statistics.

    The modules named in `exceptions` are in training mode either way, and those inside them are not.
    """
    network.train(training)
    for module in network.modules():
        if getattr(module, _FROZEN, False):
            module.training = False
    for name in exceptions:
        network.get_submodule(name).training = True


def batch_norms(network: nn.Module) -> dict[str, _BatchNorm]:
    """The layers that take statistics from the batch in training."""
    modules = network.named_modules()
    return {name: m for name, m in modules if isinstance(m, _BatchNorm) and not getattr(m, _FROZEN, False)}

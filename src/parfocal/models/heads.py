"""A classifier's head, and the embeddings that go into it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from parfocal.config.sections.quantization import QUANTIZERS
from parfocal.core.errors import BadInputError
from parfocal.models.analysis.stock import is_stock

_APPENDED_TO = "_appended_to"


def head_modules(network: nn.Module, classes: int) -> dict[str, nn.Module]:
    """The modules that turn embeddings into logits: timm's classifier, else the last layer of the right width."""
    modules = dict(network.named_modules())
    if callable(get_classifier := getattr(network, "get_classifier", None)):
        found = get_classifier()
        heads = found if isinstance(found, tuple) else (found,)
    else:
        heads = tuple(module for module in modules.values() if is_linear(module) and len(module.weight) == classes)[-1:]
    return {name: module for name, module in modules.items() if any(module is head for head in heads)}


def is_linear(module: Any) -> bool:
    return isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.kernel_size == (1, 1))


@torch.no_grad()
def scale_head(heads: Iterable[nn.Module], factor: float) -> None:
    for head in heads:
        for parameter in head.parameters():
            parameter.mul_(factor)


def append_module(backbone: nn.Module, name: str, module: nn.Module, **methods: Any) -> None:
    """Make the backbone end in this module, in place. A wrapper would put a prefix before the names that users type."""
    base: Any = type(backbone)

    def forward(self: Any, images: Tensor) -> Tensor:
        return self.get_submodule(name)(self._forward_of_backbone(images))  # type: ignore[no-any-return]

    if hasattr(backbone, name):
        raise BadInputError(f"The network has a module called {name!r}, and the task needs that name. Rename it.")
    if base.forward is not nn.Sequential.forward:  # that one calls every child as it is
        methods |= {"forward": forward, "_forward_of_backbone": base.forward}
        if "forward" in vars(backbone):  # it would hide the new one
            vars(backbone)["_forward_of_backbone"] = vars(backbone).pop("forward")
    backbone.add_module(name, module)
    backbone.__class__ = type(base.__name__, (base,), {"__module__": base.__module__, _APPENDED_TO: base} | methods)


def own_class(network: nn.Module) -> type:
    """The one that it had before a module was appended."""
    return vars(type(network)).get(_APPENDED_TO, type(network))  # type: ignore[no-any-return]


@contextmanager
def without_module(network: nn.Module, name: str) -> Iterator[nn.Module]:
    """Take this child out for a while, and give it."""
    module = network.get_submodule(name)
    setattr(network, name, nn.Identity())
    try:
        yield module
    finally:
        setattr(network, name, module)


class Deployed(nn.Module):
    """A network as it is deployed, which reads no more of it than its outputs and its embeddings."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network


class DeployedBackbone(Deployed):
    """Without classes: images to (embeddings,)."""

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.network(images),)


class WithEmbeddings(Deployed):
    """A classifier: images to (logits, embeddings)."""

    def __init__(self, network: nn.Module, classes: int) -> None:
        super().__init__(network)
        self._head_name = next(iter(head_modules(network, classes)), None)
        self._is_known = hasattr(network, "forward_head") and is_stock(network)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        network: Any = self.network
        if self._is_known and not hasattr(network, QUANTIZERS):  # which act only inside `forward`
            features = network.forward_features(images)
            return network.forward_head(features), _pooled(network.forward_head(features, pre_logits=True))
        if self._head_name is None:
            logits = network(images)
            return logits, logits.clone()
        seen: list[Tensor] = []
        with network.get_submodule(self._head_name).register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            logits = network(images)
        return logits, _pooled(seen[-1] if seen else logits.clone())


class Embeddings(WithEmbeddings):
    def forward(self, images: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(images)[1]


def _pooled(features: Tensor) -> Tensor:
    return torch.flatten(features.mean((2, 3)) if features.ndim == 4 else features, 1)

"""The name of a network that is handed over as an object."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from parfocal.core.in_memory import name_for
from parfocal.models.analysis.stock import is_unchanged

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def network_name(network: nn.Module) -> str:
    """The weights are only a detail: a later process makes the same network with others, and loads the run's."""
    modules = dict(network.named_modules())
    shapes = [(name, tuple(tensor.shape)) for name, tensor in network.state_dict().items()]
    layers = [(name, type(module).__name__) for name, module in modules.items()]
    # A library's own attributes come and go with its releases.
    settings = [(one.extra_repr(), is_unchanged(one) or _attributes(one)) for one in modules.values()]
    behaviour = [(_attributes(one), list(_code(one))) for one in modules.values()]
    texts = (_ADDRESS.sub("", repr(part)).encode() for part in ((layers, shapes), settings, behaviour))
    return name_for(type(network), *texts, _weights_digest(network))


def _attributes(module: nn.Module) -> list[tuple[str, Any]]:
    public = {name: value for name, value in vars(module).items() if name[0] != "_" and name != "training"}
    return sorted((name, value) for name, value in public.items() if _is_plain(value))


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)


def _code(module: nn.Module) -> Iterator[object]:
    """Of its own methods, replaced ones and hooks. A notebook may define two classes of one name."""
    classes = () if is_unchanged(module) else type(module).__mro__[:-2]
    owners: tuple[Any, ...] = (vars(module), module._forward_pre_hooks, module._forward_hooks, *map(vars, classes))
    for function in (value for owner in owners for value in owner.values() if callable(value)):
        if (code := getattr(function, "__code__", None)) is None:
            yield getattr(function, "__name__", type(function).__name__)
        else:
            yield code.co_code, code.co_names, list(filter(_is_plain, code.co_consts))


def _weights_digest(network: nn.Module) -> bytes:
    digest = hashlib.sha256()
    for tensor in (*network.parameters(), *network.buffers()):
        digest.update(bytes([tensor.requires_grad]))
        digest.update(tensor.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()

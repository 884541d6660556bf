"""How data flows through a network in evaluation mode, from watching one pass."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from parfocal.quantization.sites import Call, Site

LAYERS, CLIPS = ("conv2d", "linear"), ("relu", "relu6")
LAYER_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_WEIGHTED = {
    "conv2d": LAYER_ARGUMENTS,
    "linear": LAYER_ARGUMENTS,
    "batch_norm": ("input", "running_mean", "running_var", "weight", "bias"),
    "layer_norm": ("input", "normalized_shape", "weight", "bias"),
}
_KINDS = {
    **dict.fromkeys(["max_pool2d", "flatten", "view", "reshape", "squeeze"], "move"),
    **dict.fromkeys(["silu", "hardswish", "gelu", "tanh", "mish"], "curve"),
    **dict.fromkeys(["sigmoid", "hardsigmoid"], "gate"),
    **dict.fromkeys(["prelu", "leaky_relu"], "slope"),
    **{name: name for name in ("relu", "relu6", "cat", *_WEIGHTED)},
}


@dataclass(eq=False)
class Operation:
    """One call whose result depends on the images."""

    site: Site
    kind: str
    """What quantization knows it as; `other` if nothing."""
    inputs: list["Operation"]
    shape: tuple[int, ...]
    """Of its result."""
    users: list["Operation"] = field(default_factory=list)
    parameters: dict[str, str | None] = field(default_factory=dict)
    """The names of its `weight` and `bias`, if it has them. None for one that is computed or used elsewhere too."""
    weight_shape: tuple[int, ...] = ()
    groups: int = 1

    def __deepcopy__(self, _: object) -> "Operation":
        """It never changes once it is traced, and a copy would recurse as deep as the network is."""
        return self

    @property
    def only_user(self) -> "Operation | None":
        return self.users[0] if len(self.users) == 1 else None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def norm(self) -> "Operation | None":
        """The BatchNorm that folds into this layer."""
        user, has_channels_first = self.only_user, self.kind == "conv2d" or (self.kind == "linear" and self.ndim == 2)
        return user if user is not None and user.kind == "batch_norm" and has_channels_first else None

    @property
    def end(self) -> "Operation":
        """The last of the operations that a runtime fuses with this one."""
        end = self.norm or self
        user = end.only_user
        return user if user is not None and user.kind in CLIPS and self.kind in (*LAYERS, "add") else end

    @property
    def feeds_a_layer(self) -> bool:
        """What goes into the layers that do not is the embedding, which must stay as it is."""
        pending, seen = list(self.users), set()
        while pending:
            if (one := pending.pop()).kind in LAYERS:
                return True
            seen.add(one)
            pending += [user for user in one.users if user not in seen]
        return False


@dataclass(frozen=True)
class Trace:
    operations: list[Operation]
    shared: frozenset[str]
    """Modules without weights that are called more than once, as torchvision's ReLU is."""


def trace(network: nn.Module, images: Tensor) -> Trace:
    calls = Counter[str]()
    with torch.no_grad(), _hooked(network.eval(), lambda name: calls.update([name]), lambda _: None):
        network(images)
    modules = dict(network.named_modules())
    shared = frozenset(name for name, count in calls.items() if count > 1 and not list(modules[name].parameters()))
    tracer = _Tracer(network, images, shared)
    with torch.no_grad(), _hooked(network, tracer.enter, tracer.leave), tracer:
        output = network(images)
    tracer.add(Site("", "output", 0), "other", [output], [])
    sites = Counter(operation.site for operation in tracer.operations)
    for operation in tracer.operations:
        is_norm = isinstance(modules[operation.site.module], _BatchNorm)
        if sites[operation.site] > 1 or (operation.kind == "batch_norm" and not is_norm):
            operation.kind = "other"
        operation.parameters = {
            role: name if name and tracer.uses[name] == 1 else None for role, name in operation.parameters.items()
        }
    return Trace(tracer.operations, shared)


@contextmanager
def _hooked(network: nn.Module, enter: Any, leave: Any) -> Iterator[None]:
    def call(hook: Any, name: str, *_: object) -> None:
        hook(name)

    with ExitStack() as stack:
        for name, module in network.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(call, enter, name)))
            stack.enter_context(module.register_forward_hook(partial(call, leave, name)))
        yield


class _Tracer(TorchFunctionMode):
    def __init__(self, network: nn.Module, images: Tensor, shared: frozenset[str]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.uses = Counter[str]()
        self._names = {id(parameter): name for name, parameter in network.named_parameters()}
        self._shared, self._scopes = shared, list[tuple[str, Counter[str]]]()
        # Each tensor is held, so that its id is not given to another.
        self._makers: dict[int, tuple[Tensor, Operation]] = {}
        self.add(Site("", "images", 0), "other", [], [images])

    def enter(self, name: str) -> None:
        self._scopes.append(self._scopes[-1] if name in self._shared else (name, Counter()))

    def leave(self, _: str) -> None:
        self._scopes.pop()

    def add(self, site: Site, kind: str, taken: list[Tensor], made: list[Tensor]) -> Operation:
        inputs = [self._makers[id(tensor)][1] for tensor in taken if id(tensor) in self._makers]
        self.operations.append(operation := Operation(site, kind, inputs, tuple(made[0].shape) if made else ()))
        for source in inputs:
            source.users.append(operation)
        self._makers |= {id(tensor): (tensor, operation) for tensor in made}
        return operation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        if not self._scopes:
            return call()
        module, calls = self._scopes[-1]
        site, taken = Site(module, call.name, calls[call.name]), _tensors((args, kwargs))
        calls[call.name] += 1
        varying = [tensor for tensor in taken if id(tensor) in self._makers]
        versions, result = {id(tensor): tensor._version for tensor in taken}, call()
        made = [t for t in (*_tensors(result), *taken) if versions.get(id(t)) != t._version]
        if made:
            self.uses.update(self._names[id(tensor)] for tensor in taken if id(tensor) in self._names)
        if varying and made:
            operation = self.add(site, _kind(call, varying, taken, made[0]), taken, made)
            if operation.kind in _WEIGHTED:
                given = call.named(*_WEIGHTED[operation.kind])
                own = {role: given[role] for role in ("weight", "bias") if given.get(role) is not None}
                operation.parameters = {role: self._names.get(id(tensor)) for role, tensor in own.items()}
                operation.weight_shape = tuple(own["weight"].shape) if "weight" in own else ()
                operation.groups = given.get("groups", 1)
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _kind(call: Call, varying: list[Tensor], taken: list[Tensor], result: Tensor) -> str:
    name, is_map = call.name, varying[0].ndim == 4
    if not result.is_floating_point() or not call.args:
        return "other"
    if name in ("add", "mul"):
        return name if len(varying) == 2 and not call.kwargs else "other"
    if name == "cat":
        return name if len(varying) == len(taken) else "other"
    if len(varying) > 1 or varying[0] is not call.args[0]:
        return "other"
    if name == "hardtanh":
        bounds = call.named("input", "min_val", "max_val")
        return "relu6" if (bounds.get("min_val"), bounds.get("max_val")) == (0, 6) else "other"
    if name == "pad":
        given = call.named("input", "pad", "mode", "value")
        return "move" if given.get("mode", "constant") == "constant" and not given.get("value") else "other"
    if name == "mean":
        axes = call.named("input", "dim").get("dim")
        return (
            "pool" if is_map and isinstance(axes, tuple | list) and {axis % 4 for axis in axes} == {2, 3} else "other"
        )
    if name == "adaptive_avg_pool2d":
        return "pool" if is_map and result.shape[2:] == (1, 1) else "other"
    if name == "batch_norm" and call.args[1] is None:  # it has no stored statistics to fold
        return "other"
    return _KINDS.get(name, "other")

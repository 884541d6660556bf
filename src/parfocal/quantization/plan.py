"""Which layers run on integers, and where activations are rounded.

A convolution's input and output are integers. So is what integers alone add, multiply, pool or pass through a curve, if
an integer layer goes on to use it. A linear layer takes integers and gives floats, so a Transformer's residual stream,
norms and attention stay in float.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from parfocal.quantization.graph import Operation, Trace
from parfocal.quantization.sites import Site

_LAYERS = ("conv2d", "linear")
_CLIPS = ("relu", "relu6")
_ON_INTEGERS = (*_CLIPS, "add", "mul", "cat", "pool", "move", "curve", "gate", "slope")
_WEIGHTED_FUNCTIONS = (*_LAYERS, "conv1d", "conv3d", "conv_transpose2d", "multi_head_attention_forward")


@dataclass(frozen=True)
class Point:
    """A place where an activation is rounded."""

    quantizer: str
    role: Literal["plain", "clip", "pool", "again"] = "plain"
    """`clip`: the range does the work of the ReLU here. `again`: the values are on the grid already."""
    ceiling: float | None = None
    ndim: int = 4


@dataclass(frozen=True)
class Layer:
    name: str
    operation: Operation
    norm: Operation | None
    """The BatchNorm that is folded into it."""
    input: Point
    output: str | None
    """The quantizer of its output, if that is rounded."""

    @property
    def ceiling(self) -> float | None:
        """That of the ReLU which follows it, if one does."""
        return {"relu": math.inf, "relu6": 6.0}.get(_end_of(self.operation).kind)

    @property
    def is_depthwise(self) -> bool:
        return self.operation.groups > 1 and self.operation.weight_shape[1] == 1


@dataclass(frozen=True)
class Plan:
    layers: dict[Site, Layer]
    after: dict[Site, Point]
    unsigned: dict[str, bool]
    """Every quantizer of activations, and whether they can never be negative."""
    float_layers: list[str]
    floats_of_integers: set[Site]
    """The float layers whose input is rounded."""


def layer_names(trace: Trace) -> dict[Operation, str]:
    """A layer goes by the name of its module, unless that has several."""
    found = [operation for operation in trace.operations if operation.site.function in _WEIGHTED_FUNCTIONS]
    modules = [operation.site.module for operation in dict.fromkeys(found)]
    return {one: one.site.module if modules.count(one.site.module) == 1 else str(one.site) for one in found}


def make_plan(trace: Trace, keep_float: Collection[str] = ()) -> Plan:
    """With more layers in float, the plan uses only quantizers that the one with fewer has."""
    names = layer_names(trace)
    able = [operation for operation in names if operation.kind in _LAYERS]
    chosen = [operation for operation in able if names[operation] not in keep_float]
    rounded, quantizers = _rounded(trace, chosen), _quantizers(trace, _rounded(trace, able))
    after = {operation.site: _point(operation, quantizers[operation]) for operation in rounded}
    unsigned = {
        quantizers[operation]: _is_unsigned(operation) for operation in trace.operations if operation in rounded
    }
    layers = {}
    for operation in chosen:
        (source,), norm, end = operation.inputs, _norm_of(operation), _end_of(operation)
        point = Point(quantizers.get(source, f"{names[operation]}:input"), "again" if source in rounded else "plain")
        unsigned.setdefault(point.quantizer, _is_unsigned(source))
        layers[operation.site] = Layer(
            names[operation], operation, norm, point, quantizers[end] if end in rounded else None
        )
    floats = [operation for operation in names if operation not in chosen]
    guarded = {operation.site for operation in floats if operation.kind in _LAYERS and operation.inputs[0] in rounded}
    return Plan(layers, after, unsigned, list(dict.fromkeys(map(names.__getitem__, floats))), guarded)


def _norm_of(layer: Operation) -> Operation | None:
    user = layer.only_user
    has_channels_first = layer.kind == "conv2d" or layer.ndim == 2
    return user if user is not None and user.kind == "batch_norm" and has_channels_first else None


def _end_of(operation: Operation) -> Operation:
    """The last of the operations that a runtime fuses with this one."""
    end = (_norm_of(operation) if operation.kind in _LAYERS else None) or operation
    user = end.only_user
    return user if user is not None and user.kind in _CLIPS and operation.kind in (*_LAYERS, "add") else end


def _rounded(trace: Trace, layers: list[Operation]) -> set[Operation]:
    """The operations whose results are integers for all their users."""
    needed = set(layers)
    for operation in reversed(trace.operations):
        if operation.kind in _ON_INTEGERS and not needed.isdisjoint(operation.users):
            needed.add(operation)
    rounded = {_end_of(layer) for layer in layers if layer.kind == "conv2d"}
    for operation in trace.operations:
        if operation in needed and operation.kind in _ON_INTEGERS and rounded.issuperset(operation.inputs):
            rounded.add(_end_of(operation))
    return rounded


def _quantizers(trace: Trace, rounded: set[Operation]) -> dict[Operation, str]:
    """What only moves values keeps their grid."""
    names: dict[Operation, str] = {}
    for operation in (operation for operation in trace.operations if operation in rounded):
        names[operation] = names[operation.inputs[0]] if operation.kind == "move" else str(operation.site)
    return names


def _point(operation: Operation, quantizer: str) -> Point:
    point = Point(quantizer, ndim=operation.ndim)
    if operation.kind in _CLIPS:
        return replace(point, role="clip", ceiling=6.0 if operation.kind == "relu6" else None)
    return replace(point, role="again" if operation.kind == "move" else "pool" if operation.kind == "pool" else "plain")


def _is_unsigned(operation: Operation) -> bool:
    pending, seen = [operation], set()
    while pending:
        if (one := pending.pop()) not in seen and one.kind not in (*_CLIPS, "gate"):
            if one.kind not in ("add", "mul", "cat", "pool", "move"):
                return False
            seen.add(one)
            pending += one.inputs
    return True

"""Having the ONNX exporter write QuantizeLinear and DequantizeLinear nodes where the simulation rounds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from parfocal.config.sections.quantization import Quantization
from parfocal.core.errors import BadInputError
from parfocal.quantization.grids import Format, Grid
from parfocal.quantization.plan import Layer, Point
from parfocal.quantization.ptq.observers import Products
from parfocal.quantization.simulation import Behaviour, Product, Simulation, simulation_of
from parfocal.quantization.sites import Call

PER_CHANNEL_OPSET = 13
WIDE_OPSET = 21

_TYPES = {(8, True): torch.int8, (8, False): torch.uint8, (16, True): torch.int16, (16, False): torch.uint16}


def check_expressible(settings: Quantization, opset: int) -> None:
    if settings.widest > 8 and opset < WIDE_OPSET:
        raise BadInputError(
            f"ONNX has 16-bit quantization only from opset {WIDE_OPSET}. Use --opset {WIDE_OPSET}, or 8 bits."
        )
    if settings.scope != "tensor" and opset < PER_CHANNEL_OPSET:
        raise BadInputError(
            f"Opset {opset} has no scales per channel. Use --opset {PER_CHANNEL_OPSET}, or "
            "quantization.granularity=tensor."
        )


@contextmanager
def emitting(network: nn.Module, shape: tuple[int, int, int]) -> Iterator[None]:
    """Inside, the network is only good for capturing: its results have the right shapes and no values."""
    simulation = simulation_of(network)
    with torch.no_grad():
        with simulation.behaving(products := Products()):
            network(torch.zeros(1, *shape))
        emitter = _Emitter(simulation, products.found)
    with simulation.behaving(emitter):
        yield


@dataclass(frozen=True)
class _Coding:
    """A grid as ONNX stores it."""

    scale: Tensor
    zero: Tensor

    @classmethod
    def of(cls, grid: Grid, zero: int, dtype: torch.dtype) -> "_Coding":
        scale = grid.scale.detach().squeeze(0).clone()
        return cls(scale, torch.full(scale.shape, zero).to(dtype))

    def stored(self, levels: Tensor) -> Tensor:
        return (levels.long() + int(self.zero.flatten()[0])).to(self.zero.dtype).contiguous()

    def floats(self, integers: Tensor, axis: int = 0) -> Tensor:
        attributes = {"axis": axis} if self.scale.ndim else {}
        return _node("DequantizeLinear", integers, self.scale, self.zero, dtype=torch.float32, **attributes)


class _Emitter(Behaviour):
    def __init__(self, simulation: Simulation, products: dict[str, Product]) -> None:
        settings, plan = simulation.settings, simulation.plan
        self._codings: dict[str, _Coding] = {}
        self._bounds: dict[Point, tuple[Tensor, Tensor]] = {}
        for point in (*plan.after.values(), *(layer.input for layer in plan.layers.values())):
            quantizer = simulation.activation(point.quantizer)
            grid = quantizer.grid()
            self._codings[point.quantizer] = coding = _coding(grid, quantizer.format, signed=settings.signed_storage)
            high = grid.high if point.ceiling is None else grid.levels(torch.tensor([point.ceiling]))
            bounds, whole = coding.stored(torch.cat([grid.low, high])), torch.iinfo(coding.zero.dtype)
            if point.role != "again" and bounds.tolist() != [whole.min, whole.max]:
                self._bounds[point] = bounds[0].clone(), bounds[1].clone()
        self._operands: dict[str, tuple[Tensor, _Coding, Tensor, _Coding | None]] = {}
        for layer in plan.layers.values():
            product = products[layer.name]
            (weight, of_weight), (bias, of_bias) = simulation.operands(layer, product)
            # Without VNNI, x86 adds pairs of u8 × s8 products in 16 bits, and those of u8 × u8 in 32.
            signed = settings.signed_storage or not settings.may_saturate or settings.widest > 8
            coding = _coding(of_weight, simulation.layer(layer).format, signed=signed)
            integers = coding.stored(of_weight.levels(weight))
            if weight.ndim == 2 and product.input.ndim != 2:  # a MatMul, which has no bias of its own
                self._operands[layer.name] = integers.T.contiguous(), coding, of_bias.rounded(bias), None
            else:
                of_sums = _Coding.of(of_bias, 0, torch.int32)
                self._operands[layer.name] = integers, coding, of_sums.stored(of_bias.levels(bias)), of_sums

    def operation(self, point: Point, call: Call) -> Tensor:
        if point.role == "clip":
            return call.args[0]  # type: ignore[no-any-return]
        if point.role == "pool":  # the exporter would write a ReduceMean, which has no integer form
            return _node("GlobalAveragePool", call.args[0], shape=(*call.args[0].shape[:2], 1, 1))
        return call()  # type: ignore[no-any-return]

    def activation(self, point: Point, values: Tensor) -> Tensor:
        coding = self._codings[point.quantizer]
        integers = _node("QuantizeLinear", values, coding.scale, coding.zero, dtype=coding.zero.dtype)
        if point in self._bounds:
            integers = _node("Clip", integers, *self._bounds[point])
        values = coding.floats(integers)
        if point.role == "pool" and point.ndim == 2:
            return self.activation(replace(point, role="again"), values.flatten(1))
        return values

    def float_layer(self, call: Call) -> Tensor:
        # Straight between two roundings, ONNX Runtime would quantize the layer by itself. This changes no value.
        values, *others = call.args
        return call.function(_node("Max", values, torch.tensor(torch.finfo().min)), *others, **call.kwargs)  # type: ignore[no-any-return]

    def product(self, layer: Layer, product: Product) -> Tensor:
        weight, of_weight, bias, of_bias = self._operands[layer.name]
        if of_bias is None:
            return product.input @ of_weight.floats(weight, axis=1) + bias
        return replace(product, weight=of_weight.floats(weight), bias=of_bias.floats(bias))()


def _coding(grid: Grid, form: Format, *, signed: bool) -> _Coding:
    width = 8 if form.bits <= 8 else 16
    if form.symmetric and not form.unsigned:
        return _Coding.of(grid, 0 if signed else 1 << width - 1, _TYPES[width, signed])
    return _Coding.of(grid, -int(grid.low), _TYPES[width, False])


def _node(name: str, *inputs: Tensor, dtype: torch.dtype | None = None, shape: Any = None, **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(
        name, inputs, attributes, dtype=dtype or inputs[0].dtype, shape=shape or inputs[0].shape
    )

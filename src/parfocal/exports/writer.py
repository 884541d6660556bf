"""Exports that are reported as done only after they have been run against PyTorch."""

import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxscript import ir
from torch import nn

from parfocal.core.errors import BadInputError, RunFailedError, first_line
from parfocal.core.io.export_files import beside_export
from parfocal.core.io.outputs import Output
from parfocal.exports.older_opsets import OLDEST_OPSET, lower_opset
from parfocal.exports.verification import Model, verify_export
from parfocal.inference.onnx_model import OnnxModel
from parfocal.models.metadata import METADATA_KEY, ModelMetadata
from parfocal.prediction.onnx_session import INPUT
from parfocal.quantization.qdq import WIDE_OPSET, Emitter, IntegerCurves, check_expressible, emitting
from parfocal.version import __version__

DEFAULT_OPSET = 18


def export_output(path: Path, weights: Path, *, overwrite: bool) -> Output:
    leftovers = () if path.suffix.lower() == ".pt2" else beside_export(path)
    return Output(path, "the export", overwrite, [weights], leftovers=leftovers)


def check_opset(path: Path, opset: int | None, *, is_quantized: bool) -> None:
    if is_quantized and path.suffix.lower() == ".pt2":
        raise BadInputError("A quantized model cannot be a .pt2 file. Name one that ends in .onnx.")
    if opset is not None:
        if path.suffix.lower() in (".pt2", ".tflite"):
            raise BadInputError(f"--opset is for ONNX files; a {path.suffix} file has none.")
        if not OLDEST_OPSET <= opset <= (newest := onnx.defs.onnx_opset_version()):
            raise BadInputError(f"--opset should be from {OLDEST_OPSET} to {newest}, not {opset}.")


def choose_opset(asked: int | None, metadata: ModelMetadata) -> int:
    settings = metadata.quantization
    opset = asked or (WIDE_OPSET if settings and settings.widest > 8 else DEFAULT_OPSET)
    if settings is not None:
        check_expressible(settings, opset)
    return opset


def opset_of(path: Path, opset: int) -> int | None:
    return opset if path.suffix.lower() == ".onnx" else None


def write_verified(network: nn.Module, metadata: ModelMetadata, path: Path, opset: int) -> float:
    """Write and verify the file, and return its largest error."""
    return verify_export(write_export(network, metadata, path, opset), network, metadata)


def write_export(
    network: nn.Module, metadata: ModelMetadata, path: Path, opset: int, emitter: type[Emitter] = IntegerCurves
) -> Model:
    """Write the file, and load it again."""
    with exporter_quiet():
        with emitting(network, metadata.preprocessing.shape, emitter) if metadata.quantization else nullcontext():
            program = _capture(network, metadata)
        return (_write_onnx if path.suffix.lower() == ".onnx" else _write_pt2)(program, metadata, path, opset)


class CaptureError(RunFailedError):
    """The network's code does something that a graph cannot hold."""


def _capture(network: nn.Module, metadata: ModelMetadata) -> torch.export.ExportedProgram:
    example = torch.zeros(3, *metadata.preprocessing.shape)  # a batch of 1 would be taken for a constant
    try:
        return torch.export.export(network, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False)
    except Exception as error:
        raise CaptureError(
            f"{metadata.network} cannot be captured with a free batch size{_failing_module(error, network)}: "
            f"{first_line(error)}"
        ) from error


def _failing_module(error: Exception, network: nn.Module) -> str:
    names = {id(module): name.removeprefix("network").lstrip(".") for name, module in network.named_modules()}
    selves = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = next((one for one in reversed(selves) if id(one) in names), None)
    return "" if module is None else f", in {names[id(module)] or 'its own forward'} ({type(module).__name__})"


def to_onnx(model: nn.Module | torch.export.ExportedProgram, opset: int, **how: Any) -> torch.onnx.ONNXProgram:
    """At no older opset than the exporter's own. `how` has further arguments of `torch.onnx.export`."""
    with exporter_quiet():
        exported = torch.onnx.export(model, opset_version=max(opset, DEFAULT_OPSET), dynamo=True, verbose=False, **how)
    assert exported is not None
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return exported


def _write_onnx(program: torch.export.ExportedProgram, metadata: ModelMetadata, path: Path, opset: int) -> Model:
    try:
        exported = to_onnx(program, opset, input_names=[INPUT], output_names=metadata.outputs)
    except Exception as error:
        raise RunFailedError(
            f"{metadata.network} cannot be written as ONNX: {first_line(error.__cause__ or error)}"
        ) from error
    model = exported.model
    if (reached := model.opset_imports[""]) < opset:  # the exporter keeps its own when it cannot convert
        raise BadInputError(f"This network cannot be written at opset {opset}. Use --opset {reached}.")
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None:
            value.shape = type(value.shape)(["batch", *value.shape[1:]])
    if metadata.quantization is not None and metadata.quantization.is_signed:
        _unshare_constants(model.graph)
    model.producer_name, model.producer_version = "parfocal", __version__
    model.metadata_props[METADATA_KEY] = metadata.model_dump_json()
    exported.save(path)
    if opset < reached:
        proto = onnx.load(path, load_external_data=False)
        lower_opset(proto, opset)
        onnx.save(proto, path)
    try:
        return OnnxModel(path)
    except BadInputError as error:
        raise RunFailedError(
            f"The export at opset {opset} does not load: {first_line(error.__cause__ or error)}"
        ) from error


def _unshare_constants(graph: ir.Graph) -> None:
    """To avoid overflow ONNX Runtime rewrites each weight's integers and zero point, and fails on a shared one."""
    for number, node in enumerate(node for node in graph if node.op_type == "DequantizeLinear"):
        if node.inputs[0] is not None and node.inputs[0].is_initializer():
            for place, value in enumerate(node.inputs):
                if value is not None and len(value.uses()) > 1 and value.const_value is not None:
                    name = f"{value.name}/{number}/{place}"
                    own = ir.val(name, const_value=ir.tensor(value.const_value.numpy(), name=name))
                    graph.register_initializer(own)
                    node.replace_input_with(place, own)


def _write_pt2(program: torch.export.ExportedProgram, metadata: ModelMetadata, path: Path, _: int) -> Model:
    program.example_inputs = None  # they would be pickled
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path, extra_files={METADATA_KEY: metadata.model_dump_json()})
    return torch.export.load(path).module()


@contextmanager
def exporter_quiet() -> Iterator[None]:
    """The exporters warn of their own internals, and log a traceback for a failure that we report."""
    loggers = [
        logging.getLogger(name) for name in ("torch.onnx", "torch.export", "torch.utils", "onnxscript", "onnx_ir")
    ]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)

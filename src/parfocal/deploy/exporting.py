"""Exports that are reported as done only after they have been run against PyTorch."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from parfocal.core.errors import BadInputError, RunFailedError, first_line
from parfocal.core.files import check_writable, flush_to_disk
from parfocal.data.preprocessing import Normalizer
from parfocal.deploy.older_opsets import OLDEST_OPSET, lower_opset
from parfocal.deploy.onnx_model import INPUT, OnnxModel
from parfocal.models.description import METADATA_KEY, Description
from parfocal.version import __version__

DEFAULT_OPSET = 18
VERIFIED_BATCHES = (1, 2, 7)
TOLERANCE = 1e-3
"""Of the largest value of each output, or of 1 if that is larger."""

Model = Callable[[Tensor], Sequence[Tensor]]


def check_target(path: Path, opset: int | None) -> None:
    if path.suffix.lower() not in (".onnx", ".pt2") or path.is_dir():
        raise BadInputError(f"Cannot export to {path}: name a file that ends in .onnx or .pt2.")
    check_writable(path, "the export")
    if opset is not None:
        if path.suffix.lower() == ".pt2":
            raise BadInputError("--opset is for ONNX files; a .pt2 file has none.")
        if not OLDEST_OPSET <= opset <= (newest := onnx.defs.onnx_opset_version()):
            raise BadInputError(f"--opset should be from {OLDEST_OPSET} to {newest}, not {opset}.")


def export_network(network: nn.Module, description: Description, path: Path, opset: int) -> float:
    """Write and verify the file, and return its largest error. One that fails is never left at `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A folder, because a model above 2 GB keeps its weights in a second file, which it finds by name.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder, _exporter_quiet():
            trial = Path(folder, path.name)
            program = _capture(network, description)
            write = _write_onnx if path.suffix.lower() == ".onnx" else _write_pt2
            error = _verify(write(program, description, trial, opset), network, description)
            for file in sorted(Path(folder).iterdir(), key=lambda file: file == trial):
                flush_to_disk(file)
                file.replace(path.with_name(file.name))
    except OSError as failure:
        raise RunFailedError(f"Cannot write {path}: {failure.strerror or failure}.") from failure
    return error


def _capture(network: nn.Module, description: Description) -> torch.export.ExportedProgram:
    example = torch.zeros(3, *description.preprocessing.shape)  # a batch of 1 would be taken for a constant
    try:
        return torch.export.export(network, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False)
    except Exception as error:
        raise RunFailedError(
            f"{description.network} cannot be captured with a free batch size: {first_line(error)}"
        ) from error


def _write_onnx(program: torch.export.ExportedProgram, description: Description, path: Path, opset: int) -> Model:
    try:
        exported = torch.onnx.export(
            program,
            input_names=[INPUT],
            output_names=description.outputs,
            opset_version=max(opset, DEFAULT_OPSET),
            dynamo=True,
            verbose=False,
        )
    except Exception as error:
        raise RunFailedError(
            f"{description.network} cannot be written as ONNX: {first_line(error.__cause__ or error)}"
        ) from error
    assert exported is not None
    model = exported.model
    if (reached := model.opset_imports[""]) < opset:  # the exporter keeps its own when it cannot convert
        raise BadInputError(f"This network cannot be written at opset {opset}. Use --opset {reached}.")
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None:
            value.shape = type(value.shape)(["batch", *value.shape[1:]])
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    model.producer_name, model.producer_version = "parfocal", __version__
    model.metadata_props[METADATA_KEY] = description.model_dump_json()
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


def _write_pt2(program: torch.export.ExportedProgram, description: Description, path: Path, _: int) -> Model:
    program.example_inputs = None  # they would be pickled
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path, extra_files={METADATA_KEY: description.model_dump_json()})
    return torch.export.load(path).module()


@torch.no_grad()
def _verify(exported: Model, network: nn.Module, description: Description) -> float:
    generator, worst = torch.Generator().manual_seed(0), 0.0
    channels, *size = description.preprocessing.shape
    for batch in VERIFIED_BATCHES:
        # Blobs under a little grain: pure noise would look the same to a network in every image.
        blobs = functional.interpolate(torch.rand(batch, channels, 6, 6, generator=generator), size, mode="bilinear")
        pixels = (blobs * 223 + torch.rand(blobs.shape, generator=generator) * 32).to(torch.uint8)
        images = Normalizer(description.preprocessing)(pixels)
        try:
            outputs = exported(images)
        except Exception as failure:
            raise RunFailedError(f"The export fails on a batch of {batch}: {first_line(failure)}") from failure
        for name, actual, expected in zip(description.outputs, outputs, network(images), strict=True):
            error = float((actual - expected).abs().max()) if actual.shape == expected.shape else torch.inf
            if not error <= TOLERANCE * max(1.0, float(expected.abs().max())):
                raise RunFailedError(
                    f"The export failed its verification: on a batch of {batch}, its {name} differ from PyTorch's "
                    f"by {error:.3g}. No file was written."
                )
            worst = max(worst, error)
    return worst


@contextmanager
def _exporter_quiet() -> Iterator[None]:
    """The exporters warn of their own internals, and log a traceback for a failure that we report."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")]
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

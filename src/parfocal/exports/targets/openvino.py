"""Intel's OpenVINO, in its own format."""

import importlib
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from parfocal.config.sections.quantization import Quantization
from parfocal.core.errors import BadInputError, RunFailedError, first_line
from parfocal.core.extras import needs_extra
from parfocal.core.io.export_files import weights_of
from parfocal.core.io.outputs import Output
from parfocal.exports.targets.target import Operators, Target, counted
from parfocal.exports.verification import Model
from parfocal.exports.with_preprocessing import add_preprocessing, verify_beside
from parfocal.exports.writer import write_export
from parfocal.models.metadata import METADATA_KEY, ModelMetadata
from parfocal.quantization.qdq import Emitter

_NO_ARITHMETIC = {"Input", "Output", "Const", "Reorder", "Reshape", "Transpose", "Convert", "FakeQuantize", "ShapeOf"}


def import_openvino() -> Any:
    """Without its telemetry, which reports each import to its maker."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        return importlib.import_module("openvino")
    except ImportError as error:
        raise BadInputError(needs_extra("--target openvino", "openvino")) from error


class OpenVino(Target):
    name = verified_in = "openvino"
    suffixes, emitter = (".xml", ".onnx"), Emitter

    def __init__(self) -> None:
        super().__init__()
        self._library = import_openvino()
        self._core, self._scratch = self._library.Core(), Path(self.enter_context(tempfile.TemporaryDirectory()))

    def unmet_needs(self, settings: Quantization) -> str | None:
        fits = not settings.may_saturate and settings.widest == settings.activation_bits == 8
        return None if fits else "8-bit activations and at most 7-bit weights, or it computes in float or overflows"

    def output(self, path: Path, weights: Path, *, overwrite: bool) -> Output:
        companions = [weights_of(path).name] * (self._onnx(path) != path)
        return replace(super().output(path, weights, overwrite=overwrite), companions=companions)

    def write(self, network: nn.Module, metadata: ModelMetadata, path: Path, opset: int) -> Model:
        write_export(network, metadata, self._onnx(path), opset, self.emitter)
        return self._converted(path, metadata)

    def finish(self, path: Path, metadata: ModelMetadata, *, with_preprocessing: bool) -> None:
        if with_preprocessing:
            add_preprocessing(self._onnx(path), metadata)
            verify_beside(self._converted(path, metadata), self._onnx(path))

    def load(self, path: Path, threads: int | None = None) -> Model:
        compiled = self._compiled(path, threads)

        def run(images: Tensor) -> list[Tensor]:
            return [torch.from_numpy(output) for output in compiled(images.contiguous().numpy()).to_tuple()]

        return run

    def operators(self, path: Path) -> Operators:
        nodes = (node.get_rt_info() for node in self._compiled(path).get_runtime_model().get_ordered_ops())
        kinds = ((node["layerType"].astype(str), node["runtimePrecision"].astype(str)) for node in nodes)
        return counted((name, kind in ("u8", "i8")) for name, kind in kinds if name not in _NO_ARITHMETIC)

    def _onnx(self, path: Path) -> Path:
        return path if path.suffix.lower() == ".onnx" else self._scratch / f"{path.name}.onnx"

    def _converted(self, path: Path, metadata: ModelMetadata) -> Model:
        try:
            if self._onnx(path) != path:
                model = self._read(self._onnx(path))
                model.set_rt_info(metadata.model_dump_json(), METADATA_KEY)
                self._library.save_model(model, path, compress_to_fp16=False)
            return self.load(path)
        except RuntimeError as error:
            raise RunFailedError(f"OpenVINO cannot run {metadata.network}: {first_line(error)}") from error

    def _read(self, path: Path) -> Any:
        self._core.set_property({"ENABLE_MMAP": False})  # the file may be written again while this model lives
        return self._core.read_model(path)

    def _compiled(self, path: Path, threads: int | None = None) -> Any:
        # Left alone, it computes floats in 16 bits where the CPU can.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads or torch.get_num_threads()}
        return self._core.compile_model(self._read(path), "CPU", settings)


TARGET = OpenVino

"""What ONNX Runtime makes of a file: the operators that it runs, and how fast."""

import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import onnx
import torch

from parfocal.core.io.provenance import ONNX_SEAL_BYTES
from parfocal.inference.onnx_model import OnnxModel

_INTEGER_PREFIXES = ("QLinear", "QGemm", "MatMulInteger", "ConvInteger", "NhwcMaxPool")
_NO_ARITHMETIC = {"QuantizeLinear", "DequantizeLinear", "Cast", "Transpose", "ReorderInput", "ReorderOutput"} | {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Shape", "Gather", "Slice", "Split", "Concat", "Expand", "Identity")
}
_SECONDS_OF_TIMING = 1.0
_FEWEST_TURNS, _MOST_TURNS = 5, 50


def operators(path: Path) -> tuple[dict[str, int], dict[str, int]]:
    """How many of each compute on integers, and on floats, with the runtime's optimizations on."""
    with tempfile.TemporaryDirectory() as folder:
        OnnxModel(path, optimized=(optimized := Path(folder, "optimized.onnx")))
        graph = onnx.load(optimized, load_external_data=False).graph
    on_integers, on_floats, integers = Counter[str](), Counter[str](), set[str]()
    for node in graph.node:
        takes_integers = bool(node.input) and node.input[0] in integers
        is_integer = takes_integers or node.op_type.startswith(_INTEGER_PREFIXES)
        gives_floats = node.op_type in ("DequantizeLinear", "MatMulIntegerToFloat") or (
            node.op_type == "QGemm" and len(node.input) < 8
        )
        if node.op_type == "Cast":
            gives_floats = node.attribute[-1].i == onnx.TensorProto.FLOAT
        if (is_integer or node.op_type == "QuantizeLinear") and not gives_floats:
            integers.update(node.output)
        if node.op_type not in _NO_ARITHMETIC:
            (on_integers if is_integer else on_floats)[node.op_type] += 1
    return dict(on_integers.most_common()), dict(on_floats.most_common())


def latencies(*paths: Path) -> list[float]:
    """The median milliseconds for one image on one thread. The files take turns, so that they share any disturbance."""
    models = [OnnxModel(path, threads=1) for path in paths]
    image = torch.randn(1, *models[0].metadata.preprocessing.shape, generator=torch.Generator().manual_seed(0))
    seconds: list[list[float]] = [[] for _ in models]
    while len(seconds[0]) <= _FEWEST_TURNS or (len(seconds[0]) < _MOST_TURNS and sum(seconds[0]) < _SECONDS_OF_TIMING):
        for model, own in zip(models, seconds, strict=True):
            start = time.perf_counter()
            model(image)
            own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own[1:]) for own in seconds]


def size_on_disk(path: Path) -> int:
    """Once it is sealed."""
    files = (path, path.with_name(f"{path.name}.data"))
    return ONNX_SEAL_BYTES + sum(file.stat().st_size for file in files if file.exists())

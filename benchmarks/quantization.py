"""Parfocal's integer files beside those of each runtime's own quantizer, in one run.

    python benchmarks/quantization.py MODEL [KEY=VALUE ...] [--targets onnxruntime openvino] [--methods Percentile]

Both sides get the same calibration images, and every file is scored by the same code in its runtime. ONNX Runtime's
quantizer works per channel, with u8 × s8 and each of these range methods. OpenVINO's, NNCF, has its defaults.
"""

import argparse
import contextlib
import io
import logging
import tempfile
import time
from pathlib import Path

import onnx
import torch
from onnxruntime import quantization as peer

import parfocal
from parfocal.config.sections.quantization import Quantization
from parfocal.exports.costs import latencies, size_on_disk
from parfocal.exports.int8.calibration_data import calibration_pool, with_located_data
from parfocal.exports.int8.comparison import FloatComparison
from parfocal.exports.targets import target_named
from parfocal.exports.targets.openvino import import_openvino
from parfocal.inference.source import find_model
from parfocal.training.setup.calibration_images import CalibrationImages

PEER_IMAGES_AT_ONCE = 32
"""Its histogram methods hold all activations of the images that they are given."""


class Reader(peer.CalibrationDataReader):
    def __init__(self, images):
        self.images = images.numpy()
        self.set_range(0, len(self))

    def __len__(self):
        return len(self.images)

    def set_range(self, start_index, end_index):
        self.left = iter(self.images[start_index:end_index])

    def get_next(self):
        return None if (image := next(self.left, None)) is None else {"images": image[None].copy()}


def onnxruntime_files(in_float, images, arguments):
    peer.quant_pre_process(in_float, prepared := in_float.with_name("prepared.onnx"), skip_symbolic_shape=True)
    for method in arguments.methods:
        path, start = in_float.with_name(f"{method}.onnx"), time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            peer.quantize_static(
                prepared,
                path,
                Reader(images[: len(images) // PEER_IMAGES_AT_ONCE * PEER_IMAGES_AT_ONCE]),
                per_channel=True,
                activation_type=peer.QuantType.QUInt8,
                calibrate_method=peer.CalibrationMethod[method],
                op_types_to_quantize=arguments.peer_operators,
                extra_options={"CalibStridedMinMax": PEER_IMAGES_AT_ONCE},
            )
        model = onnx.load(path)
        onnx.helper.set_model_props(model, {one.key: one.value for one in onnx.load(in_float).metadata_props})
        onnx.save(model, path)
        yield f"its quantizer, {method}", path, time.perf_counter() - start


def openvino_files(in_float, images, arguments):
    openvino = import_openvino()
    import nncf

    path, start = in_float.with_name("nncf.xml"), time.perf_counter()
    kind = nncf.ModelType.TRANSFORMER if arguments.peer_operators else None
    with contextlib.redirect_stdout(io.StringIO()):
        data = nncf.Dataset([image[None] for image in images.contiguous().numpy()])
        model = nncf.quantize(openvino.Core().read_model(in_float), data, subset_size=len(images), model_type=kind)
    openvino.save_model(model, path, compress_to_fp16=False)
    yield "NNCF", path, time.perf_counter() - start


def compare(target, folder, images, judge, arguments):
    start, suffix, shape = time.perf_counter(), target.suffixes[0], images.shape[1:]
    own = parfocal.quantize(arguments.run, arguments.overrides, output=folder / f"own{suffix}", target=target.name)
    files = [(f"Parfocal, {len(own.float_layers)} float layers", own.path, time.perf_counter() - start)]
    in_float = parfocal.export(
        arguments.run, arguments.overrides, output=folder / f"float{suffix}", target=target.name
    ).path
    metric, (milliseconds,) = (
        headline(judge.set_float(target.load(in_float))),
        latencies([target.load(in_float, 1)], shape),
    )
    print(f"| {target.name}, float | {metric} | | | {milliseconds:.1f} ms | {size_on_disk(in_float) / 1e6:.1f} | |")
    files += PEERS[target.name](in_float, images, arguments) if target.name in PEERS else []
    for title, path, seconds in files:
        verdict, (slow, fast) = (
            judge(target.load(path)),
            latencies([target.load(one, 1) for one in (in_float, path)], shape),
        )
        figures = f"{verdict.fidelity.agreement:.1%} | {verdict.fidelity.sqnr:.1f} | {slow / fast:.2f} ×"
        print(
            f"| {title} | {headline(verdict.metrics)} | {figures} | {size_on_disk(path) / 1e6:.1f} | {seconds:.0f} |",
            flush=True,
        )


PEERS = {"onnxruntime": onnxruntime_files, "openvino": openvino_files}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--targets", nargs="*", default=list(PEERS))
    parser.add_argument("--methods", nargs="*", default=["MinMax", "Percentile"])
    parser.add_argument("--peer-operators", nargs="*", help="For a Transformer, those that the peer is to quantize.")
    arguments = parser.parse_args()
    logging.getLogger().setLevel(logging.ERROR)
    source = with_located_data(find_model(arguments.run, arguments.overrides, also_used=["quantization"]))
    pool, others = calibration_pool(source)
    count = (source.settings.quantization or Quantization()).calibration.samples
    chosen = CalibrationImages.choose(pool, count, source.settings.seed, source.metadata, torch.device("cpu"))
    images = torch.cat(
        [batch for part in (chosen.fitting, chosen.held_out) for batch in chosen.batches(part, "reading")]
    )
    print("| File | Metric | Agreement | SQNR, dB | Speed | MB | Seconds to make |\n|---|---|---|---|---|---|---|")
    for name in arguments.targets:
        with tempfile.TemporaryDirectory() as folder, target_named(name, Path()) as target:
            compare(target, Path(folder), images, FloatComparison(source, others), arguments)


def headline(metrics):
    return f"{next(iter(metrics.values())):.1%}" if metrics else ""


if __name__ == "__main__":
    main()

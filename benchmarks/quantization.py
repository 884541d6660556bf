"""Parfocal's integer files beside those of ONNX Runtime's own quantizer, in one run.

    python benchmarks/quantization.py RUN [KEY=VALUE ...] [--profiles portable fast power-of-two]

Both sides get the same calibration images, and every file is scored by the same code in stock ONNX Runtime. The peer is
tried per channel with each of its range methods, in each of its three kinds of arithmetic.
"""

import argparse
import contextlib
import io
import itertools
import logging
import tempfile
import time
from pathlib import Path

import onnx
import torch
from onnxruntime import quantization as peer

import parfocal
from parfocal.config.sections.quantization import Quantization
from parfocal.exports.comparison import FloatComparison, calibration_pool, with_located_data
from parfocal.exports.onnx_profile import latencies
from parfocal.inference.source import find_model
from parfocal.training.setup.calibration_images import CalibrationImages

ARITHMETIC = {
    "u8 × s8": {"weight_type": peer.QuantType.QInt8},
    "u8 × s8, reduce_range": {"weight_type": peer.QuantType.QInt8, "reduce_range": True},
    "u8 × u8": {"weight_type": peer.QuantType.QUInt8},
}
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


def peer_files(in_float, images, folder, arguments):
    """Its ranges are measured once for each method, and then serve each kind of arithmetic."""
    peer.quant_pre_process(in_float, prepared := folder / "prepared.onnx", skip_symbolic_shape=True)
    for method, (name, options) in itertools.product(arguments.methods, ARITHMETIC.items()):
        path, start = folder / f"{method} {name}.onnx", time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            peer.quantize_static(
                prepared,
                path,
                Reader(images[: len(images) // PEER_IMAGES_AT_ONCE * PEER_IMAGES_AT_ONCE]),
                per_channel=True,
                activation_type=peer.QuantType.QUInt8,
                calibrate_method=peer.CalibrationMethod[method],
                op_types_to_quantize=arguments.peer_operators,
                calibration_cache_path=folder / f"{method}.json",
                extra_options={"CalibStridedMinMax": PEER_IMAGES_AT_ONCE},
                **options,
            )
        model = onnx.load(path)
        onnx.helper.set_model_props(model, {one.key: one.value for one in onnx.load(in_float).metadata_props})
        onnx.save(model, path)
        yield f"ONNX Runtime, {name}, {method}", path, time.perf_counter() - start


def own_files(folder, arguments):
    for profile in arguments.profiles:
        start = time.perf_counter()
        keys = [*arguments.overrides, f"quantization.profile={profile}"]
        result = parfocal.quantize(arguments.run, keys, output=folder / f"{profile}.onnx")
        yield f"Parfocal, `{profile}`", result.path, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--profiles", nargs="*", default=["portable", "fast", "power-of-two"])
    parser.add_argument("--methods", nargs="*", default=["MinMax", "Percentile", "Entropy"])
    parser.add_argument("--peer-operators", nargs="*", help="The operators that the peer quantizes. Default: all.")
    arguments = parser.parse_args()
    logging.getLogger().setLevel(logging.ERROR)
    source = with_located_data(find_model(arguments.run, arguments.overrides, also_used=["quantization"]))
    pool, held_out = calibration_pool(source)
    count = (source.settings.quantization or Quantization()).calibration.samples
    chosen = CalibrationImages.choose(pool, count, source.settings.seed, source.metadata, torch.device("cpu"))
    images = torch.cat(
        [batch for part in (chosen.fitting, chosen.held_out) for batch in chosen.batches(part, "reading")]
    )
    judge = FloatComparison(source, held_out or chosen.held_out)
    print("| File | Metric | Agreement | SQNR, dB | Speed | Seconds to make |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_float = parfocal.export(arguments.run, output=folder / "float.onnx").path
        print(f"| Float | {headline(judge.set_float(in_float))} | | | {latencies(in_float)[0]:.1f} ms | |", flush=True)
        for title, path, seconds in itertools.chain(
            own_files(folder, arguments), peer_files(in_float, images, folder, arguments)
        ):
            verdict, (slow, own) = judge(path), latencies(in_float, path)
            figures = f"{verdict.fidelity.agreement:.1%} | {verdict.fidelity.sqnr:.1f} | {slow / own:.2f} ×"
            print(f"| {title} | {headline(verdict.metrics)} | {figures} | {seconds:.0f} |", flush=True)


def headline(metrics):
    return f"{next(iter(metrics.values())):.1%}" if metrics else ""


if __name__ == "__main__":
    main()

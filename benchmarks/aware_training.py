"""What a MobileNetV2 loses to few bits, after calibration and after quantization-aware training.

    python benchmarks/aware_training.py FASHION_MNIST [--float-run RUN]

The network is trained with Jacinto's recipe. Each row then starts from those weights, and scores the file of its last
step in ONNX Runtime. The first trains on in float, to show what the further steps bring by themselves.
"""

import argparse
import tempfile
from pathlib import Path

import parfocal

SMALL = {
    "data.size": 32,
    "data.crop_fraction": 1,
    "augment.crop": "center",
    "augment.flip": 0,
    "train.batch_size": 128,
    "train.norm_batch": 128,
    "train.epoch_size": 6400,
    "train.epochs": 16,
    "evaluate.every": 0,
    "evaluate.at_start": False,
    "export.formats": [],
    "export.opset": None,
    "log.report": False,
}
FOUR_BITS = {"profile": "power-of-two", "weight_bits": 4}
JACINTOS = {"freeze_norms": "jacinto", "freeze_ranges": "jacinto"}
SCHEMES = {
    "Float": None,
    "`power-of-two`": {"profile": "power-of-two"},
    "`portable`, 4-bit weights": {"weight_bits": 4},
    "`power-of-two`, 4-bit weights": FOUR_BITS,
    "The same, `granularity=tensor`, Jacinto's freezing": FOUR_BITS | {"granularity": "tensor", "training": JACINTOS},
    "The same, `granularity=depthwise`": FOUR_BITS | {"granularity": "depthwise", "training": JACINTOS},
}


def score(run, folder, data):
    file = parfocal.export(run, output=Path(folder, f"{Path(run).name}.onnx")).path
    return parfocal.eval(file, data).metrics["top1"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="A folder of the IDX files.")
    parser.add_argument("--float-run", help="The float run of an earlier call, or a new folder to keep it in.")
    options = parser.parse_args()
    common = SMALL | {"data.train": options.data}
    with tempfile.TemporaryDirectory() as folder:
        start = options.float_run or f"{folder}/start"
        if not Path(start).exists():
            parfocal.train("jacinto-mobilenetv2", common, output=start)
        print("| Scheme | Before training on | After |\n|---|---|---|")
        further = {"model.pretrained": start, "train.epochs": 8, "optimizer.lr": 0.01, "schedule": [{"kind": "cosine"}]}
        for number, (title, scheme) in enumerate(SCHEMES.items()):
            asked = {"quantization": scheme} if scheme else {}
            if scheme:
                whole = {"quantization": scheme | {"max_drop": 0.99}}
                before = parfocal.quantize(start, whole, output=f"{folder}/calibrated-{number}.onnx").quantized["top1"]
            else:
                before = score(start, folder, options.data)
            run = parfocal.train("jacinto-mobilenetv2", common | further | asked, output=f"{folder}/{number}").run
            print(f"| {title} | {before:.2%} | {score(run, folder, options.data):.2%} |", flush=True)


if __name__ == "__main__":
    main()

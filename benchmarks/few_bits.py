"""Which settings keep a pretrained MobileNetV2 working through quantization-aware training at few bits.

    python benchmarks/few_bits.py PHOTOS

PHOTOS has `train/` and `val/`. The network is fine-tuned in float, and each row trains on from there with the
`power-of-two` profile. No run sees `val/`: it scores the file of the last step, in ONNX Runtime.
"""

import argparse
import tempfile
from pathlib import Path

from aware_training import score

import parfocal

SMALL = {
    "model.name": "mobilenetv2_100",
    "data.size": 64,
    "data.resize": "shortest",
    "data.crop_fraction": 0.875,
    "data.cache": True,
    "data.val": 0,
    "augment.crop": "resized",
    "augment.flip": 0.5,
    "train.batch_size": 32,
    "train.epoch_size": 480,
    "train.epochs": 8,
    "log.report": False,
}
ROWS = [*((4, scope, time) for time in ("jacinto", 0) for scope in ("tensor", "depthwise")), (6, "tensor", "jacinto")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:

        def trained(name, settings):
            run = parfocal.train(options.photos / "train", SMALL | settings, output=Path(folder, name)).run
            return f"{score(run, folder, options.photos / 'val'):.1%}"

        print(f"Float: {trained('start', {})}\n\n| Weight bits | `granularity` | Freezing | Top-1 |\n|---|---|---|---|")
        for number, (bits, scope, time) in enumerate(ROWS):
            scheme = {"profile": "power-of-two", "weight_bits": bits, "granularity": scope}
            scheme["training"] = {"freeze_norms": time, "freeze_ranges": time}
            top1 = trained(str(number), {"model.pretrained": f"{folder}/start", "quantization": scheme})
            print(f"| {bits} | `{scope}` | {time} | {top1} |", flush=True)


if __name__ == "__main__":
    main()

"""Going on from published weights without labels: k-NN and linear probe accuracy before and after.

    python benchmarks/dino_continuation.py UNLABELLED GALLERY TEST [--only start default] [--set KEY=VALUE ...]

No run sees a label, so each deploys its last weights. The test images are then matched with the labelled gallery.
"""

import argparse
import tempfile
from pathlib import Path

import parfocal

START = ["task=dino", "model.name=vit_small_patch14_dinov2", "model.pretrained=true", "data.val=0", "data.test=false"]
RUNS = {
    "start": ["train.steps=0"],
    "default": [],
    "unguarded": ["dino.freeze_backbone=0", "optimizer.layer_decay=1", "optimizer.lr=5e-4"],
}


def main(options, folder):
    print("| Run | k-NN | Linear probe |\n|---|---|---|")
    for name in options.only:
        run = parfocal.train(
            options.unlabelled, [*START, "log.report=false", *options.set, *RUNS[name]], output=folder / name
        ).run
        scores = parfocal.eval(run, options.test, [f"dino.knn.gallery={options.gallery}"]).metrics
        print(f"| {name} | {scores['knn_top1']:.1%} | {scores['linear_top1']:.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for role in ("unlabelled", "gallery", "test"):
        parser.add_argument(role)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--keep", type=Path, help="A folder for the runs.")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments, arguments.keep or Path(scratch))

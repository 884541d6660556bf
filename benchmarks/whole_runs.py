"""Whole runs beside timm's, with loading and evaluation, in one run.

    python benchmarks/whole_runs.py PHOTOS [--only small fine_tune] [--keep RUN] [--rounds 3]

PHOTOS holds `train/` and `val/` with class folders. The small images are the demo's, as PNG files.
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from measuring import called, compare, heading, trained

import parfocal
from parfocal.data.readers import find_splits, open_dataset

SMALL_BATCH, SMALL_EPOCHS = 128, 3


def small(_, options):
    """Images per second of the epochs after the first, each with its evaluation."""

    def ours():
        recipe = {
            "model": {"name": "cnn_mini"},
            "data": {"train": folder, "size": 32, "interpolation": "bicubic"},
            "augment": {"crop": "resized", "crop_area": [0.08, 1.0], "color_jitter": 0.4},
            "train": {"epochs": SMALL_EPOCHS, "batch_size": SMALL_BATCH, "norm_batch": SMALL_BATCH},
            "optimizer": {"name": "nesterov", "lr": 0.01},
            "evaluate": {"every": "1 epoch", "calibrate": False},
            "execution": {"precision": "fp32"},
        }
        run = trained(recipe, PARFOCAL_CACHE=f"{folder}/cache")
        first, *_, last = (entry for entry in run.value if entry["kind"] == "eval")
        return replace(run, value=(last["step"] - first["step"]) * SMALL_BATCH / (last["time"] - first["time"]))

    def theirs(tuned):
        arguments = "cnn_mini", folder, 32, SMALL_BATCH, SMALL_EPOCHS, tuned, {}, {}
        run = called("peers.timm_epochs", *arguments, tuned_allocator=tuned)
        return replace(run, value=count // SMALL_BATCH * SMALL_BATCH / statistics.mean(run.value["seconds"][1:]))

    with tempfile.TemporaryDirectory() as folder:
        splits = find_splits(Path(parfocal.__file__).parent / "recipes/fashion")
        count, _ = (
            write_pictures(open_dataset(path), Path(folder, name))
            for name, path in zip(("train", "val"), splits[:2], strict=True)
        )
        heading()
        sides = {
            "Parfocal": ours,
            "timm": partial(theirs, False),
            "timm, tuned": partial(theirs, True),
        }
        compare("cnn_mini at 32 px, whole epochs", sides, options.rounds)


def write_pictures(images, folder):
    for index in range(len(images)):
        (own := folder / str(images.label(index))).mkdir(parents=True, exist_ok=True)
        images.open(index).convert("RGB").resize((32, 32)).save(own / f"{index}.png")
    return len(images)


def fine_tune(photos, options):
    """Once each, from the command's start: timm's two epochs of ResNet-18, Parfocal's, and its own choice."""
    trainer = {"pretrained": True, "opt": "adamw", "lr": 1e-3}
    theirs = called("peers.timm_epochs", "resnet18", photos, 224, 32, 2, False, {}, trainer)
    print("\n| Side | Top-1 | Seconds | Sooner than timm |\n|---|---|---|---|")
    print(f"| timm, 2 epochs | {theirs.value['top1']:.1%} | {theirs.seconds:.0f} | |", flush=True)
    recipe = {"model": {"name": "resnet18"}, "data": {"train": photos}, "train": {"epochs": 2}}
    run = trained(recipe | {"execution": {"precision": "fp32"}}, options.keep)
    for entry in (entry for entry in run.value if entry["kind"] == "eval"):
        top1, seconds = entry["metrics"]["top1"], entry["time"]
        print(f"| Parfocal, step {entry['step']} | {top1:.1%} | {seconds:.0f} | {theirs.seconds / seconds:.1f} × |")
    print(f"The whole run took {run.seconds:.0f} s and {run.memory:.2f} GB; timm's took {theirs.memory:.2f} GB.")
    for name, train in ("no settings", {}), ("a tenth of timm's time", {"budget": f"{theirs.seconds / 10:.0f} s"}):
        run = trained({"data": {"train": photos}, "train": train})
        top1 = max(entry["metrics"]["top1"] for entry in run.value if entry["kind"] == "eval")
        print(
            f"| Parfocal, {name} | {top1:.1%} | {run.seconds:.0f} | {theirs.seconds / run.seconds:.1f} × |", flush=True
        )


def main():
    parts = {part.__name__: part for part in (small, fine_tune)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--keep", type=Path, help="A new folder for the fine-tuned run.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.only:
        parts[name](str(options.photos.resolve()), options)


if __name__ == "__main__":
    main()

"""Training speed beside timm and lightly, in one run.

    python benchmarks/training.py PHOTOS [--only networks features start dino engine replicas] [--rounds 3]

PHOTOS holds `train/` with class folders. Both sides read those images, augment them alike, and compute in fp32.
With `--precision bf16`, both do so under autocast.
"""

import argparse
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from measuring import ONE_THREAD, called, compare, device, heading, measured, training_speed

import parfocal

NETWORKS = (
    *("mobilenetv3_large_100", "mobilenetv2_100", "efficientnet_b0"),
    *("resnet18", "vit_tiny_patch16_224", "vit_small_patch14_dinov2"),
)
FROZEN = {"mobilenetv3_large_100": (160, 960), "vit_small_patch14_dinov2": (168, 192)}
"""The side and the number of images."""
JITTER = dict.fromkeys(["brightness", "contrast", "saturation"], 0.4)


def as_timm_does(name, data, batch_size, precision="fp32"):
    return {
        "model": {"name": name, "pretrained": False},
        "data": {
            "train": data,
            "val": 0,
            "size": 224,
            "interpolation": "bicubic",
            "crop_fraction": 0.875,
            "resize": "shortest",
        },
        "augment": {"crop_area": [0.08, 1.0], "flip": 0.5, "color_jitter": JITTER},
        "train": {"batch_size": batch_size, "norm_batch": batch_size},
        "optimizer": {"name": "nesterov", "lr": 0.01, "weight_decay": 2e-5},
        "evaluate": {"calibrate": False},
        "execution": {"precision": precision},
    }


def both_ways(title, function, *arguments):
    return {
        f"{title}{', tuned' * tuned}": partial(called, function, *arguments, tuned, tuned_allocator=tuned)
        for tuned in (False, True)
    }


def networks(folder, options):
    peak, shares = called("peers.product_rate").value, []
    for name in options.networks:
        recipe, steps = as_timm_does(name, folder, options.batch, options.precision), (options.batch, options.updates)
        tuned = partial(called, "peers.timm_steps", name, folder, *steps, True, tuned_allocator=True)
        sides = {"timm, tuned": tuned}
        if options.precision == "bf16":
            sides["timm, tuned, in bf16"] = partial(tuned, True)
        speed = compare(name, {"Parfocal": partial(training_speed, recipe, options.updates)} | sides, options.rounds)
        # Two operations a multiply-add, in three products of the forward pass's size.
        shares.append(f"{name} {6 * parfocal.train(recipe, dry_run=True).macs * speed / 1e9 / peak:.0%}")
    return f"Of the {peak:.0f} GFLOP/s of a large matrix product, Parfocal reaches: {', '.join(shares)}."


def frozen_features(name, folder, side, count):
    """Images per second, as the choice of a network computes them."""
    import numpy as np
    import torch

    from parfocal.config.loader import load_recipe
    from parfocal.config.sections.augment import Augment
    from parfocal.data.readers import open_dataset
    from parfocal.data.transforms.augmentation import Augmentation
    from parfocal.data.transforms.preprocessing import Preprocessing
    from parfocal.distributed.process_group import ProcessGroup
    from parfocal.training.setup.crop_and_flip import starting_features
    from parfocal.training.setup.defaults import resolve_inputs
    from parfocal.training.setup.linear_probe import Sample
    from parfocal.training.setup.request import BuildRequest

    keys = {"model.name": name, "model.pretrained": False, "data.size": side, "data.resize": "squash"}
    recipe, _ = resolve_inputs(load_recipe(folder, keys | {"data.crop_fraction": 1.0}), trust_code=False)
    steps = Preprocessing.from_recipe(recipe.data)
    request = BuildRequest(recipe, steps, None, False, None, False, None, ProcessGroup(torch.device(device())))
    network, plain = starting_features(request, 0), Augmentation(Augment(crop="center", flip=0), steps, True)
    for images in (32, count):
        sample, start = Sample(open_dataset(Path(folder)).subset(np.arange(images)), np.arange(1)), time.perf_counter()
        sample.outputs(network, plain, request, "features")
    return count / (time.perf_counter() - start)


def features(folder, options):
    for name, (side, count) in FROZEN.items():
        ours = partial(called, "training.frozen_features", name, folder, side, count, tuned_allocator=True)
        theirs = both_ways("timm", "peers.timm_features", name, folder, side, count)
        compare(f"{name}, frozen", {"Parfocal": ours} | theirs, options.rounds)


def start(folder, options):
    """From the command to the end of ResNet-18's first step. Each side has been run on these images before."""

    def ours(recipe):
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "recipe.json").write_text(json.dumps(recipe))
            run = measured(
                [Path(__file__).with_name("first_step.py"), "train", f"{scratch}/recipe.json", "-o", f"{scratch}/run"]
            )
        return run.value - run.began

    named = as_timm_does("resnet18", folder, options.batch)
    sides = {
        "timm": lambda: (run := called("peers.timm_first_step", folder, options.batch)).value - run.began,
        "Parfocal": partial(ours, named),
        "Parfocal, which first tries crops and flips": partial(
            ours, named | {"augment": {}, "data": {"train": folder}}
        ),
        "Parfocal, which first fits a head on pretrained weights": partial(
            ours, named | {"model": {"name": "resnet18"}}
        ),
    }
    rounds = [[side() for side in sides.values()] for _ in range(1 + options.rounds)][1:]
    ratios = [statistics.median(one[place] / one[0] for one in rounds) for place in range(len(sides))]
    seconds = map(statistics.median, zip(*rounds, strict=True))
    return "First step: " + "; ".join(
        f"{n} {s:.1f} s, {r:.2f} ×" for n, s, r in zip(sides, seconds, ratios, strict=True)
    )


def dino(folder, options):
    batch_size = options.batch // 2
    recipe = {
        "task": "dino",
        "model": {"name": "vit_tiny_patch16_224"},
        "data": {"train": folder},
        "train": {"batch_size": batch_size},
        "dino": {"head": {"outputs": 65536, "freeze": 0}, "views": {"local_crops": 8}},
        "execution": {"precision": "fp32"},
    }
    sides = both_ways("lightly", "peers.lightly_steps", folder, batch_size, options.updates)
    compare("DINO, ViT-Tiny", {"Parfocal": partial(training_speed, recipe, options.updates)} | sides, options.rounds)


def engine(_, options):
    recipe, updates = as_timm_does("resnet18", "synthetic", options.batch), 2 * options.updates * options.rounds
    low, median, high = called("overhead.overhead", recipe, updates, tuned_allocator=True).value
    return f"On resnet18 the engine is {median:.3f} times as fast as a bare loop (quartiles {low:.3f} and {high:.3f})."


def replicas(folder, options):
    def side(count):
        recipe = as_timm_does("resnet18", folder, options.batch // 2)
        recipe["train"]["batch_size"] *= count
        recipe["execution"]["processes"] = count
        return partial(training_speed, recipe, options.updates, **ONE_THREAD)

    compare("resnet18, a thread each", {"Two replicas": side(2), "One": side(1)}, options.rounds)


def main():
    parts = {part.__name__: part for part in (networks, features, start, dino, engine, replicas)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--updates", type=int, default=3, help="Timed in each round. A GPU needs some hundreds.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    heading()
    remarks = [parts[name](str(options.photos.resolve() / "train"), options) for name in options.only]
    print("", *filter(None, remarks), sep="\n")


if __name__ == "__main__":
    main()

"""Training speed beside timm and lightly, in one run.

    python benchmarks/training.py PHOTOS [--only networks dino engine replicas] [--rounds 3]

PHOTOS holds `train/` with class folders. Both sides read those images, augment them alike, and compute in fp32.
"""

import argparse
from functools import partial
from pathlib import Path

from measuring import ONE_THREAD, called, compare, heading, training_speed

import parfocal

NETWORKS = ("mobilenetv2_100", "resnet18", "vit_tiny_patch16_224")
JITTER = dict.fromkeys(["brightness", "contrast", "saturation"], 0.4)


def as_timm_does(name, data, batch_size):
    return {
        "model": {"name": name, "pretrained": False},
        "data": {"train": data, "val": 0, "interpolation": "bicubic"},
        "augment": {"crop_area": [0.08, 1.0], "color_jitter": JITTER},
        "train": {"batch_size": batch_size, "norm_batch": batch_size},
        "optimizer": {"name": "nesterov", "lr": 0.01, "weight_decay": 2e-5},
        "execution": {"precision": "fp32"},
    }


def both_ways(title, function, *arguments):
    return {
        f"{title}{', tuned' * tuned}": partial(called, function, *arguments, tuned, tuned_allocator=tuned)
        for tuned in (False, True)
    }


def networks(folder, options):
    peak, shares = called("peers.product_rate").value, []
    for name in options.networks:
        recipe = as_timm_does(name, folder, options.batch)
        sides = both_ways("timm", "peers.timm_steps", name, folder, options.batch, options.updates)
        speed = compare(name, {"Parfocal": partial(training_speed, recipe, options.updates)} | sides, options.rounds)
        # Two operations a multiply-add, in three products of the forward pass's size.
        shares.append(f"{name} {6 * parfocal.train(recipe, dry_run=True).macs * speed / 1e9 / peak:.0%}")
    return f"Of the {peak:.0f} GFLOP/s of a large matrix product, Parfocal reaches: {', '.join(shares)}."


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
    return f"On resnet18 the engine takes {median:.3f} times a bare loop's time (quartiles {low:.3f} and {high:.3f})."


def replicas(folder, options):
    def side(count):
        recipe = as_timm_does("resnet18", folder, options.batch // 2)
        recipe["train"]["batch_size"] *= count
        recipe["execution"]["processes"] = count
        return partial(training_speed, recipe, options.updates, **ONE_THREAD)

    compare("resnet18, a thread each", {"Two replicas": side(2), "One": side(1)}, options.rounds)


def main():
    parts = {part.__name__: part for part in (networks, dino, engine, replicas)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--updates", type=int, default=3, help="Timed in each round. A GPU needs some hundreds.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    heading()
    remarks = [parts[name](str(options.photos.resolve() / "train"), options) for name in options.only]
    print("", *filter(None, remarks), sep="\n")


if __name__ == "__main__":
    main()

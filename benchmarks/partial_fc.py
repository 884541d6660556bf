"""Partial FC beside a dense PyTorch head, each in a process of its own, in one run.

    python benchmarks/partial_fc.py [--classes 1000000] [--largest 5000000]

The backbone is one linear layer on tiny images, so the time is the head's. Parfocal runs through its real engine. The
plain head is a parameter with stock SGD, whose sampled rows are taken by indexing. The tuned one adds fused SGD and the
command's allocator setting.
"""

import argparse
import statistics
import time

from measuring import called, trained

BATCH, WIDTH, STEPS = 128, 512, 5


def backbone():
    from torch import nn

    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 4 * 4, WIDTH))


def dense_head(classes, ratio, fused):
    import torch
    from torch.nn import functional

    network, centres = backbone(), torch.empty(classes, WIDTH).normal_(0, 0.01).requires_grad_()
    optimizer = torch.optim.SGD([centres, *network.parameters()], 0.1, 0.9, weight_decay=5e-4, fused=fused)

    def update():
        labels, rows = torch.randint(classes, (BATCH,)), centres
        if ratio < 1:
            sample = torch.rand(classes).index_fill_(0, labels, 2).topk(int(ratio * classes)).indices.sort().values
            labels, rows = torch.searchsorted(sample, labels), centres[sample]
        cosines = functional.normalize(network(torch.randn(BATCH, 3, 4, 4))) @ functional.normalize(rows).T
        true = torch.arange(BATCH), labels
        cosines[true] = (cosines[true].acos() + 0.5).cos()
        functional.cross_entropy(64 * cosines, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    seconds = []
    for _ in range(STEPS if ratio < 1 else 3):
        start = time.perf_counter()
        update()
        seconds.append(time.perf_counter() - start)
    return seconds


def peer(classes, ratio, tuned):
    run = called("partial_fc.dense_head", classes, ratio, tuned or None, tuned_allocator=tuned)
    return run.value[1:], run.memory


def ours(classes, ratio, storage="fp32"):
    """A whole run, with its checkpoint."""
    recipe = {
        "task": "recognize",
        "model": {"name": "partial_fc:backbone"},
        "data": {"train": "synthetic", "val": 0, "size": 4, "synthetic": {"classes": classes, "samples": classes}},
        "train": {"steps": STEPS, "batch_size": BATCH},
        "optimizer": {"name": "sgd", "lr": 0.1, "weight_decay": 5e-4},
        "log": {"every": 1, "tensorboard": False},
        "execution": {"device": "cpu", "centers": {"precision": storage}},
        "recognize": {"sample_ratio": ratio, "embedding_layer": False},
    }
    run = trained(recipe)
    return [BATCH / entry["images_per_second"] for entry in run.value[1:]], run.memory


def row(head, classes, ratio, result, plain=None):
    seconds, memory = result
    middle = statistics.median(seconds)
    speed = "" if plain is None else f"{statistics.median(plain[0]) / middle:.1f} ×"
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
    print(f"| {head} | {classes:,} | {ratio} | {middle:.2f} ({spread}) | {speed} | {memory:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1_000_000)
    parser.add_argument("--largest", type=int, default=5_000_000)
    arguments = parser.parse_args()
    classes = arguments.classes
    print("| Head | Classes | Ratio | Seconds per step | Speed | Peak GB |\n|---|---|---|---|---|---|")
    for ratio in (0.1, 1.0):
        plain = peer(classes, ratio, tuned=False)
        row("Plain dense", classes, ratio, plain, plain)
        row("Tuned dense", classes, ratio, peer(classes, ratio, tuned=True), plain)
        row("Parfocal", classes, ratio, ours(classes, ratio), plain)
    row("Parfocal, bf16 centres", arguments.largest, 0.1, ours(arguments.largest, 0.1, "bf16"))


if __name__ == "__main__":
    main()

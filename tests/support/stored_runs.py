"""What is measured of a stored run: by the release that wrote it, and by each later one."""

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

import parfocal

from support import last_state, logged

EXPECTED = "expected.json"


def write_probes(folder):
    """Four classes of lossless images, of the runs' own size, so that no decoder or filter has a say."""
    random = np.random.RandomState(0)
    for label in range(4):
        (folder / str(label)).mkdir(parents=True)
        for number in range(2):
            pixels = random.randint(128, size=(8, 8, 3)) + random.randint(128, size=3)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / str(label) / f"{number}.png")
    return folder


def embeddings_of(model, probes):
    return parfocal.embed(model, probes).embeddings.astype(float).round(6).tolist()


def go_on(run):
    """Resume to the end. Gives the losses, and how far each kind of tensor has moved."""
    before = _tensors(run)
    parfocal.train(run, {"train.stop_at": None}, resume=True)
    after, squares = _tensors(run), {}
    for name in before:
        if before[name].is_floating_point() and not name.endswith("/step"):
            kind = name.partition("/")[0]
            squares[kind] = squares.get(kind, 0) + float((after[name] - before[name]).square().sum())
    losses = {f"loss {entry['step']}": entry["loss"] for entry in logged(run, "train")}
    return losses | {f"{kind} moved": square**0.5 for kind, square in squares.items()}


def _tensors(run):
    parts = [load_file(file) for file in sorted(max(run.glob("checkpoints/step-*")).glob("centers/*"))]
    return last_state(run) | {f"centres' {key}": torch.cat([p[key] for p in parts]) for part in parts for key in part}

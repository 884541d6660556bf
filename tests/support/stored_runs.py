"""What is measured of a stored run: by the release that wrote it, and by each later one."""

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

import parfocal

from support import last_state, logged

EXPECTED = "expected.safetensors"


def write_probes(folder):
    """Four classes of lossless images, of the runs' own size, so that no decoder or filter has a say."""
    random = np.random.RandomState(0)
    for label in range(4):
        (folder / str(label)).mkdir(parents=True)
        for number in range(2):
            pixels = random.randint(128, size=(8, 8, 3)) + random.randint(128, size=3)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / str(label) / f"{number}.png")
    return folder


def outputs_of(model, probes, has_classes):
    """Log-probabilities are the logits, but for a constant in each row."""
    outputs = {"embeddings": torch.tensor(parfocal.embed(model, probes).embeddings)}
    if has_classes:
        tops = [one.top for one in parfocal.predict(model, probes, top=4).predictions]
        outputs["log-probabilities"] = torch.tensor([[top[name] for name in sorted(top)] for top in tops]).log()
    return outputs


def resumed(run):
    """Resume to the end. Gives the losses, and every tensor of the last checkpoint."""
    parfocal.train(run, {"train.stop_at": None}, resume=True)
    losses = torch.tensor([entry["loss"] for entry in logged(run, "train")])
    return {"losses": losses} | {f"resumed/{name}": tensor for name, tensor in _tensors(run).items()}


def _tensors(run):
    parts = [load_file(file) for file in sorted(max(run.glob("checkpoints/step-*")).glob("centers/*"))]
    return last_state(run) | {f"centres' {key}": torch.cat([p[key] for p in parts]) for part in parts for key in part}

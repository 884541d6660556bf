"""Small data, small networks and short cuts that many tests share."""

import json
import os
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from parfocal.config.loader import load_recipe
from parfocal.data.loader import Loader
from parfocal.distributed.mesh import Mesh
from parfocal.distributed.process_group import ProcessGroup
from parfocal.execution.executor import Executor
from parfocal.training.setup.assembly import assemble

from support.forks import ForkedCommand

PROJECT = Path(__file__).parents[2]
COLOURS = {"blue": (40, 60, 200), "green": (50, 190, 70), "red": (210, 50, 40)}

_COMMON = {
    "model.pretrained": False,
    "train.batch_size": 8,
    "execution.device": "cpu",
    "log.tensorboard": False,
    "log.report": False,
}
_SUPERVISED = _COMMON | {"evaluate.calibrate": False}  # which is tested by itself
OTHER_TASK = {"evaluate.calibrate": "auto"}
"""Lets one of the next three serve a task that has no such key."""
TINY_CNN = _SUPERVISED | {"model.name": "cnn_mini", "model.args": {"widths": [8, 8, 8]}, "data.size": 16}
TINY_RESNET = _SUPERVISED | {
    "model.name": "resnet10t",
    "model.args": {"channels": [8, 8, 16, 16], "drop_rate": 0.1, "drop_path_rate": 0.2, "zero_init_last": False},
    "data.size": 40,
}
VIT_SHAPE = {"embed_dim": 24, "depth": 4, "num_heads": 2, "patch_size": 4}
VIT_DROPOUT = dict.fromkeys(["drop_rate", "pos_drop_rate", "proj_drop_rate", "attn_drop_rate", "drop_path_rate"], 0.1)
TINY_VIT = _SUPERVISED | {"model.name": "vit_tiny_patch16_224", "model.args": VIT_SHAPE | VIT_DROPOUT, "data.size": 16}
TINY_DINO = _COMMON | {
    "task": "dino",
    "model.name": "vit_mini",
    "model.args": VIT_SHAPE | {"depth": 2},
    "data.size": 16,
    "dino.views.local_crops": 2,
    "dino.head": {"outputs": 50, "hidden": 32, "bottleneck": 16},
}
TINY_FACES = _COMMON | {
    "task": "recognize",
    "model.name": "iresnet18",
    "model.args": {"depths": [1, 1, 1, 1], "widths": [4, 4, 8, 8]},
    "data.size": 24,
    "recognize.embedding_size": 12,
}


def write_people(folder, names, per_person=4, seed=0):
    """Each name gets a pattern of its own, under noise. Files are named as LFW's are."""
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
        pattern = np.random.RandomState(zlib.crc32(name.encode())).randint(256, size=(3, 3, 3))
        noise = np.random.RandomState(seed).normal(0, 8, (per_person, 24, 24, 3))
        for number, pixels in enumerate(pattern.repeat(8, 0).repeat(8, 1) + noise, start=1):
            picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            picture.save(folder / name / f"{Path(name).name}_{number:04d}.jpg", quality=95)
    return folder


def write_photos(folder, per_class, seed=0, classes=COLOURS):
    """Noisy tinted JPEGs of many shapes."""
    random = np.random.RandomState(seed)
    for name in classes:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            noise = random.normal(COLOURS.get(name, (128, 128, 128)), 50, (*random.randint(20, 70, 2), 3))
            Image.fromarray(noise.clip(0, 255).astype(np.uint8)).save(folder / name / f"{number}.jpg")
    return folder


def as_arguments(overrides):
    return [f"{key}={json.dumps(value)}" for key, value in overrides.items()]


def child_environment():
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(PROJECT / folder) for folder in ("src", "tests"))}


def start_command(*arguments, **options):
    return ForkedCommand(arguments, **options)


def run_command(*arguments):
    """In a fresh interpreter, as a user would. Its imports take seconds."""
    command = [sys.executable, "-m", "parfocal", *map(str, arguments)]
    return subprocess.run(command, env=child_environment(), capture_output=True, text=True, timeout=300)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def logged(run, kind):
    path = Path(run) / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]


def last_state(run):
    """Every tensor of the newest checkpoint, put together from its shards without Parfocal's help."""
    from safetensors import safe_open

    pieces = {}
    for file in max(Path(run).glob("checkpoints/step-*")).glob("tensors/*.safetensors"):
        with safe_open(file, "pt") as opened:
            places = json.loads(opened.metadata()["DCP_SHARDING_INFO"])
        for name, tensor in load_file(file).items():
            pieces.setdefault(name, []).append((places[name]["saved_offsets"], tensor.clone()))
    ordered = {
        name: [tensor for _, tensor in sorted(parts, key=lambda part: part[0])] for name, parts in pieces.items()
    }
    return {name: parts[0] if len(parts) == 1 else torch.cat(parts) for name, parts in ordered.items()}


def assert_identical(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def worst_error(actual, expected):
    """The largest relative L2 error of any tensor, with a floor for tensors that are nearly zero."""
    assert actual.keys() == expected.keys()
    rms = torch.cat([tensor.double().flatten() for tensor in expected.values()]).square().mean().sqrt()
    return max(
        float((actual[name].double() - tensor).norm() / (tensor.double().norm() + 1e-3 * rms * tensor.numel() ** 0.5))
        for name, tensor in expected.items()
    )


class Bench:
    """An executor on synthetic images, to be stepped by hand."""

    def __init__(self, overrides, process_group=None):
        self.assembly = assembly = assemble(load_recipe("synthetic", overrides))
        process_group = process_group or ProcessGroup(torch.device("cpu"))
        mesh = Mesh(process_group, assembly.layout(process_group))
        self.executor = Executor(assembly.task, assembly.profile, assembly.optimization, mesh, assembly.recipe.seed)
        self.network = assembly.task.network

    def batch(self, step):
        load = lambda rows, steps: self.assembly.load(Loader(0), rows, steps)  # noqa: E731
        return next(self.executor.batches(load, range(step, step + 1)))

    def weights(self):
        return {name: tensor.clone() for name, tensor in self.network.state_dict().items()}

    def change(self, step=0):
        """What one step adds to each weight and buffer."""
        before = self.weights()
        self.executor.step(self.batch(step))
        return {name: tensor.double() - before[name] for name, tensor in self.weights().items()}

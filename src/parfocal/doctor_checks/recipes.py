"""Small recipes of every task, with images that are made up, so that nothing is downloaded."""

from pathlib import Path
from typing import Any

from parfocal.config.sections.data import Synthetic
from parfocal.data.readers.synthetic import synthetic_dataset

Settings = dict[str, Any]

USUAL: Settings = {"model.pretrained": False, "train.batch_size": 16, "log.report": False, "log.tensorboard": False}
_SMOOTH = {"act_layer": "silu"}
"""At a ReLU's kink only fp64 can tell rounding from a fault, and MPS has none."""
_RESNET: Settings = {
    "model.name": "resnet10t",
    "model.args": {"channels": [16, 16, 32, 32], "drop_rate": 0.1, "drop_path_rate": 0.2, "zero_init_last": False}
    | _SMOOTH,
    "data.size": 48,
    "data.resize": "squash",
    "data.crop_fraction": 1.0,
    "augment": {"crop": "resized", "flip": 0.5},
    "evaluate.calibrate": False,
}
_VIT: Settings = {"embed_dim": 32, "depth": 2, "num_heads": 2, "patch_size": 4}
CLASSIFIER: Settings = USUAL | _RESNET | {"task": "classify", "ema": 0.9, "optimizer.clip": 1.0, "augment.mixup": 0.8}
TIMED: Settings = USUAL | {"model.name": "resnet18", "data.size": 224, "optimizer.name": "sgd"}


def by_task(folder: Path) -> dict[str, tuple[str, Settings]]:
    """Each task's source and settings. It may write into the folder."""
    faces = {"model.name": "vit_mini", "model.args": _VIT, "data.size": 16}
    dino = {"model.name": "vit_mini", "model.args": _VIT, "data.size": 16, "dino.views.local_crops": 2}
    dino["dino.head"] = {"outputs": 64, "hidden": 32, "bottleneck": 16}
    return {
        "classify": ("synthetic", CLASSIFIER),
        "regress": (_table(folder), USUAL | _RESNET | {"task": "regress", "data.val": 0}),
        "recognize": ("synthetic", USUAL | faces | {"task": "recognize", "recognize.embedding_size": 16}),
        "dino": ("synthetic", USUAL | dino | {"task": "dino"}),
    }


def _table(folder: Path) -> str:
    images, lines = synthetic_dataset(Synthetic(samples=48), (48, 48)), ["image,value"]
    for index in range(len(images)):
        images.open(index).save(folder / f"{index}.png")
        lines.append(f"{index}.png,{images.label(index) / 4}")
    (table := folder / "values.csv").write_text("\n".join(lines), encoding="utf-8")
    return str(table)

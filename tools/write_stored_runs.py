"""Write the small stopped runs that `tests/training/test_stored_runs.py` resumes, and what this release computes.

Run it once for each release that changes a stored format, and leave the folders of earlier releases as they are.
Name only the kinds whose files differ from those of the release before.

    python tools/write_stored_runs.py tests/stored_runs/3 classify recognize
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from safetensors.torch import save_file

import parfocal

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.stored_runs import EXPECTED, outputs_of, resumed, write_probes

_COMMON = {
    "model": {"name": "cnn_mini", "pretrained": False, "args": {"widths": [4, 6], "halvings": 1}},
    "data": {"train": "synthetic", "size": 8, "val": 0.25, "workers": 0, "synthetic": {"samples": 48, "classes": 4}},
    "train": {"batch_size": 8, "steps": 8, "stop_at": 4},
    "optimizer": {"name": "sgd", "lr": 0.1},
    "evaluate.every": 4,
    "checkpoint.keep": 1,
    "log.every": 1,
    "log.report": False,
    "execution.device": "cpu",
}
_ADAM = {"optimizer": {"name": "adamw", "lr": 0.02, "eps": 1e-4}}  # a smaller eps would amplify rounding
# No image is resampled or changed in colour, so that a new Pillow or a faster crop changes nothing.
_WHOLE_IMAGES = {"augment": {"crop": "center", "flip": 0}}
_WHOLE_VIEWS = {"global_area": [1, 1], "local_crops": 0, "flip": 0, "grey": 0, "blur": [0, 0, 0], "solarize": 0}
RUNS = {
    "classify": _ADAM | _WHOLE_IMAGES | {"ema": 0.7},
    "recognize": _WHOLE_IMAGES | {"task": "recognize", "recognize.embedding_size": 6, "optimizer.lr": 0.002},
    "dino": _ADAM
    | {
        "task": "dino",
        "dino.views": _WHOLE_VIEWS | {"color_jitter": {"probability": 0}},
        "augment.crop_ratio": [1, 1],
        "dino.head": {"outputs": 10, "hidden": 8, "bottleneck": 4},
        "data.val": 0,
    },
    "quantized": _WHOLE_IMAGES | {"quantization.profile": "portable", "quantization.calibration.samples": 16},
}


def main(target: Path, kinds: list[str]) -> None:
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        probes = write_probes(Path(scratch, "probes"))
        for name in kinds or RUNS:
            run = target / name
            with mock.patch("parfocal.training.job.describe_environment", return_value={}):
                parfocal.train("synthetic", _COMMON | RUNS[name], output=run)
            (run / ".lock").unlink()
            copy = Path(shutil.copytree(run, Path(scratch, name)))
            has_classes = bool(json.loads((run / "run.json").read_text())["classes"])
            save_file(outputs_of(copy, probes, has_classes) | resumed(copy), run / EXPECTED)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

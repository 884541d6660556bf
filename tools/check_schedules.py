"""Compare the learning rates of converted recipes with those that MMEngine's and PLSC's own schedulers gave.

    python tools/check_schedules.py CONFIGS ORACLE

CONFIGS is the `configs` folder of the `mmpretrain` wheel, and ORACLE holds `mmpretrain_lr.json` and `plsc_lr.json`.
"""

import json
import sys
import tempfile
from pathlib import Path

import parfocal
from parfocal.config.durations import Clock
from parfocal.config.loader import load_recipe
from parfocal.optim.schedules import TimedSchedule

TOLERANCE = 1e-9


def worst_error(file, text, run, epoch):
    file.write_text(text)
    parfocal.convert(file, output=file.with_name("native.yaml"))
    recipe = load_recipe(file.with_name("native.yaml"))
    clock, errors = Clock(epoch, recipe.train.steps or round(recipe.train.epochs * epoch)), []
    for key, schedule in (("lr", recipe.schedule), ("weight_decay", recipe.weight_decay_schedule)):
        timed, base = TimedSchedule(schedule, clock), getattr(recipe.optimizer, key)
        for step, wanted in zip(run["steps"], run.get(key, ()), strict=False):
            errors.append(abs(timed(base, step) - wanted) / (wanted or 1))
    print(f"{max(errors):.0e}  {run['config']}")
    return max(errors)


def main(configs, oracle):
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        for run in json.loads((oracle / "mmpretrain_lr.json").read_text()):
            # Some of these networks and hooks are refused, so each file's schedule goes with a plain ResNet.
            length = {"by_epoch": True, "max_epochs": run["max_epochs"]} if run["max_epochs"] else None
            config = {
                "_base_": str(configs.resolve() / "resnet/resnet18_8xb32_in1k.py"),
                "param_scheduler": run["param_scheduler"],
                "optim_wrapper": {"optimizer": {"lr": run["base_lr"], "weight_decay": run.get("base_weight_decay", 0)}},
                "train_cfg": length or {"by_epoch": False, "max_iters": run["total_iters"], "_delete_": True},
            }
            text = "\n".join(f"{key} = {value!r}" for key, value in config.items())
            errors.append(worst_error(Path(folder, "config.py"), text, run, run["iters_per_epoch"]))
        for run in json.loads((oracle / "plsc_lr.json").read_text()):
            text = json.dumps({"Global": {"epochs": run["epochs"]}, "LRScheduler": run["LRScheduler"]})
            errors.append(worst_error(Path(folder, "plsc.yaml"), text, run, run["steps_per_epoch"]))
    return max(errors) > TOLERANCE


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))

import shutil
from pathlib import Path

import parfocal
from parfocal.config.relocation import relocated

TINY = {"model.name": "test_resnet", "model.pretrained": False, "data.size": 32, "data.workers": 0, "train.steps": 2}


def test_a_moved_project_evaluates_and_resumes(photos):
    shutil.copytree(photos, "project/photos")
    parfocal.train("project/photos", TINY | {"train.stop_at": "50%"}, output="project/runs/a")
    before = parfocal.eval("project/runs/a").metrics
    Path("project").rename("moved")
    assert parfocal.eval("moved/runs/a").metrics == before
    assert parfocal.train("moved/runs/a", resume=True).steps == 2


def test_only_paths_that_are_gone_follow_the_move():
    for folder in ("new/run", "new/train", "new/val", "old/val"):
        Path(folder).mkdir(parents=True)
    here = Path.cwd()
    data = {"train": f"{here}/old/train", "val": {"a": f"{here}/old/val"}, "group": f"{here}/old/train"}
    assert relocated({"data": data}, Path("new/run")) == {"data": data | {"train": f"{here}/new/train"}}

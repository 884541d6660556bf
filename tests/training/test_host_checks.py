"""What the hosts of one job must have in common."""

import shutil
from types import SimpleNamespace

import pytest

import parfocal
from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.training.host_checks import check_same_job
from parfocal.training.setup.assembly import assemble

from support import TINY_CNN, write_photos


def check(*hosts):
    gathered = []
    group = SimpleNamespace(gather=lambda own: gathered.append(own) or gathered)
    for folder, settings in hosts:
        check_same_job(assemble(load_recipe(folder, TINY_CNN | settings)), "one layout", group)


def test_hosts_must_have_the_same_teacher_and_give_it_the_same_say(photos, run):
    shutil.copytree(run.run, "copy")
    other = parfocal.train(photos, TINY_CNN | {"train.steps": 1}).run
    first = photos, {"classify.distill.teacher": str(run.run)}
    check(first, (photos, {"classify.distill.teacher": "copy"}))
    for settings, what in (({"weight": 0.9}, "distill.weight"), ({"teacher": str(other)}, "the teacher")):
        with pytest.raises(BadInputError, match=what):
            check(first, (photos, {"classify.distill": {"teacher": "copy"} | settings}))


def test_hosts_may_keep_the_data_in_other_places_and_must_share_its_images_and_the_recipe(photos, tmp_path):
    shutil.copytree(photos, "here")
    write_photos(tmp_path / "here/test", per_class=2, seed=5)
    shutil.copytree("here", "there")
    check(("here", {}), ("there", {"data.workers": 1}))
    with pytest.raises(BadInputError, match=r"Ranks 0 and 1 differ in optimizer.lr\."):
        check(("here", {}), ("there", {"optimizer.lr": 0.5}))
    (tmp_path / "there/test/red/0.jpg").unlink()
    with pytest.raises(BadInputError, match="differ in the images"):
        check(("here", {}), ("there", {}))

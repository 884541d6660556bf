"""The manual's commands run, its recipes resolve, and its links lead somewhere."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import parfocal

from support import OTHER_TASK, PROJECT, TINY_CNN, TINY_DINO, as_arguments, write_people

PAGES = {path.name: path for path in (PROJECT / "README.md", *sorted((PROJECT / "docs").rglob("*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def _users_files(photos):
    shutil.copytree(photos, "photos")
    write_people(Path("people"), "abcde")
    shutil.copy("photos/val/red/0.jpg", "photo.jpg")


@pytest.mark.usefixtures("_users_files")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
def test_commands_run(page, command, run):
    if page not in ("README.md", "tutorial.md"):
        shutil.copytree(run.run, "runs/photos")
    for line in "".join(blocks(page, "sh")).splitlines():
        program, name, *arguments = shlex.split(line, comments=True)
        if name in ("train", "align", "plan"):  # with a network that needs no download and no time
            tiny = TINY_DINO if "task=dino" in line else {} if "model.pretrained" in line else TINY_CNN | OTHER_TASK
            arguments[1:1] = as_arguments(tiny | {"train.epochs": 1, "train.batch_size": 16, "train.norm_batch": 2})
        code, _, errors = command(name, *arguments)
        assert (program, code) == ("parfocal", 0), f"{line}\n{errors}"


@pytest.mark.usefixtures("_users_files")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")])
def test_recipes_resolve(page, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for code in blocks(page, "python"):
        Path(code.split()[1]).write_text(code)
    for text in blocks(page, "yaml"):
        Path("recipe.yaml").write_text(text)
        assert parfocal.train("recipe.yaml", ["data.train=photos", "data.size=32"], dry_run=True).samples["train"] == 36


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https)([^)#]+)#?([^)]*)\)", PAGES[page].read_text()):
        headings = re.findall(r"^#+ (.*)", (PAGES[page].parent / target).read_text(errors="ignore"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]


def test_the_recipe_reference_is_up_to_date():
    written = runpy.run_path(str(PROJECT / "tools/write_recipe_reference.py"))["page"]()
    assert PAGES["recipe-reference.md"].read_text() == written, "run `make docs`"
    assert "|  |" not in written

"""Crops, flips and a stored head are kept only where the training images allow them."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file

import parfocal
from parfocal.config.loader import load_recipe
from parfocal.data.dataset import Dataset
from parfocal.data.transforms.crops import CenterCrop, WholeCrop
from parfocal.distributed.process_group import ProcessGroup
from parfocal.tasks.common.separability import judge
from parfocal.training.setup.assembly import assemble
from parfocal.training.setup.linear_probe import Sample

from support import TINY_CNN, TINY_DINO, assert_identical, write_photos

SMALL = TINY_CNN | {"data.val": 0, "data.workers": 0}
WHOLE, CROPPED = ("squash", 1.0, "whole"), ("shortest", 1.0, "padded")
RIGHT = np.tril(np.ones((8, 8), bool))


def write_marked(folder, marks, shape=(16, 16), count=10):
    """For each class, grey noise with a (top, left, mask, colour) on it."""
    random = np.random.RandomState(0)
    for name, (top, left, mask, colour) in marks.items():
        Path(folder, name).mkdir(parents=True)
        for number in range(count):
            pixels = random.randint(118, 138, (*shape, 3), np.uint8)
            pixels[top : top + mask.shape[0], left : left + mask.shape[1]][mask] = colour
            Image.fromarray(pixels).save(f"{folder}/{name}/{number}.png")
    return folder


def blobs(*colours):
    return {f"blob{place}": (4, 4, np.ones((8, 8), bool), colour) for place, colour in enumerate(colours)}


def pitted(top, left, side):
    return {"pitted": (top, left, np.ones((side, side), bool), 0), "sound": (0, 0, np.zeros((1, 1), bool), 0)}


def decided(source, overrides=None):
    return assemble(load_recipe(source, SMALL | (overrides or {})), process_group=ProcessGroup(torch.device("cpu")))


def framing(recipe):
    return (recipe.data.resize, recipe.data.crop_fraction, recipe.augment.crop), recipe.augment.flip


@pytest.mark.parametrize(("shape", "place"), [((16, 64), (4, 0, 8)), ((64, 16), (56, 4, 8)), ((16, 16), (0, 0, 2))])
def test_a_defect_at_an_end_or_in_a_corner_is_not_cropped(shape, place, messages):
    assembly = decided(write_marked("parts", pitted(*place), shape, count=20))
    assert framing(assembly.recipe)[0] == WHOLE
    assert any("not cropped: a crop confuses 'pitted' and 'sound'" in message for message in messages)
    assert assembly.metadata.preprocessing(Image.open("parts/pitted/0.png"))[0].min() < 20


def test_two_mirrored_classes_among_many_stop_the_flip(messages):
    others = blobs((255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0))
    assert framing(decided(write_marked("plain", others)).recipe) == (CROPPED, 0.5)
    write_marked("mixed", others | {"b": (4, 4, RIGHT, 0), "d": (4, 4, RIGHT[:, ::-1], 0)})
    assert decided("mixed").recipe.augment.flip == 0
    assert any("a flip confuses 'b' and 'd'" in message for message in messages)


def test_mirrored_labels_among_several_stop_the_flip():
    write_marked("images", blobs((255, 0, 0)) | {"b": (4, 4, RIGHT, 0), "d": (4, 4, RIGHT[:, ::-1], 0)})
    for labels, flip in (({"b": "b;dark", "d": "d;dark"}, 0), ({"b": "dark;sharp", "d": "dark;sharp"}, 0.5)):
        rows = [f"{path},{labels.get(path.parent.name, 'red')}\n" for path in sorted(Path("images").glob("*/*"))]
        Path(f"{flip}.csv").write_text("image,labels\n" + "".join(rows))
        recipe = decided(f"{flip}.csv", {"data.multi_label": True}).recipe
        assert recipe.augment.flip == flip


@pytest.mark.parametrize(("colours", "count"), [((0, 0, 255), 10), ((0, 255), 3)])
def test_without_evidence_nothing_is_cropped_or_flipped(colours, count):
    assert framing(decided(write_marked("unclear", blobs(*colours), count=count)).recipe) == (WHOLE, 0)


def test_what_was_asked_for_stays():
    write_marked("parts", pitted(4, 0, 8), (16, 64), count=3)
    asked = {"data.resize": "shortest", "augment.crop": "resized", "augment.flip": 0.3}
    assert framing(decided("parts", asked).recipe) == (("shortest", 1.0, "resized"), 0.3)
    implied = {"data.crop_fraction": 0.8, "augment.padding": 2}
    assert framing(decided("parts", implied).recipe) == (("shortest", 0.8, "padded"), 0)
    assert framing(decided("parts", {"model.freeze": "backbone"}).recipe) == (("squash", 1.0, "center"), 0)


def test_the_recipe_holds_the_decision_and_a_run_from_it_sees_what_its_start_missed():
    write_marked("parts", pitted(4, 0, 8), (16, 64))
    parfocal.train("parts", SMALL | {"train.steps": 0}, output="whole")
    assert framing(load_recipe("whole")) == framing(decided("parts").recipe)
    parfocal.train("parts", SMALL | {"train.steps": 0, "data.resize": "shortest"}, output="blind")
    assert decided("parts", {"model.pretrained": "blind"}).recipe.data.resize == "squash"


def test_a_run_keeps_its_own_frame_unless_that_does_harm(run):
    few = write_photos(Path("few"), per_class=3)
    assert framing(decided(few, {"model.pretrained": run.run}).recipe) == (("shortest", 0.8, "whole"), 0)


def test_a_run_from_when_the_flip_was_the_default_resumes_with_it():
    write_marked("signs", {"b": (4, 4, RIGHT, 0), "d": (4, 4, RIGHT[:, ::-1], 0)}, count=4)
    settings = SMALL | {"train.steps": 2}
    parfocal.train("signs", settings | {"augment.flip": 0.5, "train.stop_at": 1}, output="run")
    assert json.loads(Path("run/run.json").read_text())["requested"]["augment"]["flip"] == 0.5
    assert parfocal.train("signs", settings, output="run", resume=True).steps == 2
    assert yaml.safe_load(Path("run/recipe.yaml").read_text())["augment"]["flip"] == 0.5


def test_a_backbone_without_labels_embeds_the_whole_image():
    data = assemble(load_recipe("synthetic", TINY_DINO)).recipe.data
    assert (data.resize, data.crop_fraction) == ("squash", 1.0)


def test_the_whole_crop_varies_and_loses_no_corner():
    preprocessing = assemble(load_recipe("synthetic", SMALL | {"data.size": 32})).metadata.preprocessing
    pixels = np.zeros((32, 128, 3), np.uint8)
    pixels[:3, :12, 0] = pixels[-3:, -12:, 1] = 255
    crops = np.stack([WholeCrop(CenterCrop(preprocessing, False))(Image.fromarray(pixels)) for _ in range(30)])
    assert crops.shape[1:] == (32, 32, 3)
    assert crops.max((1, 2))[:, :2].min() > 200
    assert len(np.unique(crops, axis=0)) > 5


@pytest.mark.parametrize(("order", "is_kept"), [([0, 1, 2], True), ([0, 2, 1], False), ([1, 2, 0], False), (0, False)])
def test_a_head_from_a_plain_file_is_kept_only_if_it_fits(run, photos, order, is_kept):
    weights = load_file(run.run / "model.safetensors")
    for name in ("head.weight", "head.bias"):
        weights[name] = weights[name][order] if order else torch.zeros_like(weights[name])
    save_file(weights, "plain.safetensors")
    assembly = decided(photos, {"model.pretrained": "plain.safetensors"})
    assert (assembly.recipe.model.new_head, assembly.recipe.classify.fit_head) == (not is_kept, not is_kept)
    fresh = decided(photos, {"model.pretrained": "plain.safetensors", "model.new_head": True}).task.network.state_dict()
    assert_identical(assembly.task.network.state_dict(), weights if is_kept else fresh)


@pytest.mark.parametrize(("width", "fitted"), [(4, 1), (7, 1), (4, 2), (12, 2)])
def test_held_out_scores_are_those_of_a_ridge_regression_without_the_group(width, fitted):
    groups = np.array([7, 7, 7, 1, 2, 2, 3, 4, 5, 7])
    images = replace(Dataset.from_names("", None, ["a"] * 10), groups=groups)
    features = np.random.RandomState(0).normal(size=(2, 10, width))
    scores = Sample(images, np.arange(1)).held_out_scores(torch.from_numpy(features), np.ones((10, 1)), 0, 1, fitted)
    scaled = (features - features[0].mean(0)) / np.sqrt(features[0].var(0).sum())
    design = np.concatenate([scaled, np.ones((2, 10, 1))], 2)
    for held in range(10):
        rest = design[:fitted, groups != groups[held]].reshape(-1, width + 1)
        weights = np.linalg.solve(rest.T @ rest + fitted * np.eye(width + 1), rest.T @ np.ones((len(rest), 1)))
        np.testing.assert_allclose(scores[:, held], design[:, held] @ weights)


@pytest.mark.parametrize(("lost", "flags"), [(0, (True, False)), (1, (True, False)), (8, (False, True))])
def test_a_change_is_harmful_once_it_loses_more_images_than_chance_would(lost, flags):
    truth = np.eye(2, dtype=bool).repeat(50, 0)
    after = truth.astype(float)
    after[:lost] = after[-1]
    verdict = judge(truth.astype(float), after, truth, "ab", 0.8, multi_label=False)
    assert (verdict.is_harmless, verdict.is_harmful) == flags

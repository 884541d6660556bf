"""`report.html`."""

import base64
import io
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import parfocal
from parfocal import BadInputError
from parfocal.core.intervals import of_difference, wilson
from parfocal.tasks.classify.report.calibration import Reliability
from parfocal.tasks.classify.report.confusion import confusion_matrix
from parfocal.tasks.dino import report

from support import TINY_CNN, TINY_DINO, TINY_FACES, write_people, write_photos

REPORTED = {"log.report": True, "train.steps": 3}
HOSTILE = '<img src=x onerror="alert(1)">'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.words = [], [], []
        self.feed(html.read_text() if isinstance(html, Path) else html)
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href") or name.startswith("on")]

    def handle_data(self, data):
        self.words.append(data)


def section(path, title):
    return Page(re.search(rf'<section id="{title}">.*?</section>', path.read_text(), re.DOTALL)[0])


def test_the_intervals_are_newcombes():
    """The worked examples of his two papers in Statistics in Medicine 17 (1998)."""
    assert wilson(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert of_difference(0.8, wilson(0.8, 70), 0.6, wilson(0.6, 80)) == pytest.approx((0.0524, 0.3339), abs=1e-4)


def test_the_calibration_error_weighs_each_bin():
    scores, is_right = np.array([0.95, 0.95, 0.95, 0.95, 0.5]), np.array([True, True, False, False, True])
    assert Reliability.of(scores, is_right).error == pytest.approx(0.8 * 0.45 + 0.2 * 0.5)


def test_a_classifiers_report_is_offline_finds_a_wrong_label_and_keeps_names_as_text(photos):
    shutil.copytree(photos, "photos")
    Path("photos/val/red/0.jpg").rename("photos/val/blue/misplaced.jpg")
    for split in ("train", "val"):
        Path("photos", split, "green").rename(Path("photos", split, HOSTILE))
    result = parfocal.train("photos", TINY_CNN | {"log.report": True, "train.epochs": 8, "optimizer.lr": 0.02})
    page, mistakes = Page(result.report), section(result.report, "confident-mistakes")
    assert "script" not in page.tags
    assert all(address.startswith(("data:image/", "#")) for address in page.addresses)
    assert (HOSTILE in page.text, "Left out" in page.text) == (True, False)
    assert all(words in page.text for words in ("93.3%", "70.2 to 98.8%", "cnn_mini", "Expected calibration error"))
    picture, _, _ = mistakes.addresses  # then again, beside its heat map
    assert "labelled blue" in mistakes.text
    assert np.asarray(Image.open(io.BytesIO(base64.b64decode(picture.partition(",")[2])))).mean((0, 1)).argmax() == 0
    assert section(result.report, "curves").tags.count("svg") >= 4


def test_a_thousand_classes_give_a_map_and_their_worst_confusions():
    labels = np.arange(5000) % 1000
    predicted = np.where(labels == 17, 901, labels)
    html = confusion_matrix(labels, predicted, [f"kind {number}" for number in range(1000)])
    assert "kind 17 → kind 901 5 of 5" in Page(html).text
    assert len(html) < 30_000


@pytest.mark.parametrize(
    ("settings", "titles"),
    [
        (TINY_FACES, {"ROC", "Score distributions", "Hardest pairs"}),
        (TINY_DINO | {"data.val": 0.3}, {"Collapse signals", "Attention maps", "Nearest neighbours"}),
    ],
    ids=["recognize", "dino"],
)
def test_each_task_has_its_sections(settings, titles):
    run = parfocal.train(write_people(Path("people"), "abcde"), settings | {"train.steps": 2})
    report = parfocal.report(run.run)
    assert (report.left_out, titles - set(report.sections)) == ({}, set())
    low, high = report.runs[0].interval
    assert low <= report.runs[0].value == run.metrics[report.runs[0].metric] <= high


def test_several_labels_per_image(photos):
    rows = [f"{path},{path.parent.name}{';warm' * (path.parent.name == 'red')}" for path in photos.glob("*/*/*")]
    Path("labels.csv").write_text("\n".join(["image,labels", *sorted(rows)]))
    page = Page(parfocal.train("labels.csv", TINY_CNN | REPORTED | {"data.multi_label": True}).report)
    assert ("Mean average precision" in page.text, "Left out" in page.text) == (True, False)


def test_quantizing_adds_its_findings(photos):
    run = parfocal.train(photos, TINY_CNN | REPORTED)
    found = parfocal.quantize(run.run, {"quantization.calibration": {"samples": 8, "rounding": False}})
    text = section(run.report, "quantization").text
    assert all(words in text for words in (f"{found.quantized['top1']:.2%}", next(iter(found.sensitivity)), " ms"))


def test_a_comparison_shows_only_the_keys_that_differ(photos, command):
    for name, rate in (("slow", 0.001), ("fast", 0.03)):
        parfocal.train(photos, TINY_CNN | {"train.steps": 2, "optimizer.lr": rate}, output=name)
    assert command("report", "slow", "fast")[0] == 0
    text = section(Path("comparison.html"), "recipe-differences").text
    assert ("optimizer.lr 0.001 0.03" in text, "batch_size" in text) == (True, False)


def test_without_its_data_a_report_says_what_is_missing_and_keeps_the_fuller_one():
    run = parfocal.train(write_photos(Path("photos"), 6), TINY_CNN | REPORTED)
    whole = run.report.read_text()
    Path("photos").rename("moved")
    report = parfocal.report(run.run)
    assert "data.train=PATH" in report.left_out["Confusion"]
    assert report.earlier.read_text() == whole
    assert parfocal.report(run.run, ["data.train=moved"]).left_out == {}


def test_a_section_that_fails_costs_neither_the_run_nor_the_others(photos, monkeypatch):
    monkeypatch.setattr(report, "attention_maps", lambda _: 1 / 0)
    text = Page(parfocal.train(photos, TINY_DINO | REPORTED).report).text
    assert ("Left out: Attention maps" in text, "Nearest neighbours" in text) == (True, True)


def test_bad_input(run, photos):
    for runs, options, cause in [
        (photos, {}, "not a run folder"),
        ("hf-hub:timm/resnet18.a1_in1k", {}, "train.steps=0"),
        (run.run, {"output": "report.pdf"}, "ends in .html"),
        (run.run, {"overrides": ["seed=1"]}, "cannot change a report"),
    ]:
        with pytest.raises(BadInputError, match=cause):
            parfocal.report(runs, **options)

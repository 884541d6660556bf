import numpy as np
import pytest
import torch

import parfocal
from parfocal.data.dataset import Dataset
from parfocal.tasks.common.search.probes import ClassProbe
from parfocal.training.estimate.learning_curve import LearningCurve

from support import TINY_CNN, write_photos


def curve(count, width, distance, groups=None):
    labels, random = np.arange(count) % 2, np.random.RandomState(0)
    features = random.randn(count, width) + distance / np.sqrt(width) * labels[:, None]
    images = Dataset("", None, np.arange(count), labels, ("a", "b"), groups=groups)
    return LearningCurve.of(ClassProbe(), images, torch.from_numpy(features), 0)


@pytest.mark.parametrize(
    ("count", "width", "distance", "is_rising"),
    [(200, 1500, 4, True), (600, 2, 1.5, False), (200, 10, 20, False)],
    ids=["short of images", "overlapping", "perfect"],
)
def test_more_images_are_advised_only_where_a_doubling_has_helped(count, width, distance, is_rising):
    found = curve(count, width, distance)
    assert (found.is_rising, found.with_all - found.with_half > 0.03) == (is_rising, is_rising)


def test_a_few_groups_tell_nothing():
    assert curve(200, 10, 2, groups=np.arange(200) % 10) is None


def test_the_report_opens_with_what_to_act_on(tmp_path):
    data = write_photos(tmp_path / "data", per_class=20)
    (data / "blue/0.jpg").rename(data / "red/blue.jpg")
    settings = TINY_CNN | {"classify.fit_head": True, "train.steps": 0, "log.report": True}
    opening = parfocal.train(data, settings).report.read_text().partition("<main>")[2].partition("<section")[0]
    assert "misses 1 of 21 images of &#39;red&#39; (by cross-validation on all labelled images)" in opening
    assert "One training image looks wrongly labelled" in opening
    assert "Would more images help?" in opening

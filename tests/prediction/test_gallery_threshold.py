"""The threshold of `predict --gallery`, and the rates that it reports."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import parfocal
from parfocal import BadInputError
from parfocal.prediction.gallery_threshold import SearchTrials


def photos_of(identities, each, generator, likeness):
    """(identities, each, 32) unit vectors. `likeness` is what all have in common, as a classifier's features do."""
    centres = torch.randn(identities, 1, 32, generator=generator) + likeness
    return functional.normalize(centres + 0.4 * torch.randn(identities, each, 32, generator=generator), dim=2)


def trials_of(gallery):
    rows = gallery.flatten(0, 1).numpy()
    chunks = [(start, rows[start : start + 700]) for start in range(0, len(rows), 700)]
    return SearchTrials.of(lambda: chunks, np.arange(len(gallery)).repeat(gallery.shape[1]))


@pytest.mark.parametrize("likeness", [0, 2])
@pytest.mark.parametrize(("identities", "each"), [(2, 5), (25, 1), (25, 5), (1100, 2)])
def test_few_strangers_are_named_and_the_estimates_hold_on_new_photos(identities, each, likeness):
    generator, outcomes = torch.Generator().manual_seed(0), []
    for _ in range(1 if identities > 100 else 20):
        gallery, new = photos_of(identities, each + 1, generator, likeness).split([each, 1], 1)
        trials, strangers = trials_of(gallery), photos_of(1000, 1, generator, likeness)[:, 0]
        threshold, known = trials.threshold(0.1), gallery.flatten(0, 1).T
        best, nearest = (new[:, 0] @ known).max(1)
        right = (best > threshold) & (nearest // each == torch.arange(identities))
        named = (strangers @ known).amax(1) > threshold
        estimates = trials.strangers_named(threshold), trials.enrolled_named(threshold) or np.nan
        outcomes.append([named.float().mean(), right.float().mean(), *estimates])
    named, right, named_estimate, right_estimate = np.mean(outcomes, 0)
    assert (named <= 0.05, right >= 0.8) == (True, True), (named, right)
    if identities > 2 and each > 1:
        assert (named_estimate, right_estimate) == (pytest.approx(named, abs=0.02), pytest.approx(right, abs=0.1))


def test_copies_of_a_photo_say_nothing_of_new_ones():
    gallery = photos_of(25, 1, torch.Generator().manual_seed(0), 0)
    once, twice = trials_of(gallery), trials_of(gallery.repeat(1, 2, 1))
    assert (twice.threshold(None), twice.enrolled_named(0)) == (pytest.approx(once.threshold(None), abs=0.02), None)
    under_two_names = trials_of(torch.cat([gallery, gallery[:1]]))
    assert under_two_names.threshold(None) == pytest.approx(once.threshold(None), abs=0.01)


def test_a_model_without_a_threshold_turns_a_stranger_away_and_tells_both_rates(run, photos, command):
    for name in ("red", "green"):
        shutil.copytree(photos / "train" / name, f"known/{name}")
    labels = [one.label for one in parfocal.predict(run.run, photos / "val", gallery="known").predictions]
    assert labels == [None] * 5 + ["green"] * 5 + ["red"] * 5
    shutil.copy(photos / "val/blue/0.jpg", "known/red/odd.jpg")
    code, output, errors = command("predict", run.run, photos / "val", "--gallery=known", "--threshold=-1", "--json")
    search, predictions = (json.loads(output)[key] for key in ("gallery", "predictions"))
    assert (code, search["threshold"], search["strangers_named"]) == (0, -1, 1)
    assert all(one["label"] for one in predictions)
    assert all(f": {search[rate]:.1%}" in errors for rate in ("strangers_named", "enrolled_named"))
    Path("one").mkdir()
    shutil.copy(photos / "val/red/0.jpg", "one")
    with pytest.raises(BadInputError, match="set --threshold"):
        parfocal.predict(run.run, photos / "val/blue", gallery="one")

"""A file of weights does not say what network it is for."""

import pytest
import timm
from safetensors.torch import save_file

import parfocal
from parfocal import BadInputError


def test_the_default_network_does_not_take_some_blocks_of_a_deeper_one():
    save_file(timm.create_model("resnet18", layers=(3, 2, 2, 2)).state_dict(), "deeper.safetensors")
    settings = {"model.pretrained": "deeper.safetensors", "data.size": 32}
    with pytest.raises(BadInputError, match=r"deeper network.*layer1\.2.*model\.name"):
        parfocal.train("synthetic", settings, dry_run=True)
    assert parfocal.train("synthetic", settings | {"model.name": "resnet18"}, dry_run=True).classes == 10

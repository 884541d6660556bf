import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models import PretrainedCfg
from timm.optim import param_groups_weight_decay

from parfocal.config.recipe import Recipe
from parfocal.config.sections.data import Data
from parfocal.config.sections.optimization import Optimizer
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.models.weights.pretrained import data_defaults
from parfocal.optim.groups import parameter_scales
from parfocal.training.setup.defaults import resolve_network


def test_wildcards_exempt_what_they_do_in_timm_but_not_in_a_stored_run():
    with torch.device("meta"):
        network = timm.create_model("xcit_nano_12_p16_224")
    network.no_weight_decay = lambda: {"pos_embed.*", "cls_token"}  # as timm's later versions have it
    groups = param_groups_weight_decay(network, 1.0, no_weight_decay_list=network.no_weight_decay())
    theirs = [weight for group in groups if not group["weight_decay"] for weight in group["params"]]
    now, stored = (
        {
            name
            for name, scales in parameter_scales(network, Optimizer(), wildcards=wildcards).items()
            if not scales.decay
        }
        for wildcards in (True, False)
    )
    assert now == {name for name, weight in network.named_parameters() if any(weight is one for one in theirs)}
    assert now - stored == {"pos_embed.token_projection.weight"}


@pytest.mark.parametrize("task", ["classify", "regress", "dino"])
@pytest.mark.parametrize(("asked", "resize"), [("auto", "pad"), ("squash", "squash")])
def test_every_task_keeps_the_border_mode(task, asked, resize, monkeypatch):
    config = PretrainedCfg(input_size=(3, 32, 32), crop_mode="border")
    monkeypatch.setattr("parfocal.training.setup.defaults.input_config", lambda _: config)
    recipe = Recipe.of({"task": task, "model": {"name": "vit_mini"}, "data": {"resize": asked}})
    assert resolve_network(recipe, trust_code=False, download=False)[0].data.resize == resize


@pytest.mark.parametrize("fraction", [1.0, 0.8])
@pytest.mark.parametrize("size", [(50, 31), (23, 90), (40, 37), (9, 9)])
def test_the_border_mode_gives_timms_pixels(fraction, size):
    config = PretrainedCfg(input_size=(3, 32, 32), crop_mode="border", crop_pct=fraction)
    steps = Preprocessing.from_recipe(Data.model_validate(data_defaults(config)))
    picture = Image.fromarray(np.random.RandomState(0).randint(256, size=(*size, 3), dtype=np.uint8))
    theirs = timm.data.create_transform(**timm.data.resolve_data_config(config.to_dict()))(picture)
    np.testing.assert_allclose(steps.normalized(steps(picture)[0][None])[0], theirs, atol=1e-5)

import re

import pytest

from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.config.sections.execution import FAST_PATHS
from parfocal.execution.network.transforms import TRANSFORMS

from support import PROJECT, TINY_VIT, VIT_SHAPE, Bench


def test_the_manual_lists_every_transform_in_order():
    section = (PROJECT / "docs/fast-paths.md").read_text().partition("## Transforms")[2].partition("\n## ")[0]
    names = [transform.name for transform in TRANSFORMS]
    assert re.findall(r"^\| `(\w+)`", section, re.MULTILINE) == names
    assert set(FAST_PATHS) < set(names)


@pytest.mark.parametrize("off", ["class_token", "channels_last", "cpu_linear"])
def test_one_fast_path_is_turned_off_and_the_others_stay(off, monkeypatch):
    monkeypatch.setattr("parfocal.kernels.cpu_linear.mkl_is_slow", lambda: True)
    network = Bench(TINY_VIT | {"model.args": VIT_SHAPE, "execution.fast_paths": {off: False}}).network
    applied = {
        "class_token": "forward" in vars(network.blocks[-1]),
        "channels_last": not network.patch_embed.proj.weight.is_contiguous(),
        "cpu_linear": "forward" in vars(network.head),
    }
    assert [name for name, is_applied in applied.items() if not is_applied] == [off]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("{clas_token: false}", "Did you mean 'class_token'"),
        ("{compile: false}", r"execution\.compile"),
        ("{relu6: maybe}", "true or false"),
    ],
)
def test_a_wrong_switch_is_explained(value, message):
    with pytest.raises(BadInputError, match=message):
        load_recipe("synthetic", [f"execution.fast_paths={value}"])

import numpy as np
import pytest

import parfocal
from parfocal.planner.timeline import Call, Timeline

SHARDS = {"processes": 2, "shard": True}


# The peaks are those that `measure` in benchmarks/layout_memory.py finds with gloo, on a CPU with AVX-512.
@pytest.mark.parametrize(
    ("network", "size", "execution", "measured"),
    [
        ("vit_small_patch16_224", 128, SHARDS | {"micro_batch": 4}, 274.6e6),  # FSDP's buffers
        ("resnet50", 128, SHARDS | {"micro_batch": 4}, 401.6e6),  # unequal blocks, and copies of weights
        ("convnext_tiny", 96, {"processes": 2, "pipeline": 2, "micro_batch": 2}, 412.6e6),  # depthwise gradients
    ],
)
def test_the_peak_is_never_low_and_at_most_five_percent_high(network, size, execution, measured):
    settings = {"model.name": network, "data.size": size, "train.batch_size": 16, "train.norm_batch": 4}
    settings |= {f"execution.{key}": value for key, value in (execution | {"precision": "fp32"}).items()}
    predicted = parfocal.plan("synthetic", settings, devices=execution["processes"], memory="80GB").current
    assert 1 <= predicted.peak_memory / measured <= 1.05


def test_batch_norm_in_groups_keeps_its_fused_activations_twice():
    def activations(norm_batch):
        settings = {"model.name": "test_byobnet", "data.size": 160, "train.batch_size": 16}
        settings |= {"train.norm_batch": norm_batch, "execution.micro_batch": 16}
        return parfocal.plan("synthetic", settings, devices=1, memory="80GB").current.activations

    assert activations(4) > 1.15 * activations(16)


def test_a_stage_keeps_what_each_of_its_visits_keeps():
    activations = np.array([0, 10, 11, 21, 22, 25, 28, 14, 17.0])
    origins, nothing = np.array([0, 1, 2, 3, 4, 3, 2, 1, 0]), np.zeros(9)
    calls = [Call(module, start, start + 1) for start, module in enumerate("abab")]
    timeline = Timeline(activations, nothing, nothing, nothing, origins, 5, calls)
    assert timeline.of_stage({"a"}, nothing) == (10 + 10, 28 - 21)
    assert timeline.of_stage({"b"}, nothing)[0] == 1 + 1

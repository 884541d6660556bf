import pytest
import timm
import torch
from execution.user_code import Hoarder
from timm.optim import Lamb
from torch.nn import functional

import parfocal
from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.config.sections.optimization import Optimizer
from parfocal.layout.arrangement import Machine, arrange
from parfocal.optim.optimizers import usual_decay, usual_rate
from parfocal.training.setup.assembly import assemble

from support import TINY_CNN, Bench, assert_identical, last_state, worst_error

OWN = "execution.user_code:"


def using(name, **keys):
    return TINY_CNN | {"optimizer": {"name": name, "lr": 0.05, "weight_decay": 0.1, **keys}}


@pytest.mark.parametrize(
    ("name", "kind", "args"),
    [
        (OWN + "Hoarder", Hoarder, {"momentum": 0.7}),
        ("timm.optim:Lamb", Lamb, {"eps": 1e-3, "max_grad_norm": 0.1}),
        ("torch.optim:Adagrad", torch.optim.Adagrad, {"initial_accumulator_value": 0.1}),
    ],
)
def test_it_follows_the_schedule_and_multipliers_as_in_a_plain_loop(name, kind, args):
    settings = using(name, args=args, rules=[{"match": "blocks.0", "lr_scale": 0.5}])
    bench = Bench(settings | {"schedule": {"kind": "linear", "warmup": 0}, "train.steps": 4})
    network = timm.create_model("cnn_mini", widths=[8, 8, 8])
    network.load_state_dict(bench.weights())
    groups = [
        {"params": [w], "lr": 0.025 if n.startswith("blocks.0") else 0.05, "weight_decay": 0.1 * (w.ndim > 1)}
        for n, w in network.named_parameters()
    ]
    optimizer = kind(groups, **args)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 4)
    for step in range(3):
        bench.executor.step(batch := bench.batch(step))
        optimizer.zero_grad()
        functional.cross_entropy(network(batch.images[0] / 127.5 - 1), batch.labels, label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    assert worst_error(bench.weights(), network.state_dict()) < 1e-4


def test_it_resumes_exactly(photos):
    settings = using(OWN + "Hoarder") | {"train.steps": 4, "data.val": 0, "data.workers": 0}
    parfocal.train(photos, settings, output="whole")
    for stop in (2, None):
        parfocal.train(photos, settings | {"train.stop_at": stop}, output="parts", resume=True)
    assert_identical(last_state("parts"), last_state("whole"))


def test_auto_is_its_own_default():
    adafactor, bare = Optimizer(name="torch.optim:Adafactor"), Optimizer(name=OWN + "without_a_rate")
    assert (usual_rate(adafactor), usual_decay(Optimizer(name="torch.optim:AdamW")), usual_decay(bare)) == (
        0.01,
        0.01,
        0,
    )
    with pytest.raises(BadInputError, match=r"Set optimizer\.lr"):
        usual_rate(bare)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (using("sgd", args={"dampening": 0.1}), "an optimizer of your own"),
        (using("torch.optim:SGD", args={"lr": 0.1}), r"set optimizer\.lr"),
        (using("torch.optim:SGD", momentum=0.5), "put momentum=0.5 there"),
        (using("torch.optim:SDG"), "Did you mean 'SGD'"),
        (using("torch.optim:SGD", args={"betas": 1}), "unexpected keyword argument 'betas'"),
        (using("builtins:repr"), r"not a torch\.optim\.Optimizer"),
        (using("torch.optim:SparseAdam"), r"step\(\) of .* fails"),
        (using(OWN + "Forgetful"), "could not be resumed"),
        (using(OWN + "merging"), "merges the parameter groups"),
        (using(OWN + "with_its_own_rate"), "changes their `lr`"),
        (using(OWN + "matrices_only"), "leaves out some"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(BadInputError, match=message):
        Bench(settings)


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("torch.optim:NAdam", []),
        ("timm.optim:AdamP", ["shard"]),
        (OWN + "SlowToAdapt", ["shard", "pipeline"]),
        ("torch.optim:Adafactor", ["shard"]),
        ("timm.optim:Lamb", ["shard", "pipeline"]),
    ],
)
def test_a_layout_that_would_change_its_steps_is_refused(name, refused):
    assembly, found = assemble(load_recipe("synthetic", using(name))), []
    for key, value in {"recompute": True, "shard": True, "pipeline": 2}.items():
        recipe = assembly.recipe.changed(execution={key: value})
        try:
            arrange(
                recipe.execution,
                recipe.train,
                assembly.task,
                assembly.profile,
                Machine(2, 2, "fp32"),
                assembly.optimization,
            )
        except BadInputError as error:
            found.append(str(error).rpartition("Use execution.")[2].partition("=")[0])
    assert found == refused

"""Foreign recipes mean here what they meant there."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import parfocal
from parfocal import BadInputError
from parfocal.api.recipes import recipe_from
from parfocal.config.loader import load_recipe
from parfocal.tasks.classify.losses import ClassificationLoss
from parfocal.training.setup.assembly import assemble

from support import TINY_CNN, assert_identical, logged
from support.foreign import GRAPHCORE, MMPRETRAIN_ON_IPU, PLSC, mmpretrain, native, notes, rates, written

SYNTHETIC = {"data.train": "synthetic", "execution.precision": "fp32"}


def scales(file):
    return assemble(recipe_from(file, SYNTHETIC, trust_code=False)).optimization.scales


def test_an_mmpretrain_config_is_translated():
    recipe = native(mmpretrain(name="vit_8xb4_mine.py"))
    assert (recipe.train.epochs, recipe.train.batch_size, recipe.train.norm_batch) == (20, 32, 4)
    assert (recipe.data.size, recipe.data.crop_fraction, recipe.data.mean) == (16, 0.8, (0.2, 0.4, 0.6))
    assert recipe.classify.label_smoothing == pytest.approx(1 / 11)
    assert (recipe.model.args["pos_drop_rate"], recipe.model.args["proj_drop_rate"]) == (0.1, 0.1)
    assert "drop_rate" not in recipe.model.args
    assert notes("vit_8xb4_mine.py").items() >= {
        ("train_dataloader.batch_size", "approximated"),
        ("train_dataloader.num_workers", "ignored"),
    }
    assert native("vit_8xb4_mine.py", ["import.devices=2"]).train.batch_size == 8
    assert native(mmpretrain()).train.batch_size == 4


def test_without_to_rgb_the_network_gets_bgr():
    assert native(mmpretrain("data_preprocessor = dict(to_rgb=False)")).data.channel_order == "bgr"


def test_parameter_rules_in_mmpretrains_names_reach_the_right_tensors():
    rules = """optim_wrapper = dict(paramwise_cfg=dict(norm_decay_mult=0, bias_decay_mult=0.5, custom_keys={
        '.cls_token': dict(decay_mult=0), 'layers.1.ffn': dict(lr_mult=2), 'layers.1.ffn.layers.1': dict(lr_mult=3),
        'head.': dict(lr_mult=10)}))"""
    found = {name: (one.lr, one.decay) for name, one in scales(mmpretrain(rules)).items()}
    assert found.items() >= {
        ("cls_token", (1, 0)),
        ("pos_embed", (1, 1)),
        ("blocks.0.norm1.bias", (1, 0)),
        ("blocks.0.attn.qkv.bias", (1, 0.5)),
        ("blocks.0.mlp.fc1.weight", (1, 1)),
        ("blocks.1.mlp.fc1.bias", (2, 1)),
        ("blocks.1.mlp.fc2.weight", (3, 1)),
        ("head.bias", (10, 1)),
    }


def test_layer_decay_counts_layers_as_mmpretrain_does():
    rules = """optim_wrapper = dict(
        constructor='LearningRateDecayOptimWrapperConstructor', paramwise_cfg=dict(layer_decay_rate=0.5))"""
    found = scales(mmpretrain(rules))
    names = ("pos_embed", "blocks.0.norm1.weight", "blocks.3.norm1.weight", "norm.weight", "head.weight")
    assert [found[name].lr for name in names] == [1 / 32, 1 / 16, 1 / 2, 1, 1]


def test_a_half_migrated_ipu_config_is_read_as_its_author_meant():
    recipe = native(file := mmpretrain(MMPRETRAIN_ON_IPU, "vit_4xb8-ipu.py"))
    execution = recipe.execution
    assert (recipe.train.steps, recipe.train.batch_size, execution.micro_batch, recipe.seed) == (5000, 32, 2, 42)
    assert (execution.pipeline, execution.recompute, execution.precision) == (("blocks.3",), True, "fp16")
    assert (execution.loss_scale.initial, execution.loss_scale.dynamic) == (256, False)
    assert execution.half.optimizer_state
    assert (recipe.data.mean, recipe.data.crop_fraction, recipe.checkpoint.every) == ((0.5,) * 3, 1, 1000)
    assert {name for name, one in scales(file).items() if not one.decay} == {"cls_token", "pos_embed"}


def test_overriding_the_batch_derives_its_parts_again():
    recipe = native(mmpretrain("optim_wrapper = dict(accumulative_counts=3)"), ["train.batch_size=9"])
    assert (recipe.train.norm_batch, recipe.execution.micro_batch) == (3, 3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ("model = dict(backbone=dict(type='HorNet'))", "model.backbone.type: .*HorNet"),
        ("model = dict(backbone=dict(new_idea=1))", "model.backbone.new_idea"),
        ("optim_wrapper = dict(optimizer=dict(type='Adan'))", "optim_wrapper.optimizer.type: .*Adan"),
        ("custom_hooks = [dict(type='SwAVHook')]", "custom_hooks.0.type: .*SwAVHook"),
        ("_base_.train_dataloader.dataset.pipeline[2] = dict(type='Mine')", "pipeline.2.type: .*Mine"),
        ("train_dataloader = dict(batch_size='many')", "config.py"),
        (MMPRETRAIN_ON_IPU.replace("layers.3", "layers.9"), "no module 'backbone.layers.9'"),
    ],
    ids=range(7),
)
def test_what_has_no_counterpart_is_refused_by_name(changes, cause):
    with pytest.raises(BadInputError, match=cause):
        parfocal.convert(mmpretrain(changes))


def test_a_plsc_recipe_is_translated():
    recipe = native(file := written("mine_1n2c.yaml", PLSC + "EMA: {decay: 0.99}\nExport: {export_type: paddle}"))
    assert (recipe.train.batch_size, recipe.train.norm_batch, recipe.execution.micro_batch) == (8, 2, 2)
    optimizer = recipe.optimizer
    assert (optimizer.betas, optimizer.eps, optimizer.clip.scope) == ((0.8, 0.99), 1e-6, "group")
    assert (recipe.ema.decay, recipe.export.formats, recipe.data.std) == (0.99, ("onnx", "pt2"), (0.25,) * 3)
    assert notes(file).items() >= {("Optimizer.epsilon", "approximated"), ("Global.output_dir", "ignored")}
    assert all(bool(one.decay) != name.endswith("bias") for name, one in scales(file).items())


def test_plscs_overrides_come_before_translation_and_native_ones_after():
    given = ["train.epochs=7", "Global.epochs=9", "DataLoader.Train.sampler.batch_size=6", "FP16.level=O2"]
    given += ["FP16.GradScaler.max_loss_scaling=2.**20", "Loss.Train.0.CELoss.weight=1/4"]
    recipe = native(written("mine.yaml", PLSC), given)
    assert (recipe.train.epochs, recipe.train.batch_size, recipe.classify.loss[0].weight) == (7, 6, 0.25)
    assert (recipe.execution.loss_scale.maximum, recipe.execution.half.master_weights) == (2**20, False)


def test_a_repeated_key_counts_last_in_a_foreign_file_and_is_refused_in_a_native_one():
    file = written("mine.yaml", PLSC + "Global: {epochs: 4}")
    assert (native(file).train.epochs, notes(file)["Global"]) == (4, "ignored")
    with pytest.raises(BadInputError, match=r"twice.yaml:2"):
        parfocal.train(written("twice.yaml", "seed: 1\nseed: 2"), dry_run=True)


def test_plscs_sharding_recomputation_and_partial_fc():
    strategy = {"data_sharding": True, "recompute": {"layerlist_interval": 2}}
    vit = native(written("vit.yaml", {"Model": {"name": "ViT_base_patch16_384"}, "DistributedStrategy": strategy}))
    assert (vit.execution.shard, vit.execution.recompute) == (True, 2)
    model = {"name": "IResNet18", "num_features": 64, "pfc_config": {"sample_ratio": 0.1, "model_parallel": True}}
    loss = {"Train": [{"MarginLoss": {"m2": 0.0, "m3": 0.4, "s": 32, "weight": 1.0}}]}
    file = {"Model": model, "Loss": loss, "DistributedStrategy": {"recompute": {"names": ["layer2"]}}}
    faces = native(written("faces.yaml", file))
    own = faces.recognize
    assert (own.sample_ratio, own.dense_update, own.margin.m3, own.scale) == (0.1, False, 0.4, 32)
    assert (faces.task, faces.model.name, faces.execution.recompute) == ("recognize", "iresnet18", ("layer2",))


def test_a_graphcore_recipe_is_picked_by_name_and_translated():
    with pytest.raises(BadInputError, match="tiny_pod16, plain"):
        parfocal.convert(file := written("configs.yml", GRAPHCORE))
    recipe = native(f"{file}:tiny_pod16")
    assert (recipe.task, recipe.dino.version, recipe.train.batch_size, recipe.optimizer.eps) == ("dino", 1, 12, 1e-5)
    assert recipe.execution.pipeline == ("blocks.1", "dino_head.last_layer")
    assert (recipe.execution.precision, recipe.execution.half.weights) == ("fp16", False)
    assert native(f"{file}:plain").execution.pipeline == ()


def test_jacintos_settings_read_alike_from_a_mapping_and_from_flags():
    settings = {"model_name": "resnet18_x1", "batch_size": 16, "total_batch_size": 64, "rand_scale": [0.5, 1.0]}
    settings |= {"quantize": True, "per_channel_q": "all", "lr": 1e-5, "input_channel_reverse": True}
    script = """python ./scripts/train.py --model_name resnet18_x1 --batch_size=16 --total_batch_size 64 \\
        --rand_scale 0.5 1.0 --quantize True --per_channel_q all --lr 1e-5 --input_channel_reverse  # a comment"""
    recipe = native(written("settings.json", settings))
    assert native(written("run.sh", script)) == recipe
    assert (recipe.train.batch_size, recipe.train.norm_batch, recipe.data.channel_order) == (64, 16, "bgr")
    assert (recipe.quantization.profile, recipe.quantization.scope, recipe.export.opset) == (
        "power-of-two",
        "channel",
        13,
    )
    assert recipe.data.std == pytest.approx((0.229, 0.224, 0.225), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("jacinto-mobilenetv2", {}),
        ("jacinto-mobilenetv2-qat", {"quantize": True, "epochs": 25, "lr": 1e-5, "epoch_size": 0.1, "batch_size": 64}),
    ],
)
def test_the_bundled_recipes_hold_jacintos_defaults(name, settings):
    start = {"model.pretrained": False}
    assert load_recipe(name, start) == native(written("own.yaml", {"model_name": "mobilenetv2_tv_x1"} | settings))


@pytest.mark.parametrize("system", ["MMPretrain", "PLSC", "Graphcore", "Jacinto"])
def test_a_converted_recipe_trains_exactly_as_the_original(system, photos, command):
    shutil.copytree(photos, "photos")
    jacinto = {"model_name": "cnn_mini", "data_path": "photos", "img_crop": 16, "img_resize": 20, "batch_size": 8}
    file = {
        "MMPretrain": mmpretrain,
        "PLSC": lambda: written("mine.yaml", PLSC),
        "Graphcore": lambda: written("configs.yml", GRAPHCORE) + ":plain",
        "Jacinto": lambda: written("mine.yaml", jacinto | {"save_onnx": False}),
    }[system]()
    code, output, errors = command("convert", file, "-o", "recipes/native.yaml", "--json")
    assert code == 0, errors
    assert json.loads(output).keys() >= {"recipe", "notes"}
    assert len(Path("recipes/native.yaml").read_text().splitlines()) < 70
    short = {"train.stop_at": 3, "log.tensorboard": False, "log.every": 1}
    short |= {"data.train": "photos", "data.size": 32, "dino.head.hidden": 8} if system == "Graphcore" else {}
    runs = [parfocal.train(one, short, output=f"run{n}").run for n, one in enumerate((file, "recipes/native.yaml"))]
    assert_identical(*(load_file(run / "model.safetensors") for run in runs))
    assert len({entry["loss"] for entry in logged(runs[0], "train")}) == 3


def test_jacintos_three_phases_follow_each_other(photos):
    common = {"model_name": "cnn_mini", "data_path": str(photos), "img_crop": 16, "img_resize": 16, "batch_size": 12}
    common |= {"warmup_epochs": None, "save_onnx": False, "evaluate_start": False}

    def phase(name, **settings):
        file = written(f"{name}.yaml", common | settings)
        return parfocal.train(file, {"log.tensorboard": False, "quantization.calibration.samples": 24}, output=name)

    trained = parfocal.train(written("float.yaml", common | {"epochs": 8}), output="float")
    calibrated = phase("calibrated", phase="calibration", quantize=True, pretrained="float")
    aware = phase("aware", quantize=True, pretrained="calibrated", epochs=1, lr=1e-4, save_onnx=True)
    scored = phase("scored", phase="validation", quantize=True, pretrained="aware")
    assert [run.steps for run in (trained, calibrated, aware, scored)] == [24, 0, 3, 0]
    assert_identical(load_file("aware/model.safetensors"), load_file("scored/model.safetensors"))
    assert parfocal.eval("aware/model.onnx", photos / "val").metrics["top1"] == aware.metrics["top1"] > 0.8


def test_plscs_custom_function_is_a_users_task(photos, monkeypatch):
    monkeypatch.syspath_prepend(".")
    written(
        "own_task.py",
        """
import dataclasses, parfocal
class Doubled(parfocal.WrappedTask):
    def loss(self, outputs, batch, rows):
        plain = self.inner.loss(outputs, batch, rows)
        return dataclasses.replace(plain, total=2 * plain.total)
""",
    )
    shutil.copytree(photos, "photos")
    file, short = written("mine.yaml", PLSC), ["train.steps=1", "log.every=1"]
    parfocal.train(file, short, output="plain")
    parfocal.train(file, [*short, "Global.train_epoch_func=own_task:Doubled"], output="own")
    assert logged("own", "train")[0]["loss"] == pytest.approx(2 * logged("plain", "train")[0]["loss"])
    with pytest.raises(BadInputError, match="trust-code"):
        parfocal.train("own", output="again")
    with pytest.raises(BadInputError, match=r"Global.eval_func: my_eval is Paddle code"):
        parfocal.convert(file, ["Global.eval_func=my_eval"])


def test_a_task_that_is_none_is_refused():
    with pytest.raises(BadInputError, match=r"parfocal\.WrappedTask"):
        parfocal.train("synthetic", TINY_CNN | {"custom_task": "builtins:str"}, dry_run=True)


LOGITS = [[1.76, 0.4, 0.98, 2.24, 1.87], [-0.98, 0.95, -0.15, -0.1, 0.41], [0.14, 1.45, 0.76, 0.12, 0.44]]
SMOOTHED = {"type": "LabelSmoothLoss", "label_smooth_val": 0.1}


@pytest.mark.parametrize(
    ("loss", "theirs"),
    [
        ({"CELoss": {}}, 2.152584),
        ({"CELoss": {"epsilon": 0.1}}, 2.115650),
        ({"ViTCELoss": {}}, 5.525683),
        ({"ViTCELoss": {"epsilon": 0.0001}}, 5.525371),
        ({"ViTCELoss": {"epsilon": 0.1}}, 5.214349),
        ({"ViTCELoss": {"type": "softmax"}}, 2.152584),
        ({"ViTCELoss": {"type": "softmax", "epsilon": 0.1}}, 2.828950),
        ({"type": "CrossEntropyLoss"}, 2.152584),
        ({"type": "CrossEntropyLoss", "loss_weight": 0.5}, 1.076292),
        (SMOOTHED, 2.115650),
        (SMOOTHED | {"mode": "classy_vision"}, 2.119008),
        (SMOOTHED | {"mode": "multi_label", "use_sigmoid": True}, 1.049203),
        (SMOOTHED | {"mode": "original", "use_sigmoid": True}, 1.097750),
    ],
)
def test_losses_have_the_values_that_their_systems_gave(loss, theirs):
    if "type" in loss:
        file = mmpretrain(f"model = dict(head=dict(loss=dict(_delete_=True, **{loss})))")
    else:
        terms = [{name: arguments | {"weight": 1.0}} for name, arguments in loss.items()]
        file = written("mine.yaml", {"Model": {"name": "cnn_mini"}, "Loss": {"Train": terms}})
    ours = ClassificationLoss(native(file).classify, "abcde", torch.ones(5).numpy())
    assert ours(torch.tensor(LOGITS), torch.eye(5)[[1, 4, 0]]).mean() == pytest.approx(theirs, abs=1e-5)


def test_a_list_beside_a_split_is_honoured():
    recipe = native(mmpretrain("train_dataloader = dict(dataset=dict(ann_file='meta/subset.txt'))"))
    assert recipe.data.train.endswith("photos/meta/subset.txt")
    assert recipe.data.root.endswith("photos/train")


def test_training_leaves_evaluations_resize_alone():
    steps = "[dict(type='Resize', scale=24), dict(type='CenterCrop', crop_size=16)]"
    recipe = native(mmpretrain(f"train_dataloader = dict(dataset=dict(pipeline={steps}))"))
    assert (recipe.data.resize, recipe.data.crop_fraction) == ("shortest", 0.8)
    assert (recipe.augment.resize, recipe.augment.crop_fraction) == ("squash", 16 / 24)


def test_a_legacy_schedule_counts_what_its_runner_counts():
    legacy = """_base_ = 'base.py'
data = dict(samples_per_gpu=2, train=dict(pipeline=[dict(type='Normalize', mean=[9] * 3, std=[9] * 3)]))
optimizer = dict(type='SGD', lr=0.1)
optimizer_config = dict(type='GradientCumulativeOptimizerHook', cumulative_iters=2)
runner = dict(type='IterBasedRunner', max_iters=12)
lr_config = dict(policy='step', step=[8])"""
    assert rates(native(mmpretrain(legacy)), epoch=100) == pytest.approx([0.1] * 4 + [0.01] * 2)


def test_multi_label_and_balanced_recipes_use_the_native_features():
    head = "dict(_delete_=True, type='MultiLabelLinearClsHead', num_classes=3, in_channels=24)"
    changes = f"""model = dict(head={head})
val_evaluator = dict(_delete_=True, type='AveragePrecision')
train_dataloader = dict(dataset=dict(
    _delete_=True, type='ClassBalancedDataset', oversample_thr=0.1, dataset=_base_.train_dataloader.dataset))"""
    data = native(mmpretrain(changes)).data
    assert (data.multi_label, data.balance) == (True, 0.5)
    data = native(
        written("plsc.yaml", PLSC.replace("root: photos/train", "root: 2024-10\n      multi_label: True"))
    ).data
    assert (data.multi_label, Path(data.train).name) == (True, "2024-10")


def test_a_batch_without_a_useful_divisor_shares_its_statistics():
    assert native(mmpretrain(), ["train.batch_size=37"]).train.norm_batch == 37

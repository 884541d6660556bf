"""MMPretrain's configs as people write them for their own data."""

import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import parfocal
from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.data.splits.task_data import task_data
from parfocal.data.transforms.augmentation import Augmentation
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.inference.source import find_model
from parfocal.models.analysis.size import count_parameters
from parfocal.models.building import build_network
from parfocal.models.weights.mmpretrain_layout import from_mmpretrain
from parfocal.tasks.classify.losses import ClassificationLoss

from support import TINY_CNN, write_photos
from support.foreign import PLSC, mmpretrain, native, notes, written


def datasets(**keys):
    """The same keys for both splits, with each one's name for SPLIT."""
    own = {"type": "CustomDataset", "split": None} | keys
    return "\n".join(f"{one}_dataloader = dict(dataset={own})".replace("SPLIT", one) for one in ("train", "val"))


def steps(*listed, split="train"):
    return f"{split}_dataloader = dict(dataset=dict(pipeline={list(listed)}))\n"


def backbone(**keys):
    return f"model = dict(backbone=dict(_delete_=True, **{keys}), head=dict(type='LinearClsHead'))"


def labels(file):
    """For each split, the class of each file."""
    reader = task_data(load_recipe(file) if isinstance(file, dict) else native(file)).reader()
    return [
        {
            Path(one.name(row)).relative_to(Path.cwd()).as_posix(): one.classes[one.labels[row]]
            for row in range(len(one))
        }
        for one in (reader.training(), reader.validation()["val"])
    ]


@pytest.fixture
def _with_photos(photos):
    shutil.copytree(photos, "photos")
    for split in ("train", "val"):
        Path("photos/meta").mkdir(exist_ok=True)
        for name in (f"meta/{split}.txt", f"{split}_labels.txt"):
            Path("photos", name).write_text("red/0.jpg 2\nblue/1.jpg 0\n")
    Path("names.txt").write_text("sky\ngrass\nfire brick\n")


@pytest.mark.usefixtures("_with_photos")
@pytest.mark.parametrize("names", [{"classes": "names.txt"}, {"metainfo": {"classes": ("sky", "grass", "fire brick")}}])
def test_each_list_starts_from_its_own_folder_and_its_numbers_get_their_names(names):
    file = mmpretrain(datasets(data_prefix="SPLIT", ann_file="SPLIT_labels.txt", with_label=True, **names))
    expected = [
        {f"photos/{one}/red/0.jpg": "fire brick", f"photos/{one}/blue/1.jpg": "sky"} for one in ("train", "val")
    ]
    assert labels(file) == expected
    run = parfocal.train(file, {"train.epochs": 1, "log.report": False}).run
    assert parfocal.load(run).classes == ["sky", "grass", "fire brick"]
    assert set(parfocal.eval(run).per_class) >= {"sky", "fire brick"}


@pytest.mark.usefixtures("_with_photos")
@pytest.mark.parametrize(("classes", "red"), [(None, "red"), (["c", "b", "a"], "a"), (["red", "green", "blue"], "red")])
def test_without_a_list_the_folders_are_read_whatever_lies_in_meta(classes, red):
    train, val = labels(mmpretrain(datasets(data_prefix="SPLIT", ann_file="", split="SPLIT", classes=classes)))
    assert (len(train), len(val), val["photos/val/red/0.jpg"]) == (36, 15, red)


@pytest.mark.usefixtures("_with_photos")
@pytest.mark.parametrize(
    ("classes", "said"),
    [(["a", "b"], "2 names, which do not fit"), (["a", "b", "a"], "a twice"), ("none.txt", "none.txt")],
)
def test_names_that_do_not_fit_are_refused(classes, said):
    for train in ("photos/train", "photos/meta/train.txt"):
        with pytest.raises(BadInputError, match=said):
            parfocal.train(train, TINY_CNN | {"data.classes": classes}, dry_run=True)


@pytest.mark.parametrize("first", [0, 1])
def test_numbered_folders_get_names_by_number_and_in_mmpretrain_as_text(first):
    names, folders = list("abcdefghijkl"), [str(first + number) for number in range(12)]
    for split in ("train", "val"):
        write_photos(Path("photos", split), per_class=1, classes=folders)
    own = {"data": {"train": "photos/train", "val": "photos/val", "classes": names}}
    theirs = mmpretrain(datasets(data_prefix="SPLIT", ann_file="", classes=names))
    for recipe, order in ((own, folders), (theirs, sorted(folders))):
        train, val = labels(recipe)
        assert [train[f"photos/train/{one}/0.jpg"] for one in order] == names
        assert [val[f"photos/val/{one}/0.jpg"] for one in order] == names
    shutil.rmtree(f"photos/val/{folders[-1]}")
    with pytest.raises(BadInputError, match="do not fit") if first else nullcontext():
        assert labels(own)[1]["photos/val/10/0.jpg"] == "k"


@pytest.mark.usefixtures("_with_photos")
def test_mmengines_json_lists_have_several_labels_and_their_names():
    rows = [{"img_path": "red/0.jpg", "gt_label": [0, 2]}, {"img_path": "blue/0.jpg", "gt_label": [1]}]
    for split in ("train", "val"):
        Path(f"photos/{split}.json").write_text(json.dumps({"metainfo": {"classes": list("zyx")}, "data_list": rows}))
    head = "\nmodel = dict(head=dict(type='MultiLabelLinearClsHead'))"
    file = mmpretrain(datasets(type="MultiLabelDataset", data_prefix="SPLIT", ann_file="SPLIT.json") + head)
    train = task_data(load_recipe(file) if isinstance(file, dict) else native(file)).reader().training()
    assert (list(train.classes), train.label_sets.members.tolist()) == (list("zyx"), [0, 2, 1])


def test_validating_on_the_training_images_holds_none_out_and_a_fold_holds_out_its_share():
    data = native(mmpretrain(datasets(data_prefix="train"))).data
    assert data.val == data.train
    wrapped = "train_dataloader = dict(dataset=dict(_delete_=True, dataset=_base_.train_dataloader.dataset, {}))"
    folded = (
        datasets(data_prefix="all").splitlines()[1] + "\n" + wrapped.format("type='KFoldDataset', fold=0, num_splits=4")
    )
    assert native(mmpretrain(folded)).data.val == 0.25
    assert native(mmpretrain(wrapped.format("type='RepeatDataset', times=3"))).train.epochs == 60


def test_without_a_resize_the_size_is_that_of_the_images():
    file = mmpretrain(steps() + steps(split="val") + backbone(type="ResNet", depth=18))
    assert notes(file)["train_dataloader.dataset.pipeline"] == "approximated"
    Path("photos/train/a").mkdir(parents=True)
    Image.new("RGB", (100, 60)).save("photos/train/a/0.png")
    assert native(file).data.size == (60, 100)


@pytest.mark.parametrize(
    ("resize", "crop", "lefts"), [(20, {}, set(range(5))), (16, {"padding": 3}, {0, 1, 2, 3, None})]
)
def test_a_random_crop_after_a_resize_moves(resize, crop, lefts):
    train = steps({"type": "Resize", "scale": resize}, {"type": "RandomCrop", "crop_size": 16} | crop)
    recipe = native(
        mmpretrain(train + steps({"type": "Resize", "scale": 16}, split="val")),
        {"data.channels": 3, "data.channel_order": "rgb"},
    )
    augmentation = Augmentation(recipe.augment, Preprocessing.from_recipe(recipe.data), False)
    ramp = Image.fromarray(np.tile(np.arange(1, resize + 1, dtype=np.uint8), (resize, 1))).convert("RGB")
    assert {int(left) - 1 if (left := augmentation(ramp)[0][8, 0, 0]) else None for _ in range(300)} == lefts


def test_a_resize_after_a_padded_crop_scales_the_padding():
    train = steps({"type": "RandomCrop", "crop_size": 8, "padding": 1}, {"type": "Resize", "scale": 16})
    assert native(mmpretrain(train)).augment.padding == 2


def test_sides_are_in_each_steps_own_order():
    val = steps({"type": "Resize", "scale": (112, 56)}, {"type": "CenterCrop", "crop_size": (96, 48)}, split="val")
    file = mmpretrain(val + steps({"type": "RandomResizedCrop", "scale": (48, 96)}) + backbone(type="ResNet", depth=18))
    recipe = native(file)
    assert (recipe.data.size, recipe.data.crop_fraction, recipe.augment.size) == ((48, 96), 6 / 7, None)
    assert recipe.augment.crop_ratio == pytest.approx((3 / 8, 2 / 3))


def test_normalising_twice_or_never_and_each_swap_of_the_colours_count():
    again = {"type": "Normalize", "mean": [10, 20, 30], "std": [2, 2, 2]}
    data = native(mmpretrain(steps(again, split="val"))).data
    assert data.channel_order == "bgr"
    assert [255 * one for one in (*data.mean, data.std[0])] == pytest.approx([30 + 102, 20 + 204, 10 + 306, 102])
    data = native(mmpretrain("data_preprocessor = None")).data
    assert (data.channel_order, data.mean, data.std) == ("bgr", (0,), pytest.approx((1 / 255,)))
    assert native(mmpretrain(steps({"type": "NumpyToPIL", "to_rgb": True}, split="val"))).data.channel_order == "bgr"


def test_random_steps_keep_their_chances(photos):
    file = mmpretrain(
        steps(
            {"type": "Rotate", "angle": 20.0, "prob": 0.4},
            {"type": "RandomResizedCrop", "scale": 16},
            {"type": "RandomFlip", "prob": [0.3, 0.2], "direction": ["horizontal", "vertical"]},
            {"type": "Albu", "transforms": [{"type": "VerticalFlip", "p": 0.25}]},
            {"type": "RandomApply", "prob": 0.3, "transforms": [{"type": "ColorJitter", "brightness": 0.2}]},
            {
                "type": "RandomChoice",
                "transforms": [[{"type": "Invert", "prob": 1}], {"type": "GaussianBlur", "radius": 1}],
            },
        )
    )
    augment = native(file).augment
    assert (augment.flip, augment.vertical_flip) == pytest.approx((0.3, 0.2 * 0.75 + 0.8 * 0.25))
    assert (augment.affine.degrees, augment.affine.probability, augment.color_jitter.probability) == (20, 0.4, 0.3)
    assert [one.probability for one in augment.custom] == [0.5, 0.25]
    assert parfocal.train(file, {"data.train": str(photos), "train.epochs": 1, "log.report": False}).steps == 9


@pytest.mark.parametrize(
    "changes",
    [
        "default_hooks = dict(v=dict(type='VisualizationHook', enable=True), c=dict(type='LoggerHook', out_dir='a'))",
        "custom_hooks = [dict(type='MyMlflowHook', anything=1)]",
        "val_evaluator = [dict(type='Accuracy', topk=(1, 2), prefix='a'), dict(type='ConfusionMatrix')]",
        "val_evaluator = [dict(type='Accuracy', topk=(1, 2)), dict(type='Mine', anything=1)]",
        "model = dict(_scope_='mmpretrain', type='mmpretrain.ImageClassifier', backbone=dict(patch_cfg=dict()))",
        "train_dataloader = dict(dataset=dict(with_label=True), sampler=dict(type='DefaultSampler', round_up=True))",
        "optim_wrapper = dict(optimizer=dict(maximize=False))",
        "import os\nnames = os.listdir('none')\ntrain_dataloader = dict(dataset=dict(metainfo=dict(classes=names)))",
    ],
    ids=range(8),
)
def test_what_only_reports_or_is_a_default_or_follows_from_the_data_changes_nothing(changes):
    assert native(mmpretrain(changes)) == native(mmpretrain())


def test_your_own_data_set_is_read_as_a_custom_one_unless_it_has_arguments_of_its_own():
    usual = native(mmpretrain(datasets(data_prefix="SPLIT")))
    assert native(file := mmpretrain(datasets(type="Mine", data_prefix="SPLIT"))) == usual
    assert notes(file)["val_dataloader.dataset.type"] == "approximated"
    with pytest.raises(BadInputError, match=r"dataset\.bands"):
        native(mmpretrain(datasets(type="Mine", bands=4)))


def test_all_obstacles_come_at_once_with_their_lines_and_the_overrides_that_get_past():
    changes = """model = dict(neck=dict(type='MyNeck'),
        head=dict(loss=dict(type='MyLoss')))
_base_.train_dataloader.dataset.pipeline.insert(1, dict(type='MyStep'))
import mine
optim_wrapper = dict(optimizer=dict(lr=mine.rate()), new_idea=1)"""
    with pytest.raises(BadInputError, match="5 obstacles") as refusal:
        native(file := mmpretrain(changes))
    text = Path(file).read_text().splitlines()
    found = re.findall(r"config.py:(\d+): (\S+): .*add (import.skip=\S+)", str(refusal.value))
    for word, (line, key, _) in zip(["MyStep", "MyNeck", "MyLoss", "mine.rate", "new_idea"], found, strict=True):
        assert word in text[int(line) - 1], key
    recipe = native(file, [override for *_, override in found])
    assert (recipe.model.args["depth"], recipe.augment.crop, recipe.train.epochs) == (4, "resized", 20)
    assert native(mmpretrain(backbone(type="HorNet")), ["model.name=resnet18"]).model.name == "resnet18"


def test_no_config_names_code_and_no_override_leaves_an_empty_recipe():
    with pytest.raises(BadInputError, match="timm has no"):
        native(mmpretrain("model = dict(_delete_=True, type='TimmClassifier', model_name='resnet18.a:b')"))
    with pytest.raises(BadInputError, match=r"Write the value out\.$"):
        native(mmpretrain("import mine\ntrain_dataloader = mine.loader()"), ["import.skip=train_dataloader"])


@pytest.mark.parametrize(
    ("file", "count"),
    [
        (lambda: written("a.yaml", PLSC.replace("CELoss", "MyLoss").replace("AdamW", "Mine")), 2),
        (lambda: written("a.yaml", "model_name: mine\noptimizer: mine\nstart_epoch: 3\nnew_idea: 1"), 4),
    ],
)
def test_so_they_do_for_plsc_and_jacinto(file, count):
    with pytest.raises(BadInputError, match=f"{count} obstacles") as refusal:
        native(path := file())
    assert native(path, re.findall(r"a.yaml:\d+: .*add (import.skip=\S+)", str(refusal.value)))


def test_plscs_lists_may_start_from_two_folders():
    loaders = {
        split: {"dataset": {"name": "ImageNetDataset", "image_root": split, "cls_label_path": f"{split}.txt"}}
        for split in ("Train", "Eval")
    }
    data = native(written("a.yaml", {"Model": {"name": "cnn_mini"}, "DataLoader": loaders})).data
    assert [Path(data.root_for(where)).name for where in (data.train, data.val)] == ["Train", "Eval"]


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        (backbone(type="HRNet", arch="w18"), 19_252_311),
        (backbone(type="SwinTransformerV2", pad_small_map=True), 27_580_461),
        (backbone(type="RIFormer", deploy=True), 11_403_715),
        ("model = dict(_delete_=True, type='TimmClassifier', model_name='resnet18', num_classes=3)", 11_178_051),
    ],
    ids=range(4),
)
def test_networks_have_mmpretrains_parameters(model, parameters):
    model = native(mmpretrain(model + "\n" + steps({"type": "Resize", "scale": 256}, split="val"))).model
    with torch.device("meta"):
        assert count_parameters(build_network(model.name, model.args, 3, (3, 256, 256))) == parameters


@pytest.mark.parametrize(
    ("kind", "count", "frozen"),
    [
        ("TinyViT", 2, ("stages.0", "stages.1", "stages.2.downsample")),
        ("SwinTransformer", 0, ("patch_embed", "layers.0", "layers.1.downsample")),
        ("ConvNeXt", 1, ("stem", "stages.0")),
        ("MobileNetV3", 2, ("conv_stem", "bn1", "blocks.0.0", "blocks.1.0")),
        ("RegNet", 1, ("stem", "s1")),
    ],
)
def test_each_backbone_counts_its_frozen_stages_in_its_own_way(kind, count, frozen):
    arch = {"arch": "regnetx_400mf"} if kind == "RegNet" else {}
    changes = (
        backbone(type=kind, frozen_stages=count, **arch) + "\n" + steps({"type": "Resize", "scale": 224}, split="val")
    )
    assert native(mmpretrain(changes)).model.freeze == frozen


def test_the_focal_loss_and_early_stopping():
    changes = """model = dict(head=dict(loss=dict(_delete_=True, type='FocalLoss', gamma=3.0)))
custom_hooks = [dict(type='EarlyStoppingHook', monitor='accuracy/top1', patience=3, min_delta=0.5)]"""
    recipe, logits, targets = (
        native(mmpretrain(changes)),
        torch.tensor([[2.0, -1.0, 0.5]]),
        torch.tensor([[0.0, 1.0, 0.0]]),
    )
    right = torch.where(targets == 1, logits.sigmoid(), 1 - logits.sigmoid())
    expected = -(torch.where(targets == 1, 0.25, 0.75) * (1 - right) ** 3 * right.log()).mean()
    assert float(ClassificationLoss(recipe.classify, "abc", np.ones(3))(logits, targets)) == pytest.approx(
        float(expected)
    )
    assert (recipe.train.early_stopping.patience, recipe.train.early_stopping.min_gain) == (3, 0.005)


def test_layers_under_other_names_go_by_their_order_and_only_if_all_fit():
    wanted = timm.create_model("mobilenetv2_035", num_classes=3).state_dict()
    modules = list(dict.fromkeys(name.rpartition(".")[0] for name in wanted))
    names = {name: f"m{modules.index(name.rpartition('.')[0])}.{name.rpartition('.')[2]}" for name in wanted}
    names["blocks.0.0.conv_dw.weight"] = "layer1.0.conv.0.conv.weight"
    theirs = {names[name]: torch.randn(tensor.shape) for name, tensor in wanted.items() if tensor.ndim}
    assert all(torch.equal(tensor, theirs[names[name]]) for name, tensor in from_mmpretrain(theirs, wanted).items())
    with pytest.raises(BadInputError, match="order of their layers"):
        from_mmpretrain(dict(sorted(theirs.items())), wanted)
    deeper = theirs | {"m999.weight": torch.ones(4, 4)}
    assert from_mmpretrain(deeper, wanted).keys() == deeper.keys()


@pytest.mark.usefixtures("_with_photos")
def test_a_checkpoint_with_its_config_evaluates_exports_and_quantizes_with_its_class_names(command):
    config = mmpretrain(backbone(type="ResNet", depth=18) + "\ncustom_hooks = [dict(type='SwAVHook')]")
    trained = parfocal.train(
        config,
        [
            "import.skip=custom_hooks",
            "train.epochs=1",
            "log.report=false",
            "evaluate.calibrate=false",
            "data.train=photos/train",
            "data.val=photos/val",
        ],
    )
    weights = find_model(trained.run).load_network().network.state_dict()
    stored = {("head." if name.startswith("fc.") else "backbone.") + name: tensor for name, tensor in weights.items()}
    text = (
        Path("base.py").read_text()
        + "model['backbone'] = dict(type='ResNet', depth=18)\nmodel['head']['type'] = 'LinearClsHead'"
    )
    about = {"cfg": text, "dataset_meta": {"classes": ("blue", "green", "red")}}
    torch.save({"meta": about, "state_dict": stored}, "epoch_1.pth")
    torch.save({"state_dict": stored}, "bare.pth")
    assert parfocal.eval("epoch_1.pth", "photos/val").metrics["top1"] == trained.metrics["top1"]
    named = ["model.pretrained=bare.pth"]
    assert parfocal.load(config, named).classes == ["0", "1", "2"]
    assert parfocal.load(parfocal.export("epoch_1.pth").path).classes == ["blue", "green", "red"]
    loose = ["quantization.max_drop=0.99", "quantization.ranges=minmax", "quantization.calibration.rounding=false"]
    result = parfocal.quantize("epoch_1.pth", loose)
    assert (result.path.name, result.samples, "top1" in result.quantized) == ("epoch_1.int8.onnx", 2, True)
    for model, said in (("bare.pth", "holds no config"), (config, "Add model.pretrained=")):
        code, _, errors = command("export", model)
        assert (code, said in errors) == (2, True)

"""`model`: the network, its start, its loss and its batch augments."""

from collections.abc import Iterable
from typing import Any

import timm
from torch import nn

from parfocal.importers.ledger import Table
from parfocal.importers.mmpretrain.backbones import BACKBONES, CONFIRMED, VIT_LIKE
from parfocal.importers.patterns import head_init, skeleton
from parfocal.importers.translation import Translation
from parfocal.models.weights.foreign_layouts import MMPRETRAIN_RESNET, MMPRETRAIN_VIT, Renaming, renamed

_HEAD_DEVIATIONS = {
    "LinearClsHead": 0.01,
    "MultiLabelLinearClsHead": 0.01,
    "VisionTransformerClsHead": 0.0,
    "DeiTClsHead": 0.0,
}
_BACKBONES_OWN_HEADS = dict.fromkeys(
    ["ClsHead", "MultiLabelClsHead", "StackedLinearClsHead", "LeViTClsHead", "EfficientFormerClsHead"]
)
_REPARAMETERISED = {".conv_kxk.bn": ".branch_3x3.norm", ".conv_1x1.bn": ".branch_1x1.norm", ".identity": ".branch_norm"}


def check_backbone(model: Table) -> None:
    """First, since nothing else that a file lacks matters as much."""
    if (kind := model.table("backbone")["type"]) not in BACKBONES:
        model.table("backbone").refuse("type", f"Parfocal has no counterpart of the backbone {kind}.")
    if "head" not in model:
        model.refuse("head", "it is missing, so this is a backbone alone, with nothing to train for.")


def translate_model(model: Table, recipe: Translation) -> nn.Module:
    """Returns the network's skeleton. The keys of `data` come first."""
    backbone, head = model.table("backbone"), model.table("head")
    kind = backbone["type"]
    head_deviation = head.choice("type", _HEAD_DEVIATIONS | _BACKBONES_OWN_HEADS)
    name, args = BACKBONES[kind](backbone)
    if not timm.is_model(name):
        model.refuse("backbone", f"timm has no {name}, which would be this {kind}.")
    if kind not in CONFIRMED:
        backbone.approximate(
            "type", f"It is timm's {name}, of the same layers. MMPretrain's checkpoints of it do not load."
        )
    args |= {
        key: backbone[key] for key in ("drop_path_rate", "drop_rate") if key not in backbone.asked and backbone.get(key)
    }
    if kind == "VisionTransformer" and (side := backbone.get("img_size", 224)) != recipe["data.size"]:
        args |= {"img_size": side, "dynamic_img_size": True}
        backbone.approximate("img_size", "The position embedding is resized to each input by timm's bicubic filter.")
    recipe.set("model", name=name, args=args | _neck(model.table("neck")) | _head_layers(head))
    _backbone_settings(backbone, recipe)
    recipe["data.synthetic.classes"] = head.get("num_classes") or backbone.get("num_classes")
    head.ignore("in_channels", "topk", "cal_acc", reason="It follows from the backbone, or from the evaluator.")
    network = skeleton(recipe)
    _start(model, recipe, network, head_deviation)
    _loss(head.table("loss"), head["type"].startswith("MultiLabel"), recipe)
    _batch_augments(model.table("train_cfg"), recipe)
    return network


def their_name(name: str, kind: str, heads: Iterable[str]) -> str:
    """MMPretrain's name of one of our parameters. `heads` are the network's head modules."""
    reverse = [(ours, theirs) for theirs, ours in _renaming(kind)]
    if any(name.startswith(f"{head}.") for head in heads):
        return f"head.fc.{name.rpartition('.')[2]}"
    name = renamed(name, reverse)
    for ours, theirs in _REPARAMETERISED.items() if kind == "RepVGG" else ():
        name = name.replace(ours, theirs)
    return name if name.startswith(("head.", "neck.")) else f"backbone.{name}"


def our_module(name: str, kind: str) -> str:
    return renamed(name.removeprefix("backbone."), _renaming(kind))


def _renaming(kind: str) -> Renaming:
    return (
        MMPRETRAIN_VIT if kind in (*VIT_LIKE, "MlpMixer") else MMPRETRAIN_RESNET if kind.startswith("ResNetV1") else ()
    )


def _neck(neck: Table) -> dict[str, Any]:
    neck.implied("dim", "input_features")
    return neck.choice(
        "type", {"GlobalAveragePooling": {}, "ClsBatchNormNeck": {"head_norm": True}}, "GlobalAveragePooling"
    )


def _head_layers(head: Table) -> dict[str, Any]:
    if head["type"] == "StackedLinearClsHead":
        head.expect(mid_channels=[1280 if head.get("in_channels") == 960 else 1024])
        head.ignore("act_cfg", reason="timm's model has this layer itself.")
        return {"drop_rate": head.get("dropout_rate", 0)}
    if head["type"] == "LeViTClsHead":
        head.expect(distillation=True, deploy=False)
    return {"head_hidden": head["hidden_dim"]} if "hidden_dim" in head else {}


def _backbone_settings(backbone: Table, recipe: Translation) -> None:
    kind = backbone["type"]
    backbone.expect(deploy=False)
    backbone.implied("num_classes", "img_size")  # both follow from the data
    stages = [stages] if isinstance(stages := backbone.get("out_indices", -1), int) else stages
    if len(stages) > 1:
        backbone.refuse("out_indices", "Parfocal's head takes only the last stage.")
    if stages[0] != -1 and not (kind.startswith("Res") and stages[0] == 3):
        backbone.approximate("out_indices", "It is taken to name the last stage, which Parfocal's head always reads.")
    if "norm_cfg" in backbone and "norm_cfg" not in backbone.asked:
        backbone.table("norm_cfg").choice(
            "type", dict.fromkeys(["BN", "BN2d", "SyncBN", *["LN"] * (kind in ("PCPVT", "SVT"))])
        )
        backbone.table("norm_cfg").ignore("eps", "momentum", "requires_grad", reason="The norms are as timm has them.")
    recipe["execution.recompute"] = backbone.get("with_cp")
    frozen, count = [], backbone.get("frozen_stages", -1)
    if count >= 0 and kind.startswith(("ResNet", "ResNeXt", "SEResNe")):
        frozen = ["conv1", "bn1", *(f"layer{stage + 1}" for stage in range(count))]
    elif count > 0 and kind in VIT_LIKE[:2]:
        depth = len(skeleton(recipe).get_submodule("blocks"))  # type: ignore[arg-type]
        blocks = (
            ["blocks", "*norm" if "global_pool" in recipe["model.args"] else "norm"]
            if count == depth
            else [f"blocks.{n}" for n in range(count)]
        )
        frozen = ["cls_token", "pos_embed", "patch_embed", *blocks]
        recipe["model.args"].pop("pos_drop_rate", None)
    elif count == 0 and kind not in VIT_LIKE:
        backbone.approximate("frozen_stages", "Nothing is frozen. If its stem should be, set model.freeze.")
    elif count > 0:
        backbone.refuse(
            "frozen_stages", f"Parfocal does not know the stages of {kind}. Leave it out, and set model.freeze."
        )
    recipe["model.freeze"] = frozen + ["*.running_mean"] * (backbone.get("norm_eval", False) and kind not in VIT_LIKE)


def _start(model: Table, recipe: Translation, network: nn.Module, deviation: float | None) -> None:
    recipe["model.pretrained"] = (model.get("pretrained") and recipe.path(model["pretrained"])) or False
    for part in (model, model.table("backbone"), model.table("head")):
        for rule in part.tables("init_cfg"):
            rule.implied()
            layers = str(rule.get("layer"))
            if rule["type"] == "Pretrained":
                _pretrained(rule, part is model, recipe)
            elif (
                rule["type"] in ("Normal", "TruncNormal") and "Linear" in layers and not part.path.endswith("backbone")
            ):
                deviation = rule.get("std", 1.0)
            elif rule["type"] == "Constant" and part.path.endswith("head") and not rule["val"]:
                deviation = 0.0
            elif part.path.endswith("head"):
                rule.approximate("type", "The head's first weights are drawn as they are without this rule.")
            if part.path.endswith("head") and rule.get("bias"):
                rule.approximate("bias", "The head's bias starts at 0.")
            if rule["type"] != "Pretrained" and not part.path.endswith("head"):
                part.approximate("init_cfg", "The backbone's first weights are drawn as timm draws them.")
    if deviation is not None:
        recipe["model.init"] = head_init(network, deviation)


def _pretrained(rule: Table, is_whole: bool, recipe: Translation) -> None:
    if not rule.get("checkpoint"):
        rule.note("checkpoint", "ignored", "It is empty. Name the weights in model.pretrained.")
        return
    prefix = rule.get("prefix", "").rstrip(".")
    recipe.set("model", pretrained=recipe.path(rule["checkpoint"]), new_head="auto" if is_whole else True)
    recipe["model.prefix"] = "" if prefix == "backbone" else prefix  # that one is found by itself
    recipe["classify.fit_head"] = False


def _loss(loss: Table, is_multi_label: bool, recipe: Translation) -> None:
    is_smoothed = loss.choice("type", {"CrossEntropyLoss": False, "LabelSmoothLoss": True}, "CrossEntropyLoss")
    loss.expect(reduction="mean")
    loss.implied("use_soft", "num_classes")  # targets are always soft, and as wide as the logits
    smoothing = loss["label_smooth_val"] if is_smoothed else 0.0
    mode = loss.choice("mode", {name: name for name in ("original", "classy_vision", "multi_label")}, "original")
    term: dict[str, Any] = {"weight": loss.get("loss_weight", 1.0)}
    if loss.get("use_sigmoid", mode == "multi_label" or (is_multi_label and not loss)):
        term |= {"name": "sigmoid", "over_classes": "mean"}
    if mode == "multi_label":
        term["smoothing_mode"] = "symmetric"
    recipe["data.multi_label"] = is_multi_label or None
    if is_multi_label and "pos_weight" in loss and "class_weight" not in loss:
        recipe["classify.class_weights"] = list(loss["pos_weight"])
    if "class_weight" in loss:
        recipe["classify.class_weights"] = list(loss["class_weight"])
    recipe.set(
        "classify", loss=[term], label_smoothing=smoothing / (1 + smoothing) if mode == "classy_vision" else smoothing
    )


def _batch_augments(settings: Table, recipe: Translation) -> None:
    augments, chances = settings.tables("augments"), {"mixup": 0.0, "cutmix": 0.0}
    for place, augment in enumerate(augments):
        key = augment.choice(
            "type", {f"{old}{name}": name.lower() for old in ("", "Batch") for name in ("Mixup", "CutMix")}
        )
        if augment["type"].startswith("Batch"):
            augment.approximate("type", f"MMPretrain no longer knows this name. It is taken as {key}.")
        augment.implied("num_classes")
        recipe[f"augment.{key}"] = augment["alpha"]
        chances[key] = settings["probs"][place] if "probs" in settings else augment.get("prob", 1 / len(augments))
    recipe.mix(**chances)
    recipe["augment.mix_partner"] = "shuffled" if augments else None

"""One entry of Graphcore's DINO `configs.yml` as a native recipe."""

import re
from itertools import accumulate
from typing import Any

from parfocal.importers.ledger import Table
from parfocal.importers.translation import BY_THE_MACHINE, RUN_FOLDER, Translation, epochs

TELLTALE_KEYS = {"arch", "ga", "local_crops_number", "momentum_teacher", "out_dim", "teacher_temp"}
_DEPTHS = {"vit_mini": 3, "vit_tiny": 12, "vit_small": 12, "vit_base": 12}
_PLAIN_KEYS = {
    "out_dim": "dino.head.outputs",
    "norm_last_layer": "dino.head.fixed_gain",
    "use_bn_in_head": "dino.head.batch_norm",
    "drop_path_rate": "dino.drop_path",
    "momentum_teacher": "dino.teacher_momentum",
    "center_momentum": "dino.center_momentum",
    "warmup_teacher_temp": "dino.warmup_temperature",
    "teacher_temp": "dino.teacher_temperature",
    "global_crops_scale": "dino.views.global_area",
    "local_crops_scale": "dino.views.local_area",
    "local_crops_number": "dino.views.local_crops",
    "rts": "execution.shard",
    "print_freq": "log.every",
    "seed": "seed",
}
_TUNING = (
    "device",
    "num_workers",
    "di",
    "ipu_per_replica",
    "async_type",
    "rebatched_worker_size",
    "output_mode",
    "ema_so",
    "executable_cache_dir",
    "threads",
)


def translate(config: Table, recipe: Translation) -> None:
    arch, patch = config.get("arch", "vit_base"), config.get("patch_size", 16)
    depth = config.choice("arch", _DEPTHS, arch)
    recipe["task"] = "dino"
    recipe.set(
        "model",
        name=arch if arch == "vit_mini" else f"{arch}_patch16_224",
        pretrained=False,
        args={"patch_size": patch} if patch != 16 else {},
    )
    path = "synthetic" if config.get("synthetic_data") else config.get("data_path") and recipe.path(config["data_path"])
    config.implied("data_path")
    recipe.set("data", train=path or None, size=224, interpolation="bicubic", resize="shortest", crop_fraction=0.875)
    recipe.normalise([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    recipe.keys |= {ours: config.get(theirs) for theirs, ours in _PLAIN_KEYS.items()}
    recipe.set(
        "dino",
        version=1,
        gelu=config.choice("gelu_type", {"erf": "exact", "tanh": "tanh"}, "erf"),
        temperature_warmup=epochs(config.get("warmup_teacher_temp_epochs", 0)),
    )
    recipe["dino.head.freeze"] = epochs(config.get("freeze_last_layer", 1))
    config.approximate(
        "freeze_last_layer", "The layer's gradients are dropped, as in the original DINO, so Adam's moments wait too."
    )
    _optimization(config, recipe)
    _layout(config, depth, recipe)
    recipe.set("checkpoint", every="1 epoch")
    config.ignore("saveckp_freq", reason="There is a checkpoint after every epoch. checkpoint.keep says how many stay.")
    config.ignore("checkpoint_output_dir", "output", "checkpoint", "log", "wandb", reason=RUN_FOLDER)
    config.ignore("resume", reason="Go on with a run by `--resume`.")
    config.ignore(*_TUNING, reason=BY_THE_MACHINE)
    config.ignore(*config.unread(), reason="Graphcore's script does not know this key either.")


def _optimization(config: Table, recipe: Translation) -> None:
    is_older = any(key in config for key in ("half", "use_clip", "output"))
    clip = config.get("clip_grad", 3.0 if is_older else 0) if config.get("use_clip", not is_older) else 0
    config.implied("clip_grad")
    recipe.set(
        "optimizer",
        name=config.choice("optimizer", {"adamw": "adamw", "sgd": "sgd"}, "adamw"),
        lr=config.get("lr", 0.001),
        weight_decay=config.get("weight_decay", 0.04),
    )
    recipe.set(
        "optimizer", eps=config.get("eps", 1e-5 if is_older else None), clip={"norm": clip or None, "scope": "global"}
    )
    recipe["optimizer.rules"] = [{"match": ["cls_token", "pos_embed"], "decay_scale": 1.0}]
    warmup, least = config.get("warmup_epochs", 10), config.get("min_lr", 1e-6)
    rise: list[dict[str, Any]] = (
        [{"kind": "linear", "end": epochs(warmup, 1), "start": 0, "final": 1, "at_least": least}] if warmup else []
    )
    recipe["schedule"] = [*rise, {"kind": "cosine", "begin": epochs(warmup), "final_value": least}]
    recipe["weight_decay_schedule.final_value"] = config.get("weight_decay_end", 0.4)
    recipe.set("train", epochs=config.get("epochs", 100), epoch_rounding="floor")
    if config.get("set_freq", 1) != 1:
        config.approximate("set_freq", "The schedules move with every step.")


def _layout(config: Table, depth: int, recipe: Translation) -> None:
    counts, each = config.get("pipeline", [depth]), config.get("batch_size", 4)
    if sum(counts) != depth or not all(counts[:-1]):
        config.refuse("pipeline", f"its numbers should sum to the {depth} blocks, and only the last may be 0.")
    starts = [f"blocks.{start}" if start < depth else "dino_head.last_layer" for start in accumulate(counts[:-1])]
    if starts and counts[-1]:
        config.approximate("pipeline", "The whole head is on the last stage, after its blocks.")
    pod = re.search(r"pod(\d+)", config.path)
    replicas = config.get("replica") or recipe.device_count(
        config, "replica", pod and max(1, int(pod[1]) // len(counts))
    )
    recipe["train.batch_size"] = each * config.get("ga", 16) * replicas
    recipe.groups["execution.micro_batch"] = each
    if config.get("use_bn_in_head"):
        recipe.groups["train.norm_batch"] = each
    precision = config.choice(
        "precision",
        {name: name for name in ("float32", "float16", "masterweight")},
        "float16" if config.get("half") else "float32",
    )
    recipe.set("execution", pipeline=starts, precision="fp32" if precision == "float32" else "fp16")
    scale = config.get("loss_scale", 128.0)
    if precision != "float32":
        recipe.set("execution", loss_scale=scale, half={"weights": precision == "float16"})
    if precision == "float16":
        config.approximate("precision", "fp32 master weights take the place of an IPU's stochastic rounding.")

"""A resolved MMPretrain config as a native recipe."""

from torch import nn

from parfocal.importers.ledger import Table
from parfocal.importers.mmpretrain import legacy
from parfocal.importers.mmpretrain.images import translate_images
from parfocal.importers.mmpretrain.model import check_backbone, translate_model
from parfocal.importers.mmpretrain.optimizer import translate_clipping, translate_optimizer, translate_rules
from parfocal.importers.mmpretrain.schedules import Length, translate_lr_config, translate_schedulers
from parfocal.importers.translation import BY_THE_MACHINE, RUN_FOLDER, Translation, epochs

_HOOKS_BUILT_IN = (
    "IterTimerHook",
    "ParamSchedulerHook",
    "DistSamplerSeedHook",
    "RuntimeInfoHook",
    "SyncBuffersHook",
    "EmptyCacheHook",
)


def translate(config: Table, recipe: Translation) -> None:
    model, is_legacy = config.table("model"), legacy.is_legacy(config)
    if not model:
        config.refuse("model", "it is missing, so this is only a part of a config.")
    if model["type"] != "ImageClassifier":
        model.refuse("type", f"Parfocal lacks {model['type']}. It reads configs of an ImageClassifier.")
    if is_legacy:
        (train, val), preprocessor = legacy.datasets(config), Table({}, config.ledger, "-")
    else:
        train, val = (config.table(f"{split}_dataloader").table("dataset") for split in ("train", "val"))
        preprocessor = (model if "data_preprocessor" in model else config).table("data_preprocessor")
        config.ignore(*legacy.KEYS, reason="MMPretrain ignores this old key too.")
    backbone = model.table("backbone")
    check_backbone(model)
    translate_images(train, val, preprocessor, backbone, recipe)
    network = translate_model(model, recipe)
    recipe["seed"] = config.table("randomness").get("seed", config.get("seed"))
    config.table("randomness").ignore(
        "deterministic", "diff_rank_seed", reason="A run always follows from its seed alone."
    )
    (_old_training if is_legacy else _training)(config, backbone["type"], network, recipe)
    _hooks(config, recipe)
    _evaluators(config, recipe)
    if "load_from" in config:
        recipe.set("model", pretrained=recipe.path(config["load_from"]), new_head="auto", prefix="")
        recipe["classify.fit_head"] = False
    config.ignore("resume", "resume_from", reason="Go on with a run by `--resume`.")
    config.ignore("work_dir", "visualizer", "vis_backends", "log_level", "log_processor", reason=RUN_FOLDER)
    config.ignore(
        "test_dataloader", "test_evaluator", "test_cfg", reason="Score other images with `parfocal eval RUN DATA`."
    )
    config.ignore(
        "env_cfg", "dist_params", "launcher", "runner_type", "default_scope", "workflow", reason=BY_THE_MACHINE
    )
    config.ignore(*config.unread(), reason="It is a variable, which acts only where the file uses it.")


def _training(config: Table, kind: str, network: nn.Module, recipe: Translation) -> None:
    loader, loop, wrapper = map(config.table, ("train_dataloader", "train_cfg", "optim_wrapper"))
    if not (loader and loop and wrapper):
        config.approximate("train_cfg", "The file does not say how to train, so the rest has Parfocal's defaults.")
        for table in (loader, loop, wrapper):
            table.implied()
        config.ignore("param_scheduler", "auto_scale_lr", reason="There is no optimizer for it to act on.")
        config.table("val_dataloader").implied()
        return
    accumulation, each = wrapper.get("accumulative_counts", 1), loader["batch_size"]
    devices = _batch(loader, "batch_size", accumulation, config, recipe)
    in_epochs = loop.get("by_epoch", loop.get("type") == "EpochBasedTrainLoop")
    loop.choice("type", dict.fromkeys(["EpochBasedTrainLoop", "IterBasedTrainLoop"]), "IterBasedTrainLoop")
    length = (
        Length(loop["max_epochs"], None, accumulation) if in_epochs else Length(None, loop["max_iters"], accumulation)
    )
    _set_length(length, recipe)
    interval = loop.get("val_interval", 1 if in_epochs else 1000)
    recipe["evaluate.every"] = epochs(interval) if in_epochs else max(1, interval // accumulation)
    loop.ignore("val_begin", reason="Evaluation starts with training.")
    config.implied("val_cfg")
    sampler = loader.table("sampler")
    is_repeated = sampler.choice(
        "type", {"DefaultSampler": False, "InfiniteSampler": False, "RepeatAugSampler": True}, "DefaultSampler"
    )
    recipe.keys |= {
        "augment.repeats": sampler.get("num_repeats", 3) if is_repeated else 1,
        "data.shuffle": sampler.get("shuffle"),
    }
    for one in (loader, validation := config.table("val_dataloader")):
        one.ignore("num_workers", "persistent_workers", "pin_memory", "collate_fn", reason=BY_THE_MACHINE)
    validation.ignore(
        "batch_size", "sampler", "drop_last", reason="Every validation image is scored once, in any batches."
    )
    translate_optimizer(wrapper.table("optimizer"), recipe)
    translate_clipping(wrapper.table("clip_grad"), recipe)
    translate_rules(wrapper, kind, network, recipe)
    translate_schedulers(config.tables("param_scheduler"), length, recipe)
    _wrapper(wrapper, config, recipe)
    if (scaling := config.table("auto_scale_lr")).get("enable"):
        recipe["optimizer.lr"] *= devices * each / scaling["base_batch_size"]
    else:
        scaling.ignore("base_batch_size", reason="It is off in MMPretrain too, without enable=True.")


def _old_training(config: Table, kind: str, network: nn.Module, recipe: Translation) -> None:
    runner, optimizer, hook = map(config.table, ("runner", "optimizer", "optimizer_config"))
    in_epochs = runner.choice("type", {"EpochBasedRunner": True, "IterBasedRunner": False}, "EpochBasedRunner")
    accumulation = hook.get("cumulative_iters", 1)
    length = (
        Length(runner["max_epochs"], None, accumulation)
        if in_epochs
        else Length(None, runner["max_iters"], accumulation)
    )
    _set_length(length, recipe)
    # An IPU takes all its micro-batches in one iteration of the runner.
    _batch(
        config.table("data"),
        "samples_per_gpu",
        accumulation * legacy.translate_device_options(runner, kind, network, recipe),
        config,
        recipe,
    )
    translate_optimizer(optimizer, recipe)
    translate_clipping(hook.table("grad_clip"), recipe)
    translate_rules(optimizer, kind, network, recipe)
    if "lr_config" in config:
        translate_lr_config(config.table("lr_config"), length, recipe)
    else:
        translate_schedulers(config.tables("param_scheduler"), length, recipe)
    legacy.translate_precision(config, recipe)
    unit = epochs if in_epochs else int
    evaluation = config.table("evaluation")
    recipe["evaluate.every"] = unit(evaluation["interval"]) if "interval" in evaluation else None
    evaluation.choice("metric", {"accuracy": None}, "accuracy")
    recipe["evaluate.top_k"] = evaluation.table("metric_options").get("topk")
    evaluation.implied("save_best")
    _checkpoints(config.table("checkpoint_config"), in_epochs, recipe)
    recipe["log.every"] = config.table("log_config").get("interval")
    config.table("log_config").ignore("hooks", reason=RUN_FOLDER)


def _set_length(length: Length, recipe: Translation) -> None:
    recipe.set("train", epochs=length.epochs, steps=length.iterations and -(-length.iterations // length.accumulation))


def _batch(loader: Table, key: str, accumulation: int, config: Table, recipe: Translation) -> int:
    """Returns the number of devices."""
    each, devices = loader[key], recipe.device_count(loader, key)
    is_shared = config.table("model").table("backbone").get("norm_cfg", {}).get("type") == "SyncBN"
    recipe.set(
        "train", batch_size=each * devices * accumulation, epoch_rounding="floor" if loader.get("drop_last") else None
    )
    recipe.groups["train.norm_batch"] = each * (devices if is_shared else 1)
    if accumulation > 1 and not is_shared:
        recipe.groups["execution.micro_batch"] = each
    return devices


def _wrapper(wrapper: Table, config: Table, recipe: Translation) -> None:
    kind = wrapper.choice(
        "type", {"OptimWrapper": "plain", "AmpOptimWrapper": "half", "DeepSpeedOptimWrapper": "sharded"}, "OptimWrapper"
    )
    if kind == "half":
        scale = wrapper.get("loss_scale")
        precision = wrapper.choice("dtype", {"float16": "fp16", "bfloat16": "bf16"}, "float16")
        recipe.set("execution", precision=precision, loss_scale=scale if isinstance(scale, int | float) else None)
    elif kind == "sharded":
        config.approximate("strategy", "DeepSpeed becomes PyTorch's own sharding, in fp16.")
        recipe.set("execution", shard=True, precision="fp16")
        recipe["optimizer.clip"] = config.get("strategy", {}).get("gradient_clipping", recipe["optimizer.clip"])


def _checkpoints(hook: Table, in_epochs: bool, recipe: Translation) -> None:
    if (interval := hook.get("interval", -1)) > 0:
        recipe["checkpoint.every"] = epochs(interval) if hook.get("by_epoch", in_epochs) else interval
        recipe["checkpoint.keep"] = hook["max_keep_ckpts"] if hook.get("max_keep_ckpts", -1) > 0 else "all"
    hook.ignore("save_best", "rule", "save_last", reason="The best model and the last checkpoint are always kept.")


def _hooks(config: Table, recipe: Translation) -> None:
    defaults = config.table("default_hooks")
    for hook in (*map(defaults.table, list(defaults.values)), *config.tables("custom_hooks")):
        hook.implied("priority")
        match hook.get("type"):
            case "CheckpointHook":
                is_in_steps = legacy.is_legacy(config) and recipe["train.steps"] is not None
                _checkpoints(hook, not is_in_steps, recipe)
                if is_in_steps and "by_epoch" not in hook:
                    hook.approximate(
                        "interval", "MMPretrain would read it as epochs. It is taken as steps, as it was meant."
                    )
            case "LoggerHook":
                recipe["log.every"] = hook.get("interval")
            case "EMAHook":
                recipe.set(
                    "ema",
                    decay=1 - hook.get("momentum", 0.0002),
                    warmup=False,
                    buffers="average" if hook.get("update_buffers") else "copy",
                )
                hook.ignore("evaluate_on_origin", "evaluate_on_ema", reason="Both sets of weights are scored.")
            case "PreciseBNHook":
                hook.implied()
                hook.note("type", "ignored", "BatchNorm keeps the running statistics of training.")
            case "VisualizationHook":
                hook.expect(enable=False)
            case kind if kind not in (None, *_HOOKS_BUILT_IN):
                hook.refuse("type", f"Parfocal lacks {kind}.")


def _evaluators(config: Table, recipe: Translation) -> None:
    for evaluator in config.tables("val_evaluator"):
        kinds = {"Accuracy": True} | dict.fromkeys(["SingleLabelMetric", "MultiLabelMetric", "AveragePrecision"], False)
        if evaluator.choice("type", kinds):
            ranks = evaluator.get("topk", 1)
            recipe["evaluate.top_k"] = [ranks] if isinstance(ranks, int) else list(ranks)
        else:
            evaluator.ignore("items", "average", reason="Precision, recall and F1 are always given, for each class.")

"""Making a task quantization-aware."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from parfocal.config.durations import Clock
from parfocal.config.recipe import Recipe
from parfocal.config.sections.fields import autos, decided
from parfocal.config.sections.quantization import QUANTIZERS, Quantization, Training
from parfocal.core.messages import log
from parfocal.core.patterns import is_inside
from parfocal.models.memory_format import choose_memory_format, is_channels_last, to_contiguous
from parfocal.models.weights.files import read_tensors
from parfocal.optim.groups import Scales
from parfocal.quantization.qat import QuantizationAware
from parfocal.quantization.qdq import PER_CHANNEL_OPSET
from parfocal.quantization.simulation import simulate, simulation_of
from parfocal.training.setup.calibration_images import CalibrationImages
from parfocal.training.setup.request import BuildRequest, BuiltTask

_ROUGH_SAMPLES = 8
_FEW_BITS = 5


def with_quantization(built: BuiltTask, request: BuildRequest[Any]) -> BuiltTask:
    recipe, network = built.recipe, built.task.network
    if recipe.quantization is None:
        return built
    if request.asked is not None and _is_coarse(recipe.quantization, network):
        recipe = _for_few_bits(recipe, recipe.quantization)
    assert recipe.quantization is not None
    recipe = _with_freezing(recipe, recipe.quantization.training, built.clock)
    assert recipe.quantization is not None
    if recipe.quantization.max_drop is not None:
        log.warning("quantization.max_drop acts only in `parfocal quantize`. Here, set quantization.keep_float.")
    simulation = simulate(network, recipe.quantization, request.preprocessing.shape)
    built = replace(
        built,
        recipe=recipe,
        metadata=built.metadata.quantized(recipe.quantization),
        task=QuantizationAware(built.task, simulation, built.clock, from_scratch=recipe.model.pretrained is False),
    )
    if (ranges := _stored_ranges(built, request)) is not None:
        network.load_state_dict(ranges, strict=False)
        return built
    if request.device is None:  # enough for `align` and a dry run. Training calibrates properly before step 0
        images = _images(built, torch.device("cpu")).fewer(_ROUGH_SAMPLES)
        images.calibrator(network, simulation, built.metadata).fit_ranges()
        to_contiguous(network)
    return replace(built, needs_calibration=True)


def range_scales(built: BuiltTask) -> dict[str, Scales]:
    """The multipliers that give learned ranges their own rate and decay."""
    settings, optimizer = built.recipe.quantization, built.recipe.optimizer
    if settings is None or settings.training.range_lr is None:
        return {}
    lr, decay = (decided(value) or float("inf") for value in (optimizer.lr, optimizer.weight_decay))
    scales = Scales(settings.training.range_lr / lr, settings.training.range_decay / decay)
    return {name: scales for name, _ in built.task.network.named_parameters() if is_inside(name, QUANTIZERS)}


def calibrated_state(built: BuiltTask, device: torch.device) -> dict[str, Tensor]:
    """The whole state of the network, once a copy of it has been calibrated."""
    network = copy.deepcopy(built.task.network)
    choose_memory_format(network, fast=is_channels_last(built.recipe.execution, device))
    simulation, images = simulation_of(network), _images(built, device)
    calibrator = images.calibrator(network, simulation, built.metadata)
    if built.recipe.model.pretrained is False:
        calibrator.fit_ranges()
    else:
        images.calibrate(calibrator)
        calibrator.settle()
    return dict(network.cpu().state_dict())


def _is_coarse(settings: Quantization, network: nn.Module) -> bool:
    """Whether depthwise layers and their neighbours have few bits, and not all of them a scale per channel."""
    convolutions = (module for module in network.modules() if isinstance(module, nn.Conv2d))
    has_depthwise = any(1 < one.groups == one.in_channels for one in convolutions)
    return has_depthwise and settings.bits_of_weights <= _FEW_BITS and settings.scope != "channel"


def _for_few_bits(recipe: Recipe, settings: Quantization) -> Recipe:
    """Moving statistics and ranges undo the calibration, as one wide channel sets the scale of all the others."""
    takes_channels = (recipe.export.opset or PER_CHANNEL_OPSET) >= PER_CHANNEL_OPSET
    chosen = autos(settings, granularity="depthwise" if takes_channels else "tensor")
    freezing = {} if recipe.model.pretrained is False else autos(settings.training, freeze_norms=0, freeze_ranges=0)
    if settings.training.range_lr is not None:  # the ranges are to be learned
        freezing.pop("freeze_ranges", None)
    if said := chosen | {f"training.{key}": value for key, value in freezing.items()}:
        keys = ", ".join(f"quantization.{key}={value}" for key, value in said.items())
        log.info(f"For depthwise layers with {settings.bits_of_weights}-bit weights: {keys}.")
    recipe = recipe.changed(quantization=chosen | {"training": settings.training.model_dump() | freezing})
    if recipe.quantization and recipe.quantization.scope == "tensor" and recipe.quantization.training.freeze_norms != 0:
        log.warning(
            f"With {settings.bits_of_weights}-bit weights and one scale for a whole depthwise layer, training can "
            "collapse while BatchNorm's statistics move. Set quantization.granularity=depthwise if your device allows "
            "it, and from trained weights, quantization.training.freeze_norms=0 and freeze_ranges=0."
        )
    return recipe


def _with_freezing(recipe: Recipe, training: Training, clock: Clock) -> Recipe:
    half = clock.total // clock.epoch // 2
    jacintos = {"freeze_norms": f"{max(3, half - 1)} epochs", "freeze_ranges": f"{max(5, half + 1)} epochs"}
    times = {key: time for key, time in jacintos.items() if getattr(training, key) in ("auto", "jacinto")}
    return recipe.changed(quantization={"training": training.model_dump() | times})


def _images(built: BuiltTask, device: torch.device) -> CalibrationImages:
    assert built.recipe.quantization is not None
    count = built.recipe.quantization.calibration.samples
    return CalibrationImages.choose(
        built.images or built.splits.train, count, built.recipe.seed, built.metadata, device
    )


def _stored_ranges(built: BuiltTask, request: BuildRequest[Any]) -> dict[str, Tensor] | None:
    """Those of a starting run that was quantized to the same integers."""
    pretrained, settings = request.pretrained, built.recipe.quantization
    theirs = pretrained.metadata.quantization if pretrained and pretrained.metadata else None
    if pretrained is None or theirs is None or settings is None or built.recipe.model.new_head is True:
        return None
    if theirs.arithmetic != settings.arithmetic:
        return None
    stored, wanted = read_tensors(pretrained.fetch()), built.task.network.state_dict()
    names = [name for name in wanted if is_inside(name, QUANTIZERS) and (name in stored or not name.endswith(".gain"))]
    has_other_gains = any(is_inside(name, QUANTIZERS) and name not in wanted for name in stored)
    if has_other_gains or any(name not in stored or stored[name].shape != wanted[name].shape for name in names):
        return None
    log.info(f"{request.origin} is calibrated already, so its ranges are kept.")
    return {name: stored[name] for name in names}

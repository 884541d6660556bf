"""Making a task quantization-aware."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from parfocal.core.messages import log
from parfocal.core.patterns import is_inside
from parfocal.engine.builders.common import Built, Request
from parfocal.engine.calibration import CalibrationImages
from parfocal.engine.resolving import autos
from parfocal.models.description import QUANTIZERS
from parfocal.models.memory_format import choose_memory_format
from parfocal.models.weight_files import read_tensors
from parfocal.optim.groups import Scales
from parfocal.quant.simulation import Simulation, simulate, simulation_of
from parfocal.recipe.fields import decided
from parfocal.tasks.quantized import QuantizationAware

_ROUGH_SAMPLES = 8
_FEW_BITS = 4


def with_quantization(built: Built, request: Request) -> Built:
    recipe, network = built.recipe, built.task.network
    if recipe.quantization is None:
        return built
    half = built.clock.total // built.clock.epoch // 2
    training = recipe.quantization.training
    freezing = autos(training, freeze_norms=f"{max(3, half - 1)} epochs", freeze_ranges=f"{max(5, half + 1)} epochs")
    recipe = recipe.changed(quantization={"training": training.model_dump() | freezing})
    assert recipe.quantization is not None
    if recipe.quantization.max_drop is not None:
        log.warning("quantization.max_drop acts only in `parfocal quantize`. Here, set quantization.keep_float.")
    simulation = simulate(network, recipe.quantization, request.preprocessing.shape)
    _warn_of_coarse_depthwise_layers(simulation)
    built = replace(
        built,
        recipe=recipe,
        description=built.description.quantized(recipe.quantization),
        task=QuantizationAware(built.task, simulation, built.clock, from_scratch=recipe.model.pretrained is False),
    )
    if (ranges := _stored_ranges(built, request)) is not None:
        network.load_state_dict(ranges, strict=False)
        return built
    if request.device is None:  # enough for `align` and a dry run. Training calibrates properly before update 0
        images = _images(built, torch.device("cpu")).fewer(_ROUGH_SAMPLES)
        images.calibrator(network, simulation, built.description).fit_ranges()
        for weight in network.parameters():
            weight.data = weight.data.contiguous()
    return replace(built, needs_calibration=True)


def range_scales(built: Built) -> dict[str, Scales]:
    """The multipliers that give learned ranges their own rate and decay."""
    settings, optimizer = built.recipe.quantization, built.recipe.optimizer
    if settings is None or settings.training.range_lr is None:
        return {}
    lr, decay = (decided(value) or float("inf") for value in (optimizer.lr, optimizer.weight_decay))
    scales = Scales(settings.training.range_lr / lr, settings.training.range_decay / decay)
    return {name: scales for name, _ in built.task.network.named_parameters() if is_inside(name, QUANTIZERS)}


def calibrated_state(built: Built, device: torch.device) -> dict[str, Tensor]:
    """The whole state of the network, once a copy of it has been calibrated."""
    network = copy.deepcopy(built.task.network)
    choose_memory_format(network, fast=built.recipe.execution.fast_paths)
    simulation, images = simulation_of(network), _images(built, device)
    calibrator = images.calibrator(network, simulation, built.description)
    if built.recipe.model.pretrained is False:
        calibrator.fit_ranges()
    else:
        images.calibrate(calibrator)
        calibrator.settle()
    return dict(network.cpu().state_dict())


def _warn_of_coarse_depthwise_layers(simulation: Simulation) -> None:
    settings = simulation.settings
    is_coarse = settings.scope == "tensor" and settings.bits_of_weights <= _FEW_BITS
    if is_coarse and any(layer.is_depthwise for layer in simulation.plan.layers.values()):
        log.warning(
            f"With {settings.bits_of_weights}-bit weights and one scale for a whole depthwise layer, training can "
            "collapse when BatchNorm freezes. Set quantization.granularity=depthwise if your device allows it."
        )


def _images(built: Built, device: torch.device) -> CalibrationImages:
    assert built.recipe.quantization is not None
    count = built.recipe.quantization.calibration.samples
    return CalibrationImages.choose(built.splits.train, count, built.recipe.seed, built.description, device)


def _stored_ranges(built: Built, request: Request) -> dict[str, Tensor] | None:
    """Those of a starting run that was quantized to the same integers."""
    pretrained, settings = request.pretrained, built.recipe.quantization
    if pretrained is None or pretrained.quantization is None or settings is None or built.recipe.model.new_head is True:
        return None
    if pretrained.quantization.arithmetic != settings.arithmetic:
        return None
    stored, wanted = read_tensors(pretrained.fetch()), built.task.network.state_dict()
    names = [name for name in wanted if is_inside(name, QUANTIZERS) and (name in stored or not name.endswith(".gain"))]
    has_other_gains = any(is_inside(name, QUANTIZERS) and name not in wanted for name in stored)
    if has_other_gains or any(name not in stored or stored[name].shape != wanted[name].shape for name in names):
        return None
    log.info(f"{request.origin} is calibrated already, so its ranges are kept.")
    return {name: stored[name] for name in names}

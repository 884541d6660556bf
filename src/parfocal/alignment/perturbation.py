"""Making sure that a few steps put every part of the arithmetic to work. A first step often proves nothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from parfocal.config.sections.optimization import Clip, Schedule
from parfocal.core.contracts import Batch, Task, Tensors, call_network, first_tensor, floats_as
from parfocal.core.seeding import borrowed_globals, derive_seed
from parfocal.models.freeze import set_training
from parfocal.models.layers.dropout import RandomLayers
from parfocal.models.layers.noise import sample_keys
from parfocal.optim.optimizers import Optimization, usual_rate
from parfocal.optim.schedules import TimedSchedule
from parfocal.training.setup.assembly import Assembly

_AS_GOOD_AS_ZERO = 1e-4
_PERTURBATION = 0.05
_HIGHEST_EMA_DECAY = 0.9


def exercised(assembly: Assembly) -> tuple[Assembly, list[str]]:
    """The assembly at its peak rate, with fast EMA models, no freeze and no weight at zero; and those that were."""
    generator, perturbed = torch.Generator().manual_seed(derive_seed(assembly.recipe.seed, "perturb")), []
    with torch.no_grad():
        for name, weight in assembly.task.network.named_parameters():
            if weight.abs().max() < _AS_GOOD_AS_ZERO:
                weight.add_(torch.randn(weight.shape, generator=generator), alpha=_PERTURBATION)
                perturbed.append(name)
    task = assembly.task
    task.ema_models = {name: replace(one, decay=partial(_capped, one.decay)) for name, one in task.ema_models.items()}
    task.frozen = lambda step: ()  # type: ignore[method-assign]
    constant = TimedSchedule(Schedule(kind="constant", warmup=0), assembly.clock)
    settings = assembly.optimization.settings
    settings = settings.model_copy(update={"lr": settings.lr or usual_rate(settings)})
    optimization = Optimization(settings, assembly.optimization.scales, constant, constant)
    return replace(assembly, optimization=optimization), perturbed


def biting_clip(clip: Clip, gradients: Mapping[str, Tensor]) -> Clip:
    """The recipe's clipping, with its limit lowered until these gradients reach it."""
    norms = torch.stack([gradient.norm() for gradient in gradients.values()])
    reached = float(norms.norm() / 2 if clip.scope == "global" else norms.median())
    return clip if clip.norm is None or not 0 < reached < clip.norm else clip.model_copy(update={"norm": reached})


def in_fp64(task: Task) -> None:
    """Have the task give its network doubles."""
    task.network.double()
    task.state = {name: tensor.double() for name, tensor in task.state.items()}
    inputs = task.inputs

    def doubles(batch: Batch, rows: range) -> Sequence[Tensors]:
        return [floats_as(torch.float64, one) for one in inputs(batch, rows)]

    task.inputs = doubles  # type: ignore[method-assign]


def unkeyed_draws(network: nn.Module, random_layers: Mapping[str, int], inputs: Tensors) -> list[str]:
    """The modules that still draw from PyTorch's own generator when every sample has its key. Takes over `network`."""
    masks, found, inside = RandomLayers(network, random_layers), dict[str, None](), ["the network"]
    latest: list[Tensor] = []

    def look() -> None:
        if not torch.equal(state := torch.get_rng_state(), latest[-1]):
            found[inside[-1]] = None
            latest.append(state)

    def enter(name: str, *_: object) -> None:
        look()
        inside.append(name or "the network")

    def leave(*_: object) -> None:
        look()
        inside.pop()

    for name, module in network.named_modules():
        module.register_forward_pre_hook(partial(enter, name))
        module.register_forward_hook(leave)
    set_training(network, True)
    with borrowed_globals(0), torch.no_grad(), masks.keyed(sample_keys(0, range(len(first_tensor(inputs))), range(1))):
        latest.append(torch.get_rng_state())
        call_network(network, inputs)
    return list(found)


def _capped(decay: Callable[[int], float], step: int) -> float:
    return min(decay(step), _HIGHEST_EMA_DECAY)

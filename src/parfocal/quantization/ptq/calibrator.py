"""Calibration: ranges, then steps that each stay only if they help on images that none of them has seen."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import get_args

import torch
from torch import Tensor, nn

from parfocal.config.sections.quantization import RangeMethod
from parfocal.core.errors import BadInputError
from parfocal.core.messages import log
from parfocal.models.metadata import ModelMetadata
from parfocal.quantization.fidelity import Fidelity, likely_agreement
from parfocal.quantization.plan import Layer, Point
from parfocal.quantization.ptq.channel_factors import channel_factors
from parfocal.quantization.ptq.equalization import equalize, shrink_idle_weights
from parfocal.quantization.ptq.gptq import InputMoments, nudged_weights
from parfocal.quantization.ptq.observers import Activations, BiasCorrection, OutputMeans, Products
from parfocal.quantization.ptq.ranges import fit_weight_range
from parfocal.quantization.ptq.sensitivity import watch_gradients
from parfocal.quantization.simulation import Behaviour, Product, Simulation, by_row

Batches = Callable[[str], Iterable[Tensor]]
"""From a title for the progress bar to one pass over some images, normalised and on the network's device."""

_IMAGES_FOR_FACTORS, _IMAGES_FOR_RANGES, _IMAGES_FOR_BIASES, _KEPT_BATCHES = 16, 96, 64, 32
_INVERTIBLE = 1e-6
_FAINT = 1 / 32
_ALL_NOISE = 3.0
"""In dB. An output of zeros has 0."""
_OUTLYING = 3.0
"""An output counts as if at most this many times as long as the median, or one wild image would make every choice."""


@dataclass(frozen=True)
class Step:
    name: str
    sqnr: float
    """Of the outputs on the held-out images after this step, in dB."""
    kept: bool


class Calibrator:
    def __init__(self, network: nn.Module, simulation: Simulation, metadata: ModelMetadata, fitting: Batches) -> None:
        self._network, self._simulation, self._metadata = network.eval(), simulation, metadata
        self._fitting, self._settings = fitting, simulation.settings
        self._method: RangeMethod = "mse" if self._settings.ranges == "auto" else self._settings.ranges
        self._steps: list[Step] = []

    @property
    def _layers(self) -> list[Layer]:
        return list(self._simulation.plan.layers.values())

    @torch.no_grad()
    def fit_ranges(self) -> None:
        """The least that makes the network usable."""
        self._seen = Activations(self._simulation)
        self._floats = self._watch(self._seen, self._fitting("measuring ranges"), keep=_KEPT_BATCHES)
        if broken := next((name for name, one in self._seen.histograms.items() if not one.is_finite), None):
            raise BadInputError(f"The float network's values are not finite at {broken}, so it cannot be quantized.")
        self._set_activation_ranges(self._method)
        products = self._products()
        for layer in self._layers:
            weight = products[layer.name].weight
            fit_weight_range(self._simulation.layer(layer), weight, least_error=self._method == "mse")

    @torch.no_grad()
    def run(self, held_out: Batches, *, is_final: bool = False) -> list[Step]:
        """If this `is_final`, so that no training follows, the channels may get factors of their own."""
        asked, self._held_out = self._settings.calibration, list(held_out("judging"))
        has_factors = is_final and self._settings.scope == "channel" and self._settings.profile != "power-of-two"
        self._expected = self._watch(Behaviour(), self._held_out, keep=len(self._held_out))
        lengths = [outputs.norm(dim=1, keepdim=True) for outputs in self._expected]
        longest = _OUTLYING * torch.cat(lengths).median()
        self._says = [(longest / own).where(own > longest, 1) for own in lengths]
        self.fit_ranges()
        self._try(f"{self._method} ranges", True, lambda: True)
        dead = partial(self._rescale, shrink_idle_weights, below=0.0)
        self._try("dead channels", self._unless_blind(asked.equalize), dead)
        self._try(
            "equalisation",
            self._unless_blind(asked.equalize),
            partial(self._rescale, equalize, in_groups=not has_factors),
        )
        self._try("channel factors", has_factors and self._unless_blind(asked.equalize), self._divide_channels)
        # Unlike the steps above, this changes the float network's function, so it must always earn its place.
        self._try(
            "faint channels", asked.equalize and "auto", partial(self._rescale, shrink_idle_weights, below=_FAINT)
        )
        self._try("error-aware rounding", self._unless_blind(asked.rounding), self._round)
        for method in get_args(RangeMethod) if self._settings.ranges == "auto" else ():
            if method != self._method:
                self._try(f"{method} ranges", "auto", partial(self._set_activation_ranges, method))
        self._try("bias calibration", asked.bias, self._correct_biases)
        self._for_all, self._calibrated = len(self._steps), self._layers
        return self._steps

    @torch.no_grad()
    def refine_ranges(self) -> None:
        """After `run`, if layers are to stay in float. What suited the noisiest may clip all the others."""
        if self._settings.ranges == "auto":
            self._forget_biases()
            self._try("ranges one by one", True, self._choose_ranges)
            self._for_all, self._calibrated = len(self._steps), []

    @torch.no_grad()
    def keep_in_float(self, layers: Collection[str], *, with_biases: bool) -> None:
        """After `run`. What each bias made up for changes with the layers before it, so they are calibrated anew."""
        self._simulation.keep_in_float(layers)
        if self._layers == self._calibrated:
            return
        self._calibrated = self._layers if with_biases else []
        self._forget_biases()
        del self._steps[self._for_all :]
        self._try(f"{len(layers)} layers in float", True, lambda: True)
        self._try("bias calibration", with_biases and self._settings.calibration.bias, self._correct_biases)

    @property
    def sqnr(self) -> float:
        return [step.sqnr for step in self._steps if step.kept][-1]

    @property
    def likely_agreement(self) -> float:
        return likely_agreement(self._metadata, torch.cat([*self._expected, *self._floats]), self._errors)

    @torch.no_grad()
    def settle(self) -> None:
        """Write the nudged weights and the offsets into the network itself, so that training goes on from them."""
        simulation = self._simulation
        for layer in self._layers:
            quantizer = simulation.layer(layer)
            factor = simulation.fold_factor(layer) if layer.norm else torch.ones_like(quantizer.offset)
            usable = factor.abs() > _INVERTIBLE
            if quantizer.nudged is not None:
                weight = self._network.get_parameter(str(layer.operation.parameters["weight"]))
                weight.copy_((quantizer.nudged / by_row(factor, weight)).where(by_row(usable, weight), weight))
                quantizer.nudged = None
            if layer.norm:  # batch statistics will take over this correction, and it must not count twice
                simulation.norms[layer.name].running_mean -= (quantizer.offset / factor).where(usable, 0)
                quantizer.offset *= ~usable

    def _unless_blind(self, asked: str | bool) -> str | bool:
        """While the output is all noise no one step shows a gain, though several together restore it."""
        return True if asked == "auto" and self.sqnr < _ALL_NOISE else asked

    def _try(self, name: str, asked: str | bool, change: Callable[[], bool]) -> None:
        if not asked:
            return
        state = {key: tensor.clone() for key, tensor in self._network.state_dict().items()}
        seen, nudged = self._seen, [self._simulation.layer(layer).nudged for layer in self._layers]
        factors = self._simulation.factors
        if not change():
            return
        fidelity, errors = Fidelity(self._metadata), []
        for images, expected, say in zip(self._held_out, self._expected, self._says, strict=True):
            fidelity.add((outputs := self._network(images)) * say, expected * say)
            errors.append(outputs - expected)
        kept = asked is True or fidelity.sqnr > self.sqnr
        self._steps.append(Step(name, fidelity.sqnr, kept))
        log.info(f"Trying {name}: {fidelity.sqnr:.1f} dB of signal to noise{'' if kept else ', which is no gain'}.")
        if kept:
            self._errors = torch.cat(errors)
            return
        self._network.load_state_dict(state)
        self._seen, self._simulation.factors = seen, factors
        for layer, weight in zip(self._layers, nudged, strict=True):
            self._simulation.layer(layer).nudged = weight

    def _set_activation_ranges(self, method: RangeMethod) -> bool:
        for name, histogram in self._seen.histograms.items():
            quantizer = self._simulation.activation(name)
            quantizer.set_range(histogram.limits(method, quantizer.format), self._seen.mean_peak(name))
        return True

    def _choose_ranges(self) -> bool:
        quantizers = {name: self._simulation.activation(name) for name in self._seen.histograms}
        tried = {
            name: [
                self._seen.histograms[name].limits(method, one.format).to(one.trim) for method in get_args(RangeMethod)
            ]
            for name, one in quantizers.items()
        }
        noise = {name: torch.zeros(len(limits)) for name, limits in tried.items()}

        def see(point: Point, values: Tensor, gradient: Tensor) -> None:
            for place, limits in enumerate(tried[point.quantizer]):
                effects = (quantizers[point.quantizer].format.grid(limits).rounded(values) - values) * gradient
                # Over a map they add up, which is what makes clipping dear.
                noise[point.quantizer][place] += float(
                    (effects.sum((2, 3)) if values.ndim == 4 else effects).square().sum()
                )

        batches = _first(_IMAGES_FOR_RANGES, self._fitting("choosing ranges"))
        watch_gradients(self._network, self._simulation, self._metadata, batches, see)
        for name, quantizer in quantizers.items():
            quantizer.set_range(tried[name][int(noise[name].argmin())], self._seen.mean_peak(name))
        return True

    def _forget_biases(self) -> None:
        for layer in self._layers:
            self._simulation.layer(layer).offset.zero_()

    def _rescale(self, change: Callable[..., bool], **options: float) -> bool:
        weights = {name: product.weight for name, product in self._products().items()}
        if changed := change(self._network, self._simulation, weights, self._seen.input_peaks, **options):
            self.fit_ranges()
        return changed

    def _divide_channels(self) -> bool:
        if not self._seen.reach:
            return False
        batches, simulation = _first(_IMAGES_FOR_FACTORS, self._fitting("weighing channels")), self._simulation
        simulation.factors = channel_factors(self._network, simulation, self._metadata, self._seen.reach, batches)
        if simulation.factors:
            self.fit_ranges()
        return bool(simulation.factors)

    def _round(self) -> bool:
        self._watch(inputs := InputMoments(), self._fitting("rounding weights"))
        products = self._products()
        for layer in (layer for layer in self._layers if layer.operation.parameters["weight"]):
            (weight, grid), _ = self._simulation.operands(layer, products[layer.name])
            moments = inputs.moments.pop(layer.name)
            self._simulation.layer(layer).nudged = nudged_weights(weight, grid, moments, layer.operation.groups)
        return True

    def _correct_biases(self) -> bool:
        asked, seen = self._settings.calibration.bias_rate, 0
        batches = self._fitting("calibrating biases")
        for images in _first(_IMAGES_FOR_BIASES, batches) if asked == "auto" else batches:
            seen += len(images)
            self._watch(wanted := OutputMeans(), [images])
            rate = len(images) / seen if asked == "auto" else asked
            self._watch(BiasCorrection(self._simulation, wanted, rate), [images])
        return True

    def _products(self) -> dict[str, Product]:
        device = next(self._network.parameters()).device
        self._watch(products := Products(), [torch.zeros(1, *self._metadata.preprocessing.shape, device=device)])
        return products.found

    def _watch(self, behaviour: Behaviour, batches: Iterable[Tensor], *, keep: int = 0) -> list[Tensor]:
        """The outputs of the first `keep` batches."""
        with self._simulation.behaving(behaviour):
            return [output for place, output in enumerate(map(self._network, batches)) if place < keep]


def _first(count: int, batches: Iterable[Tensor]) -> Iterator[Tensor]:
    for images in batches:
        yield images[:count]
        if (count := count - len(images)) <= 0:
            return

"""From a trained model to an integer file that has been measured in ONNX Runtime."""

import builtins
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from parfocal.config.sections.quantization import Quantization
from parfocal.core.errors import BadInputError, RunFailedError, some_of
from parfocal.core.io.files import write_json
from parfocal.core.io.outputs import Output
from parfocal.core.messages import log
from parfocal.core.metrics import metric_named
from parfocal.exports.comparison import FloatComparison, Verdict, calibration_pool
from parfocal.exports.onnx_profile import latencies, operators, size_on_disk
from parfocal.exports.writer import CaptureError, write_verified
from parfocal.inference.onnx_model import OnnxModel
from parfocal.inference.source import ModelSource
from parfocal.quantization.fidelity import Fidelity
from parfocal.quantization.ptq.calibrator import Step
from parfocal.quantization.ptq.sensitivity import sensitivities
from parfocal.quantization.simulation import simulate, simulation_of
from parfocal.tasks import DEFAULT_TASK, task_spec
from parfocal.training.runs.stale_exports import FINDINGS_SUFFIX
from parfocal.training.setup.calibration_images import CalibrationImages

FINDINGS_VERSION = 1
_IMAGES_FOR_SENSITIVITY = 32


@dataclass(frozen=True)
class QuantizeResult:
    path: Path
    opset: int
    profile: str
    float: dict[str, builtins.float]
    """The metrics of the float file. Empty without labels."""
    quantized: dict[str, builtins.float]
    agreement: builtins.float
    """The share of images with the float model's answer; for embeddings, the mean cosine."""
    sqnr: builtins.float
    """Of the first output against the float model's, in dB."""
    samples: int
    simulation: dict[str, builtins.float]
    """The file against the simulation, on the images held out from calibration: `max_abs_error` and `sqnr`."""
    calibration: list[Step]
    sensitivity: dict[str, builtins.float]
    """The SQNR in dB if only that layer were quantized, the most sensitive first."""
    float_layers: list[str]
    """The convolutions and linear layers that stay in float."""
    integer_operators: dict[str, int]
    float_operators: dict[str, int]
    size: dict[str, int]
    """Bytes, of the `float` and the `quantized` file."""
    latency: dict[str, builtins.float]
    """Milliseconds for one image on one thread, likewise."""
    skipped: list[str]
    task: str = DEFAULT_TASK
    """The one whose metrics these are."""


class QuantizationJob:
    def __init__(self, source: ModelSource, settings: Quantization, opset: int, device: torch.device) -> None:
        self._source, self._settings, self._opset = source, settings, opset
        pool, held_out = calibration_pool(source)
        count, seed = settings.calibration.samples, source.settings.seed
        self._images = CalibrationImages.choose(pool, count, seed, source.metadata, device)
        self._comparison = FloatComparison(source, held_out or self._images.held_out)
        self._deployed: Any = source.load_network()

    def write(self, target: Output) -> QuantizeResult:
        with tempfile.TemporaryDirectory() as scratch, target.staged() as trial:
            self._write_float(in_float := Path(scratch, "float.onnx"))
            self._float_metrics = self._comparison.set_float(in_float)
            steps = self._calibrate()
            ranking = self._rank_layers()
            verdict = self._within_budget(trial, list(ranking))
            kinds = ("float", "quantized")
            result = QuantizeResult(
                target.path,
                self._opset,
                self._settings.profile,
                self._float_metrics,
                verdict.metrics,
                verdict.fidelity.agreement,
                verdict.fidelity.sqnr,
                verdict.fidelity.samples,
                self._against_simulation(trial),
                steps,
                ranking,
                simulation_of(self._deployed).plan.float_layers,
                *operators(trial),
                dict(zip(kinds, map(size_on_disk, (in_float, trial)), strict=True)),
                dict(zip(kinds, latencies(in_float, trial), strict=True)),
                sorted(self._comparison.skipped | self._images.eval_loader.skipped),
                self._source.settings.task,
            )
            findings = {"version": FINDINGS_VERSION} | asdict(result) | {"path": trial.name}
            write_json(trial.with_suffix(FINDINGS_SUFFIX), findings)
        return result

    def _write_float(self, path: Path) -> None:
        """First, so that a network that cannot be written is refused before any calibration."""
        metadata = self._source.metadata
        try:
            if metadata.quantization is None:
                write_verified(self._deployed, metadata, path, self._opset)
            else:
                with simulation_of(self._deployed).suspended():
                    write_verified(self._deployed, metadata.quantized(None), path, self._opset)
        except CaptureError as error:
            raise BadInputError(str(error)) from error

    def _calibrate(self) -> list[Step]:
        network, metadata = self._deployed.network, self._source.metadata
        if metadata.quantization is not None:
            return []
        simulation = simulate(network, self._settings, metadata.preprocessing.shape)
        return self._images.calibrate(self._images.calibrator(network, simulation, metadata))

    def _rank_layers(self) -> dict[str, float]:
        network, images = self._deployed.network.to(self._images.device), self._images.fewer(_IMAGES_FOR_SENSITIVITY)
        batches = images.batches(images.fitting, "ranking layers")
        ranking = sensitivities(network, simulation_of(network), self._source.metadata, batches)
        network.cpu()
        return ranking

    def _within_budget(self, path: Path, ranking: list[str]) -> Verdict:
        """Leave the fewest of the most sensitive layers in float that meet the budget: by doubling, then halving."""
        budget, always = self._settings.max_drop, simulation_of(self._deployed).plan.float_layers
        verdict = self._attempt(path, always)
        if budget is None or (least := self._drop(verdict)) <= budget:
            return verdict
        failing, passing, count = 0, None, 0
        while (len(ranking) if passing is None else passing) - failing > 1:
            count = min(max(1, 2 * failing), len(ranking) - 1) if passing is None else (failing + passing) // 2
            drop = self._drop(verdict := self._attempt(path, [*always, *ranking[:count]]))
            log.info(f"With {count} of {len(ranking)} layers in float, the drop is {drop:.2%}.")
            failing, passing, least = (failing, count, least) if drop <= budget else (count, passing, min(least, drop))
        if passing is None:
            raise RunFailedError(
                f"No choice of float layers meets quantization.max_drop={budget}: the least drop was {least:.4f}. "
                f"The most sensitive are {some_of(ranking, 3)}. Use more bits, or quantization-aware training. "
                "No file was written."
            )
        return verdict if count == passing else self._attempt(path, [*always, *ranking[:passing]])

    def _attempt(self, path: Path, float_layers: list[str]) -> Verdict:
        simulation_of(self._deployed).keep_in_float(float_layers)
        settings = self._settings.model_copy(update={"keep_float": tuple(float_layers)})
        write_verified(self._deployed, self._source.metadata.quantized(settings), path, self._opset)
        return self._comparison(path)

    def _drop(self, verdict: Verdict) -> float:
        if not verdict.metrics:
            return 1 - verdict.fidelity.agreement
        metric = self._source.settings.evaluate.metric
        metric = metric if metric in verdict.metrics else next(iter(verdict.metrics))
        kind, before = metric_named(task_spec(self._source.settings.task).metrics, metric), self._float_metrics[metric]
        scale = max(abs(before), 1e-30) if kind.unit == "target" else 1
        return round(kind.sign * (before - verdict.metrics[metric]) / scale, 12)

    @torch.no_grad()
    def _against_simulation(self, path: Path) -> dict[str, float]:
        model, fidelity, worst = OnnxModel(path), Fidelity(self._source.metadata), 0.0
        images: Tensor
        for images in self._images.batches(self._images.held_out, "checking the file"):
            actual, expected = model(images)[0], self._deployed(images.cpu())[0]
            fidelity.add(*map(self._source.metadata.undeployed, (actual, expected)))
            worst = max(worst, float((actual - expected).abs().max()))
        return {"max_abs_error": worst, "sqnr": fidelity.sqnr}

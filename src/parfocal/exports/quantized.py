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
from parfocal.exports import accuracy_budget
from parfocal.exports.comparison import FloatComparison, Verdict, calibration_pool
from parfocal.exports.onnx_profile import latencies, operators, size_on_disk
from parfocal.exports.with_preprocessing import add_preprocessing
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

    def write(self, target: Output, *, with_preprocessing: bool) -> QuantizeResult:
        with tempfile.TemporaryDirectory() as scratch, target.staged() as trial:
            self._write_float(in_float := Path(scratch, "float.onnx"))
            self._float_metrics = self._comparison.set_float(in_float)
            steps = self._calibrate()
            ranking = self._rank_layers()
            verdict = self._within_budget(trial, list(ranking))
            if with_preprocessing:
                add_preprocessing(trial, self._source.metadata)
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
        always, budget = simulation_of(self._deployed).plan.float_layers, self._settings.max_drop
        if budget is not None:
            return self._within_max_drop(path, always, ranking, budget)
        if self._source.metadata.quantization is not None:
            return self._attempt(path, always)
        verdict = self._attempt(path, [*always, *self._noisy_layers(always, ranking)])
        tolerated = accuracy_budget.tolerated_drop(verdict.fidelity, has_labels=bool(verdict.metrics))
        if (drop := self._drop(verdict)) > tolerated:
            raise _refusal(
                f"The integer file falls {drop:.1%} short of the float one, and {tolerated:.1%} is allowed.", ranking
            )
        return verdict

    @torch.no_grad()
    def _noisy_layers(self, always: list[str], ranking: list[str]) -> list[str]:
        """Judged on images held out from calibration, so that the validation images choose nothing."""
        network, images = self._deployed.network.to(self._images.device), self._images
        simulation, batches = simulation_of(network), list(images.batches(images.held_out, "judging"))
        with simulation.suspended():
            in_float = [network(batch) for batch in batches]

        def is_enough(count: int) -> bool:
            simulation.keep_in_float([*always, *ranking[:count]])
            fidelity = Fidelity(self._source.metadata)
            for batch, expected in zip(batches, in_float, strict=True):
                fidelity.add(network(batch), expected)
            log.info(f"{count} of {len(ranking)} layers in float: {fidelity.sqnr:.1f} dB")
            return fidelity.sqnr >= accuracy_budget.LEAST_SQNR

        count = accuracy_budget.fewest(len(ranking), is_enough)
        network.cpu()
        if count is None:
            raise _refusal(f"No choice of float layers reaches an SQNR of {accuracy_budget.LEAST_SQNR:g} dB.", ranking)
        return ranking[:count]

    def _within_max_drop(self, path: Path, always: list[str], ranking: list[str], budget: float) -> Verdict:
        verdicts: dict[int, Verdict] = {}

        def is_enough(count: int) -> bool:
            verdicts[count] = self._attempt(path, [*always, *ranking[:count]])
            log.info(f"With {count} of {len(ranking)} layers in float, the drop is {self._drop(verdicts[count]):.2%}.")
            return self._drop(verdicts[count]) <= budget

        if (count := accuracy_budget.fewest(len(ranking), is_enough)) is None:
            least = min(map(self._drop, verdicts.values()))
            raise _refusal(f"No choice of float layers meets {budget}: the least drop was {least:.4f}.", ranking)
        return verdicts[count] if count == list(verdicts)[-1] else self._attempt(path, [*always, *ranking[:count]])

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
        kind = metric_named(task_spec(self._source.settings.task).metrics, metric)
        return accuracy_budget.drop(kind, self._float_metrics[metric], verdict.metrics[metric])

    @torch.no_grad()
    def _against_simulation(self, path: Path) -> dict[str, float]:
        model, fidelity, worst = OnnxModel(path), Fidelity(self._source.metadata), 0.0
        images: Tensor
        for images in self._images.batches(self._images.held_out, "checking the file"):
            actual, expected = model(images)[0], self._deployed(images.cpu())[0]
            fidelity.add(*map(self._source.metadata.undeployed, (actual, expected)))
            worst = max(worst, float((actual - expected).abs().max()))
        return {"max_abs_error": worst, "sqnr": fidelity.sqnr}


def _refusal(cause: str, ranking: list[str]) -> RunFailedError:
    return RunFailedError(
        f"{cause} The most sensitive layers are {some_of(ranking, 3)}. Use more bits or quantization-aware training, "
        "or allow more with quantization.max_drop. No file was written."
    )

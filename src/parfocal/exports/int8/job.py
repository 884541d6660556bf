"""From a trained model to an integer file that has been measured in its runtime."""

import builtins
import tempfile
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from parfocal.config.sections.quantization import Quantization
from parfocal.core.errors import BadInputError, RunFailedError, some_of
from parfocal.core.io.export_files import findings_file
from parfocal.core.io.files import write_json
from parfocal.core.io.outputs import Output
from parfocal.core.messages import log
from parfocal.core.metrics import Metrics, metric_named
from parfocal.exports.costs import latencies, size_on_disk
from parfocal.exports.int8 import accuracy_budget
from parfocal.exports.int8.calibration_data import calibration_pool
from parfocal.exports.int8.comparison import FloatComparison, Verdict
from parfocal.exports.targets.target import Target
from parfocal.exports.verification import Model, verify_export
from parfocal.exports.writer import CaptureError, opset_of
from parfocal.inference.evaluator import evaluator_of
from parfocal.inference.source import ModelSource
from parfocal.models.memory_format import to_channels_last
from parfocal.models.metadata import ModelMetadata
from parfocal.quantization.fidelity import Fidelity
from parfocal.quantization.ptq.calibrator import Calibrator, Step
from parfocal.quantization.ptq.sensitivity import sensitivities
from parfocal.quantization.simulation import simulate, simulation_of
from parfocal.tasks import DEFAULT_TASK, task_spec
from parfocal.training.setup.calibration_images import CalibrationImages

FINDINGS_VERSION = 1
_IMAGES_FOR_SENSITIVITY = 32


@dataclass(frozen=True)
class QuantizeResult:
    path: Path
    opset: int | None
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
    target: str = "onnxruntime"
    verified_in: str | None = "onnxruntime"
    """The runtime that ran the file, in which all this was measured."""
    metric_info: Metrics = field(default_factory=dict, repr=False)


class QuantizationJob:
    def __init__(
        self, source: ModelSource, settings: Quantization, target: Target, opset: int, device: torch.device
    ) -> None:
        self._source, self._settings, self._target, self._opset = source, settings, target, opset
        pool, others = calibration_pool(source)
        count, seed = settings.calibration.samples, source.settings.seed
        self._images = CalibrationImages.choose(pool, count, seed, source.metadata, device)
        self._comparison = FloatComparison(source, others)
        self._deployed: Any = source.load_network()
        self._calibrator: Calibrator | None = None

    def write(self, output: Output, *, with_preprocessing: bool) -> QuantizeResult:
        target, metadata = self._target, self._source.metadata
        with tempfile.TemporaryDirectory() as scratch, output.staged() as trial:
            in_float = Path(scratch, f"{trial.stem}.float{trial.suffix}")
            self._float_metrics = self._comparison.set_float(self._write_float(in_float))
            steps = self._calibrate()
            ranking = self._rank_layers()
            verdict = self._within_budget(trial, ranking)
            files = {"float": in_float, "quantized": trial}
            times = latencies([target.load(file, threads=1) for file in files.values()], metadata.preprocessing.shape)
            simulation, operators = self._against_simulation(target.load(trial)), target.operators(trial)
            target.finish(trial, self._metadata, with_preprocessing=with_preprocessing)
            result = QuantizeResult(
                output.path,
                opset_of(trial, self._opset),
                self._settings.profile,
                self._float_metrics,
                verdict.metrics,
                verdict.fidelity.agreement,
                verdict.fidelity.sqnr,
                verdict.fidelity.samples,
                simulation,
                steps,
                ranking,
                simulation_of(self._deployed).plan.float_layers,
                *operators,
                {kind: size_on_disk(file) for kind, file in files.items()},
                dict(zip(files, times, strict=True)),
                sorted(self._comparison.skipped | self._images.eval_loader.skipped),
                self._source.settings.task,
                target.name,
                target.verified_in,
                evaluator_of(self._source).metrics if self._float_metrics else {},
            )
            findings = {key: value for key, value in asdict(result).items() if key != "metric_info"}
            write_json(findings_file(trial), {"version": FINDINGS_VERSION} | findings | {"path": trial.name})
        return result

    def _write_float(self, path: Path) -> Model:
        """First, so that a network that cannot be written is refused before any calibration."""
        metadata = self._source.metadata
        try:
            with simulation_of(self._deployed).suspended() if metadata.quantization else nullcontext():
                return self._write_verified(metadata.quantized(None), path)
        except CaptureError as error:
            raise BadInputError(str(error)) from error

    def _write_verified(self, metadata: ModelMetadata, path: Path) -> Model:
        # Of channels-last weights, the exporter would spell out the strides of a pooling, index by index.
        model = self._target.write(
            self._deployed.to("cpu", memory_format=torch.contiguous_format), metadata, path, self._opset
        )
        verify_export(model, self._deployed, metadata)
        return model

    def _calibrate(self) -> list[Step]:
        network, metadata = self._deployed.network, self._source.metadata
        if metadata.quantization is not None:
            return []
        simulation = simulate(network, self._settings, metadata.preprocessing.shape, self._target.emitter.kernels)
        self._calibrator = self._images.calibrator(network, simulation, metadata)
        steps = self._images.calibrate(self._calibrator, is_final=True)
        if self._settings.max_drop is None and not accuracy_budget.is_close(self._calibrator):
            self._calibrator.refine_ranges()
        return steps

    def _rank_layers(self) -> dict[str, float]:
        network, images = self._deployed.network.to(self._images.device), self._images.fewer(_IMAGES_FOR_SENSITIVITY)
        batches = images.batches(images.fitting, "ranking layers")
        return sensitivities(network, simulation_of(network), self._source.metadata, batches)

    def _within_budget(self, path: Path, sensitivity: dict[str, float]) -> Verdict:
        plan, ranking, budget = simulation_of(self._deployed).plan, list(sensitivity), self._settings.max_drop
        always = plan.float_layers
        if budget is not None:
            return self._within_max_drop(path, always, ranking, budget)
        if self._calibrator is None:
            return self._attempt(path, always)
        order = accuracy_budget.worth_keeping(sensitivity, plan.layers.values())
        if (count := self._fewest_in_float(self._calibrator, always, order)) is None:
            raise _refusal("No choice of float layers keeps the model close enough to float.", ranking)
        verdict = self._attempt(path, [*always, *order[:count]])
        tolerated = accuracy_budget.tolerated_drop(verdict.fidelity, has_labels=bool(verdict.metrics))
        if (drop := self._drop(verdict)) > tolerated:
            raise _refusal(
                f"The integer file falls {drop:.1%} short of the float one, and {tolerated:.1%} is allowed.", ranking
            )
        return verdict

    def _fewest_in_float(self, calibrator: Calibrator, always: list[str], order: list[str]) -> int | None:
        """Judged on the calibration images, so that the validation images choose nothing."""

        def is_enough(count: int) -> bool:
            calibrator.keep_in_float([*always, *order[:count]], with_biases=False)
            return accuracy_budget.is_close(calibrator)

        return accuracy_budget.fewest(len(order), is_enough)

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
        if self._calibrator is None:
            simulation_of(self._deployed).keep_in_float(float_layers)
        else:
            to_channels_last(self._deployed.to(self._images.device))
            self._calibrator.keep_in_float(float_layers, with_biases=True)
        self._metadata = self._source.metadata.quantized(
            self._settings.model_copy(update={"keep_float": tuple(float_layers)})
        )
        return self._comparison(self._write_verified(self._metadata, path))

    def _drop(self, verdict: Verdict) -> float:
        if not verdict.metrics:
            return 1 - verdict.fidelity.agreement
        metric = self._source.settings.evaluate.metric
        metric = metric if metric in verdict.metrics else next(iter(verdict.metrics))
        kind = metric_named(task_spec(self._source.settings.task).metrics, metric)
        return accuracy_budget.drop(kind, self._float_metrics[metric], verdict.metrics[metric])

    @torch.no_grad()
    def _against_simulation(self, model: Model) -> dict[str, float]:
        fidelity, worst = Fidelity(self._source.metadata), 0.0
        for images in self._images.batches(self._images.held_out, "checking the file"):
            actual, expected = model(images.cpu())[0], self._deployed(images.cpu())[0]
            fidelity.add(*map(self._source.metadata.undeployed, (actual, expected)))
            worst = max(worst, float((actual - expected).abs().max()))
        return {"max_abs_error": worst, "sqnr": fidelity.sqnr}


def _refusal(cause: str, ranking: list[str]) -> RunFailedError:
    return RunFailedError(
        f"{cause} The most sensitive layers are {some_of(ranking, 3)}. Use more calibration images, more bits "
        "or quantization-aware training, or allow more with quantization.max_drop. No file was written."
    )

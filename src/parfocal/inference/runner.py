"""Running a found model over images."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from parfocal.config.sections.execution import Execution
from parfocal.core.errors import BadInputError
from parfocal.core.in_memory import refuse_other_processes
from parfocal.data.loader import Loader
from parfocal.distributed.process_group import ProcessGroup
from parfocal.execution.runner import BatchRunner, EvalLoader
from parfocal.inference.onnx_model import OnnxModel
from parfocal.inference.source import ModelSource
from parfocal.kernels.inference import speed_up
from parfocal.layout.precision import Precision
from parfocal.prediction.stream import fitting_batch

Forward = Callable[[Tensor], Sequence[Tensor]]


def execution_of(source: ModelSource) -> Execution:
    execution = source.settings.execution
    refuse_other_processes(
        execution.processes, [*source.settings.data.places, "" if source.is_onnx else source.metadata.network]
    )
    if not source.is_onnx:
        return execution
    if execution.device not in ("auto", "cpu"):
        raise BadInputError(
            f"An ONNX file is run on the CPU. For execution.device={execution.device}, name the run folder."
        )
    return execution.model_copy(update={"device": "cpu"})


def forward_of(source: ModelSource, device: torch.device, model: Forward | None = None) -> Forward:
    """Unless asked otherwise it computes in fp32, as exports do."""
    execution = source.settings.execution
    if model is None and source.is_onnx:
        model = OnnxModel(source.file)
    elif model is None:
        model = source.load_network().to(device)
        speed_up(model, source.metadata.preprocessing.shape, execution, device, is_constant=True)
    precision = Precision() if execution.precision == "auto" else Precision(execution.precision)

    def forward(images: Tensor) -> Sequence[Tensor]:
        with precision.autocast(device), precision.wide_norms(device):
            return model(images)

    return forward


def batch_size_of(source: ModelSource, device: torch.device) -> int:
    asked = source.settings.execution.micro_batch
    return fitting_batch(source.metadata.preprocessing, device.type) if asked == "auto" else asked


def model_runner(
    source: ModelSource, output: str, process_group: ProcessGroup, model: Forward | None = None
) -> BatchRunner:
    """A runner of one of the model's outputs."""
    device, steps, data = process_group.device, source.metadata.preprocessing, source.settings.data
    forward, place = forward_of(source, device, model), source.metadata.outputs.index(output)
    loader = Loader.for_device(data.workers, device, process_group.host_size)
    eval_loader = EvalLoader(steps, steps, loader, batch_size_of(source, device), max_unreadable=data.max_unreadable)
    return BatchRunner.of_whole(lambda images: forward(images)[place], eval_loader, process_group)

"""The last work on a run's model: scores that match its accuracy, and what tells an unknown image."""

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor, nn

from parfocal.config.recipe import Recipe
from parfocal.config.sections.execution import Execution
from parfocal.config.task_keys import reads
from parfocal.core.errors import first_line
from parfocal.core.messages import log, quiet
from parfocal.data.dataset import Dataset
from parfocal.data.splits.assignment import VAL
from parfocal.data.splits.sampling import stratified_sample
from parfocal.distributed.process_group import ProcessGroup
from parfocal.inference.evaluator import evaluator_of
from parfocal.inference.loaded_model import load_model
from parfocal.inference.source import find_model
from parfocal.kernels.inference import speed_up
from parfocal.layout.devices import find_device
from parfocal.models.heads import head_modules, scale_head
from parfocal.models.metadata import ModelMetadata
from parfocal.models.out_of_distribution import MOST_IMAGES, Familiar
from parfocal.models.weights.stored import write_weights
from parfocal.prediction.model import Model
from parfocal.training.runs.folder import RunFolder
from parfocal.training.runs.record import RunRecord


def calibrate_if_wanted(record: RunRecord, folder: RunFolder, recipe: Recipe) -> None:
    try:
        if recipe.evaluate.calibrate is not False and reads(record.task, "evaluate.calibrate"):
            calibrate(record, folder, recipe.execution)
    except Exception as error:  # such as a model that does not fit on one device
        log.warning(f"The run is unharmed, but its model is not calibrated: {first_line(error)}")


def calibrate(record: RunRecord, folder: RunFolder, execution: Execution) -> None:
    """It rewrites `model.safetensors`, so that timm and every export agree. Checkpoints stay as they were trained."""
    source = find_model(folder.path, {"execution.fast_paths": execution.fast_paths}, trust_code=True)
    metadata, seed, evaluator = source.metadata, source.settings.seed, evaluator_of(source)
    if source.settings.evaluate.calibrate is not True or metadata.temperature or not metadata.predictor(1, None):
        return
    with quiet():  # training has said it all
        splits = evaluator.data.open()
    network = source.load_network().to(device := find_device(execution.device))
    speed_up(network, metadata.preprocessing.shape, execution, device, is_constant=False)  # its head will be scaled
    model = load_model(source, ProcessGroup(device), network)
    unseen = [images for name, images in splits.val.items() if not splits.leak(VAL + name)]
    held_out, outputs, embeddings = (
        _outputs(model, stratified_sample(unseen[0], MOST_IMAGES, seed)) if unseen else _none(splits.train)
    )
    familiar = metadata.familiar
    if familiar is None:
        images, _, known = _outputs(model, stratified_sample(splits.train, MOST_IMAGES, seed))
        familiar = Familiar.of(known.numpy(), images.group_numbers())
    weights = load(folder.weights.read_bytes())  # not mapped, as Windows could then not replace the file
    temperature = evaluator.temperature(outputs, held_out, record)
    # The ranges of a quantized head belong to its weights as they are.
    folded = _folded(network, metadata, temperature) if temperature and metadata.quantization is None else {}
    changes = {
        "familiar": familiar and familiar.allowing(embeddings.numpy()),
        "temperature": temperature if folded else 1.0,
    }
    with folder.locked():
        write_weights(folder.weights, weights | folded, metadata.model_copy(update=changes))


def _outputs(model: Model, images: Dataset) -> tuple[Dataset, Tensor, Tensor]:
    """The readable images, their first output and their embeddings."""
    batches = [(one.indices, one.values[0], one.values[-1]) for one in model.stream.outputs(images, "calibrating", {})]
    if not batches:
        return _none(images)
    indices, outputs, embeddings = map(np.concatenate, zip(*batches, strict=True))
    return images.subset(indices), torch.from_numpy(outputs), torch.from_numpy(embeddings)


def _none(images: Dataset) -> tuple[Dataset, Tensor, Tensor]:
    return images.subset(np.arange(0)), torch.empty(0, 0), torch.empty(0, 0)


@torch.no_grad()
def _folded(deployed: nn.Module, metadata: ModelMetadata, temperature: float) -> dict[str, Tensor]:
    """The head's weights over the temperature. Empty if that does not divide the output, as after a cosine head."""
    network, device = deployed.get_submodule("network"), next(deployed.parameters()).device
    images = torch.randn(1, *metadata.preprocessing.shape, generator=torch.Generator().manual_seed(0)).to(device)
    wanted, heads = deployed(images)[0] / temperature, head_modules(network, len(metadata.head_names))
    scale_head(heads.values(), 1 / temperature)
    if not (deployed(images)[0] - wanted).norm() <= 1e-3 * wanted.norm():
        return {}
    return {name: one.cpu() for prefix, head in heads.items() for name, one in head.named_parameters(prefix)}

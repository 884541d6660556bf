"""A MODEL as commands name it: a run folder, its weights file, a hub model or an exported ONNX file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from parfocal.core.callables import names_code
from parfocal.core.errors import BadInputError, similar_path
from parfocal.core.files import user_path
from parfocal.core.messages import log
from parfocal.core.patterns import is_inside
from parfocal.core.seeding import borrowed_globals
from parfocal.data.preprocessing import Preprocessing
from parfocal.deploy.onnx_model import OnnxModel
from parfocal.engine.resolving import resolve_preprocessing
from parfocal.engine.run_folder import RunFolder
from parfocal.models.building import build_network, output_width
from parfocal.models.description import Description, read_description, run_weights
from parfocal.models.embedding import EMBEDDING_LAYER, UnitEmbeddings, embedding_layer
from parfocal.models.heads import Backbone, WithEmbeddings, append_module, head_modules
from parfocal.models.loading import load_weights
from parfocal.models.pretrained import hub_class_names, is_hub_name, named_weights
from parfocal.models.weight_files import is_safetensors, read_tensors
from parfocal.quant.simulation import simulate
from parfocal.recipe.draft import Draft, Overrides
from parfocal.recipe.loading import is_run, refuse_untrusted
from parfocal.recipe.parsing import read_document
from parfocal.recipe.schema import Recipe

_INHERITED_SECTIONS = ("seed", "data", "evaluate", "recognize", "dino")
_KEYS_IN_USE = (
    "task",
    *_INHERITED_SECTIONS,
    "execution.device",
    "execution.processes",
    "execution.precision",
    "execution.micro_batch",
)


@dataclass(frozen=True)
class ModelSource:
    """A model that has been found and checked, but not yet loaded."""

    name: str
    file: Path
    description: Description
    settings: Recipe
    """The run's data and evaluation settings under the user's overrides. Its `execution` was another machine's."""
    other_class_names: Sequence[tuple[str, ...]] = ()
    run: RunFolder | None = None
    given: Sequence[str] = ()
    """The keys that the user has overridden."""

    @property
    def is_onnx(self) -> bool:
        return self.file.suffix.lower() == ".onnx"

    @property
    def flip_test(self) -> bool:
        asked, recognition = self.settings.recognize.verification.flip_test, self.description.recognition
        return bool(recognition and recognition.flip_test) if asked == "auto" else asked

    def export_path(self, asked: str | os.PathLike[str] | None, suffix: str) -> Path:
        """By default beside the weights, or for a hub model in the working folder."""
        if self.is_onnx:
            raise BadInputError(f"{self.name} is an export already. Name the run folder that it came from.")
        if asked is not None:
            return user_path(asked)
        return Path(self.name.rpartition("/")[2] + suffix) if is_hub_name(self.name) else self.file.with_suffix(suffix)

    def load_network(self) -> nn.Module:
        """In evaluation mode, from images to the description's `outputs`."""
        described, shape = self.description, self.description.preprocessing.shape
        classes = len(described.classes)
        args = {key: value for key, value in described.network_args.items() if key != "in_chans"}
        if "img_size" in args:
            args["img_size"] = shape[1] if shape[1] == shape[2] else list(shape[1:])
        with borrowed_globals(0):
            network = build_network(described.network, args, classes, shape)
            if (recognition := described.recognition) and recognition.embedding_layer:
                width = output_width(network, described.network, shape)
                append_module(network, EMBEDDING_LAYER, embedding_layer(width, recognition.embedding_size))
            if described.quantization is not None:
                simulate(network, described.quantization, shape)
        if not load_weights(
            network, read_tensors(self.file), head_modules(network, classes), self.name, keep_head=True
        ):
            raise BadInputError(f"{self.name} has no weights for its head of {classes} classes.")
        output_width(network, described.network, shape, classes)
        if classes:
            return WithEmbeddings(network, classes).eval()
        return (UnitEmbeddings(network) if recognition else Backbone(network)).eval()


def find_model(
    model: str | os.PathLike[str], overrides: Overrides = (), *, trust_code: bool = False, also_used: Sequence[str] = ()
) -> ModelSource:
    """`also_used` are the keys that the caller reads beside the usual ones."""
    name, draft = os.fspath(model), Draft()
    other_names: Sequence[tuple[str, ...]] = ()
    run = None
    if is_hub_name(name):
        file, description, other_names = _from_hub(name)
    else:
        path = user_path(name)
        file, description = _from_disk(path)
        if is_run(path):
            run = RunFolder(path)
            stored = read_document(run.recipe).tree
            draft.merge({key: stored[key] for key in ("version", *_INHERITED_SECTIONS) if key in stored}, path, {})
    # Preprocessing comes from the model itself, and the loader's size from this machine.
    own = description.preprocessing.as_recipe_keys()
    draft.merge({"task": description.task, "data": {"multi_label": description.multi_label}}, Path.cwd(), {})
    draft.merge({"data": dict.fromkeys([*own, "workers"], "auto")}, Path.cwd(), {})
    keys = [".".join(key) for key in draft.override(overrides)]
    settings = draft.validated()
    for key in keys:
        if not any(is_inside(key, used) or is_inside(used, key) for used in (*_KEYS_IN_USE, *also_used)):
            log.warning(f"{key} has no effect on a model that is already trained.")
    settings = settings.changed(data=resolve_preprocessing(settings.data, own, {}))
    preprocessing = Preprocessing.from_recipe(settings.data)
    if preprocessing.as_recipe_keys() | {"crop_fraction": settings.data.crop_fraction} == own:
        preprocessing = description.preprocessing
    source = ModelSource(
        name, file, description.model_copy(update={"preprocessing": preprocessing}), settings, other_names, run, keys
    )
    if source.is_onnx and preprocessing.shape != description.preprocessing.shape:
        raise BadInputError(
            f"{name} takes only images of {description.preprocessing.shape}. Export the run at the new size."
        )
    if not source.is_onnx and names_code(description.network):
        refuse_untrusted(description.network, "model.name", Path(name), trust_code)
    return source


def _from_disk(path: Path) -> tuple[Path, Description]:
    if not path.exists():
        raise BadInputError(
            f"{path} does not exist.{similar_path(path)} "
            "A model is a run folder, an exported .onnx file, or hf-hub:OWNER/NAME."
        )
    file = run_weights(path) if path.is_dir() else path
    if file.suffix.lower() == ".onnx":
        return file, OnnxModel(file).description
    if not is_safetensors(file) or (description := read_description(file)) is None:
        raise BadInputError(
            f"{file} is not a model that Parfocal can run. Name a run folder or an exported .onnx file."
        )
    return file, description


def _from_hub(name: str) -> tuple[Path, Description, Sequence[tuple[str, ...]]]:
    weights = named_weights(name)
    data: Any = Recipe().changed(data=weights.data).data
    classes, *other_names = hub_class_names(weights.config)
    description = Description(
        task="classify" if classes else "dino",
        classes=classes,
        preprocessing=Preprocessing.from_recipe(data),
        network=str(weights.network),
        network_args=weights.network_args,
    )
    return weights.fetch(), description, other_names

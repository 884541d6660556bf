"""A checkpoint that MMPretrain has trained, with its config, as weights that say what they are."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parfocal.config.draft import Overrides
from parfocal.config.recipe import Recipe
from parfocal.config.sections.data import Data
from parfocal.core.errors import BadInputError
from parfocal.core.io.cache import built_once, state_of
from parfocal.core.messages import log
from parfocal.core.seeding import borrowed_globals
from parfocal.data.readers.folders import subfolders
from parfocal.data.readers.named_classes import class_names
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.importers.dialects import find_foreign
from parfocal.importers.importer import import_recipe, sorted_overrides, values_of
from parfocal.models.building import build_network
from parfocal.models.heads import head_modules
from parfocal.models.metadata import RUN_WEIGHTS
from parfocal.models.weights.files import read_stored
from parfocal.models.weights.state_dict import load_weights
from parfocal.models.weights.stored import write_weights
from parfocal.tasks import task_spec
from parfocal.training.setup.defaults import resolve_network

SUFFIXES = (".py", ".pth")
_WEIGHTS = "model.pretrained"
_NOT_THE_MODEL = (
    *("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler", "default_hooks", "custom_hooks"),
    *("model.train_cfg", "model.head.loss", "model.loss", "val_dataloader.dataset.type", "data.train", "runner"),
    *("optimizer", "optimizer_config", "lr_config"),
)
_OF_THE_DATA = {"train", "val", "root", "val_root", "discover", "table", "folder_order"}


@dataclass(frozen=True)
class TrainedElsewhere:
    checkpoint: Path
    weights: Path
    """In the cache."""
    data: dict[str, Any]
    overrides: dict[str, Any]
    """Those of the user that were not for the conversion."""


def import_checkpoint(path: Path, overrides: Overrides) -> TrainedElsewhere:
    """`path` is a checkpoint, which holds its config, or a config whose checkpoint is in `model.pretrained`."""
    _, options, native = sorted_overrides(overrides)
    given = values_of(native)
    own = {key: given.pop(key) for key in list(given) if key.startswith("model.")}
    own |= {key: given[key] for key in given.keys() & {"data.train", "data.val"}}  # the config's roots go with its data
    own |= {f"import.{key}": value for key, value in options.items()} | {
        "import.skip": [*_NOT_THE_MODEL, *options["skip"]]
    }
    with tempfile.TemporaryDirectory() as scratch:
        if path.suffix == ".pth":
            own[_WEIGHTS], config = str(path.absolute()), Path(scratch, f"{path.stem}.py")
            about = _about(read_stored(path))
            if not isinstance(text := about.get("cfg", about.get("config")), str):
                raise BadInputError(f"{path} holds no config. Name its config as the model, and add {_WEIGHTS}={path}")
            config.write_text(text, encoding="utf-8")
        elif _WEIGHTS not in own:
            raise BadInputError(f"{path} is a config, and has no weights. Add {_WEIGHTS}=CHECKPOINT.pth")
        foreign = find_foreign(config if path.suffix == ".pth" else path)
        assert foreign is not None
        imported = import_recipe(foreign, own)
    if not imported.is_same_network or imported.recipe.data.mean == "auto":
        raise BadInputError(
            f"{imported.recipe.model.name} is not known to compute what MMPretrain does from {own[_WEIGHTS]}."
        )
    for note in imported.notes:
        if note.status == "approximated" and note.key.startswith(("val_dataloader", "data.val", "model.backbone")):
            log.info(f"{note.key}: {note.reason}")
    return _converted(imported.recipe, Path(own[_WEIGHTS]), given)


def _converted(recipe: Recipe, checkpoint: Path, overrides: dict[str, Any]) -> TrainedElsewhere:
    recipe = resolve_network(recipe.changed(model={"pretrained": False}), trust_code=True, download=False)[0]
    classes, data = _classes(checkpoint, recipe.data), recipe.data
    metadata = task_spec(recipe.task).metadata(
        classes=classes,
        activation="sigmoid" if data.multi_label is True else "softmax",
        multi_label=data.multi_label is True,
        preprocessing=Preprocessing.from_recipe(data),
        network=recipe.model.name,
        network_args=recipe.model.args,
    )

    def fill(folder: Path) -> None:
        with borrowed_globals(0):
            network = build_network(metadata.network, metadata.network_args, len(classes), metadata.preprocessing.shape)
        if not load_weights(network, checkpoint, head_modules(network, len(classes)), checkpoint, keep_head=True):
            raise BadInputError(f"{checkpoint} has no head for the {len(classes)} classes of its config.")
        write_weights(folder / RUN_WEIGHTS, network.state_dict(), metadata)

    folder = built_once("mmpretrain", (checkpoint.resolve(), metadata.model_dump_json()), state_of([checkpoint]), fill)
    kept = data.model_dump(include=_OF_THE_DATA) | {"classes": list(classes) if data.classes or data.root else None}
    return TrainedElsewhere(checkpoint, folder / RUN_WEIGHTS, kept, overrides)


def _classes(checkpoint: Path, data: Data) -> tuple[str, ...]:
    """In the order of the head's outputs: as the checkpoint names them, or the config, or the folders."""
    about = _about(stored := read_stored(checkpoint))
    matrices = [one for one in stored.get("state_dict", stored).values() if getattr(one, "ndim", 0) == 2]
    count, folders, written = len(matrices[-1]) if matrices else 0, list[str](), tuple[str, ...]()
    with suppress(BadInputError):
        folders = (
            sorted(subfolders(Path(data.train)))
            if data.train and not data.discover and Path(data.train).is_dir()
            else []
        )
        written = class_names(data)
    saved = (about.get("dataset_meta") or {}).get("classes") or about.get("CLASSES") or ()
    names: Sequence[object] = next((one for one in (saved, written, folders) if len(one) == count), range(count))
    if sorted(map(str, names)) == folders != list(names):
        log.warning(
            "The classes are named in another order than MMPretrain gave their folders, so that order is taken."
        )
        names = folders
    return tuple(map(str, names))


def _about(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    about = stored.get("meta")
    return about if isinstance(about, Mapping) else {}

"""Where pretrained weights come from, and what is known of them before they are fetched."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.models import PretrainedCfg

from parfocal.core.callables import names_code
from parfocal.core.errors import BadInputError, similar_path
from parfocal.core.in_memory import is_in_memory, kept
from parfocal.models.building import timm_config
from parfocal.models.metadata import ModelMetadata
from parfocal.models.weights.files import INDEX, download_from_hub, download_url, is_safetensors, read_checkpoint
from parfocal.models.weights.stored import read_metadata, run_weights
from parfocal.models.weights.torchvision_layout import are_torchvisions, torchvision_settings
from parfocal.models.weights.transformers_layout import preprocessing_keys, timm_counterpart

_HUB = re.compile(r"hf[-_]hub:(.*)")
_HUB_FILES = tuple(name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", INDEX))

_Fetch = Callable[[Sequence[str]], Path]
"""Gives the first of these files that a model has."""


@dataclass(frozen=True)
class Pretrained:
    origin: str | bool
    """How a resolved recipe names these weights."""
    fetch: Callable[[], Path]
    is_local: bool = False
    network: str | None = None
    """The network that they belong to, where they say so."""
    network_args: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    """The keys of `data` that they were trained with."""
    classes: tuple[str, ...] | None = None
    """The classes of their head, if it is a run's."""
    metadata: ModelMetadata | None = None
    """If they are a run's."""
    config: dict[str, Any] = field(default_factory=dict)
    """timm's record of them, if they are a hub's."""

    @property
    def trained_size(self) -> tuple[int, int] | None:
        """Height and width, where they say so."""
        size = self.data.get("size")
        return None if size is None else (size, size) if isinstance(size, int) else (size[0], size[1])

    def in_network(self, name: str, *, download: bool) -> "Pretrained":
        """With what this network needs to compute as theirs did, if the names in a plain file tell."""
        is_plain = self.network is None and not self.config and not names_code(name)
        if not (is_plain and (download or self.is_local) and are_torchvisions(read_checkpoint(self.fetch()).tensors)):
            return self
        args, data = torchvision_settings(name.partition(".")[0])
        return replace(self, network=name, network_args=args, data=data)

    def names_classes(self, classes: tuple[str, ...]) -> bool:
        """Whether their head is said to have these classes. The numbers of a hub model's outputs say nothing."""
        return classes == self.classes or classes in self._hub_namings[:-1]

    def may_have_classes(self, classes: tuple[str, ...]) -> bool:
        """Whether only trying their head can tell."""
        is_open = classes == self._hub_namings[-1] if self._hub_namings else self.classes is None
        return is_open and not self.names_classes(classes)

    @property
    def _hub_namings(self) -> list[tuple[str, ...]]:
        return [] if self.config.get("num_classes") is None else hub_class_names(self.config)


def is_hub_name(text: str) -> bool:
    return _HUB.fullmatch(text) is not None


def input_config(name: str) -> PretrainedCfg | None:
    """timm's record of the model, which a network that was handed over as an object may carry with it."""
    if is_in_memory(name) and (config := getattr(kept(name).module, "pretrained_cfg", None)):
        return _known_fields(config)
    return timm_config(name)


def data_defaults(config: PretrainedCfg | None) -> dict[str, Any]:
    """The keys of `data` that a timm model asks for. A user's callable gets timm's usual ones."""
    config = config or PretrainedCfg()
    channels, height, width = config.input_size
    return {
        "size": height if height == width else [height, width],
        "channels": channels,
        "channel_order": "rgb",
        "mean": list(config.mean),
        "std": list(config.std),
        "interpolation": config.interpolation,
        "resize": {"squash": "squash", "border": "pad"}.get(config.crop_mode, "shortest"),
        "crop_fraction": min(1.0, config.crop_pct),
    }


def own_weights(name: str) -> Pretrained | None:
    """The weights that timm lists for this model, if any."""
    config = timm_config(name)
    if config is None or not (config.hf_hub_id or config.url):
        return None
    known = Pretrained(
        True, partial(download_url, str(config.url)), data=data_defaults(config), config=config.to_dict()
    )
    if not config.hf_hub_id:
        return known
    named = config.hf_hub_filename
    files = (*_safetensors_twin(named), named) if named else _HUB_FILES
    is_timms = config.hf_hub_id.startswith("timm/") and not named
    fetch = partial(download_from_hub, config.hf_hub_id, files)
    return replace(known, origin=f"hf-hub:{config.hf_hub_id}" if is_timms else True, fetch=fetch)


def named_weights(where: str) -> Pretrained:
    """Weights named as a hub model, a URL, a file, or the folder of a run or a hub model."""
    if hub := _HUB.fullmatch(where):
        return _from_hub(hub[1])
    if re.match(r"https?://", where):
        return Pretrained(where, partial(download_url, where))
    path = Path(where)
    if not path.exists():
        raise BadInputError(
            f"model.pretrained: {where} does not exist.{similar_path(path)} "
            "Give a weights file, a run folder, a URL, or hf-hub:OWNER/NAME."
        )
    file = _in_folder(path, _HUB_FILES) if path.is_dir() else path
    weights = Pretrained(where, lambda: file, is_local=True)
    if not is_safetensors(file) or (metadata := read_metadata(file)) is None:
        if path.is_dir():
            with suppress(BadInputError):  # without a config that Parfocal knows, they are a plain file
                return replace(_from_config(where, partial(_in_folder, path)), is_local=True)
        return weights
    return replace(
        weights,
        network=metadata.network,
        network_args=metadata.network_args,
        data=metadata.preprocessing.as_recipe_keys(),
        classes=metadata.classes,
        metadata=metadata,
    )


def hub_class_names(config: dict[str, Any]) -> list[tuple[str, ...]]:
    """The ways to name a hub model's classes: first for people, then as data sets name their folders."""
    numbers = tuple(str(label) for label in range(config["num_classes"]))
    namings = [numbers]
    if numbers and (subset := infer_imagenet_subset(config)) is not None:
        info = ImageNetInfo(subset)
        namings[:0] = [tuple(map(info.index_to_description, range(len(numbers)))), tuple(info.label_names())]
    if (names := config.get("label_names")) and len(names) == len(numbers):
        namings.insert(0, tuple(map(str, names.values() if isinstance(names, dict) else names)))
    return namings


def _from_hub(repository: str) -> Pretrained:
    owner, _, name = repository.partition("/")
    if owner == "timm" and name in timm.list_pretrained() and (own := own_weights(name)) and own.origin is not True:
        return replace(own, network=name.partition(".")[0])
    return _from_config(f"hf-hub:{repository}", partial(download_from_hub, repository))


def _in_folder(folder: Path, names: Sequence[str]) -> Path:
    if found := next((folder / name for name in names if (folder / name).is_file()), None):
        return found
    if names == _HUB_FILES:
        return run_weights(folder)  # which says what is missing
    raise BadInputError(f"{folder} has no {' or '.join(names)}.")


def _from_config(origin: str, fetch: _Fetch) -> Pretrained:
    try:
        stored = _json(fetch, "config.json")
        if "architecture" not in stored and "model_type" in stored:
            return _from_transformers(origin, fetch, stored)
        architecture = stored["architecture"]
    except (KeyError, ValueError) as error:
        raise BadInputError(f"{origin} is not a timm model: its config.json names no architecture.") from error
    config = PretrainedCfg().to_dict() | stored.get("pretrained_cfg", stored)
    config |= {key: stored[key] for key in ("num_classes", "label_names") if key in stored}
    if not timm.is_model(architecture):  # also keeps a hub from naming code to import
        raise BadInputError(f"{origin} is a {architecture!r}, which the installed timm does not have.")
    return Pretrained(
        origin,
        partial(fetch, _HUB_FILES),
        network=architecture,
        network_args={key: value for key, value in (stored.get("model_args") or {}).items() if key != "num_classes"},
        data=data_defaults(_known_fields(config)),
        config=config,
    )


def _from_transformers(origin: str, fetch: _Fetch, stored: dict[str, Any]) -> Pretrained:
    network, args = timm_counterpart(stored, origin)
    data = data_defaults(None) | preprocessing_keys(_json(fetch, "preprocessor_config.json"))
    has_head = any("Classification" in name for name in stored.get("architectures", ()))
    labels = stored.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}  # a default is not written down
    names = [labels[str(label)] for label in range(len(labels))] if has_head else []
    config = {"num_classes": len(names), "label_names": names}
    return Pretrained(origin, partial(fetch, _HUB_FILES), network=network, network_args=args, data=data, config=config)


def _known_fields(config: dict[str, Any]) -> PretrainedCfg:
    return PretrainedCfg(**{key: value for key, value in config.items() if hasattr(PretrainedCfg(), key)})


def _json(fetch: _Fetch, filename: str) -> Any:
    return json.loads(fetch([filename]).read_text(encoding="utf-8"))


def _safetensors_twin(filename: str) -> list[str]:
    if not filename.endswith(".bin"):
        return []
    return [filename.replace("pytorch_model", "model").removesuffix(".bin") + ".safetensors"]

"""Fetching and reading files of weights. No pickled code is ever run."""

import argparse
import hashlib
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
from safetensors.torch import load_file
from torch import Tensor

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.pickles import ArraysOnly
from parfocal.models.weights.foreign_layouts import from_paddle

_CONTAINERS = ("state_dict", "model", "model_state_dict", "model_state", "net")
_ASKED = re.compile(r"(?:GLOBAL|asks to import) ([\w.]+)")
_BOOKKEEPING = ("mmengine.", "mmcv.", "mmpretrain.", "numpy.", "builtins.getattr")
_MOST_STAND_INS = 30
_WRAPPER_NAMES = re.compile(r"^(module\.|_orig_mod\.)+")
_OTHERWISE = "Check the name and the connection, name a local file in model.pretrained, or set model.pretrained=false."


def download_from_hub(repository: str, filenames: Sequence[str]) -> Path:
    """The first of these files that `OWNER/NAME[@REVISION]` has, from the cache if it is there."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    name, _, revision = repository.partition("@")
    for filename in filenames:
        try:
            return Path(hf_hub_download(name, filename, revision=revision or None))
        except Exception as error:
            if isinstance(error, LocalEntryNotFoundError) or not isinstance(error, EntryNotFoundError):
                raise BadInputError(
                    f"Cannot download the weights hf-hub:{repository} ({first_line(error)}). {_OTHERWISE}"
                ) from error
    raise BadInputError(f"hf-hub:{repository} has no {' or '.join(filenames)}. {_OTHERWISE}")


def download_url(url: str) -> Path:
    # Named by the whole address: many weight files are called model.pth.
    name = f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{Path(urlparse(url).path).name}"
    path = Path(torch.hub.get_dir()) / "checkpoints" / name
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), progress=False)
            read_tensors(path)
        except Exception as error:
            path.unlink(missing_ok=True)  # an error page must not stay in the cache
            raise BadInputError(f"Cannot download the weights {url} ({first_line(error)}). {_OTHERWISE}") from error
    return path


def is_safetensors(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return path.suffix == ".safetensors" or file.read(10)[8:] == b'{"'
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}.") from error


def read_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it. A training checkpoint is opened to its network."""
    stored = _load(path)
    inner = next((stored[key] for key in _CONTAINERS if isinstance(stored.get(key), Mapping)), stored)
    plain = {_WRAPPER_NAMES.sub("", name): tensor for name, tensor in _flattened(inner)}
    if not prefix:
        return plain
    start = prefix.rstrip(".") + "."
    for tensors in (plain, dict(_flattened(inner)), dict(_flattened(stored))):
        if found := {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}:
            return {_WRAPPER_NAMES.sub("", name): tensor for name, tensor in found.items()}
    starts = ", ".join(list(dict.fromkeys(name.partition(".")[0] for name in plain))[:10])
    raise BadInputError(f"model.prefix: no weights in {path} start with {start!r}. They start with: {starts}.")


def _load(path: Path) -> Mapping[str, Any]:
    try:
        if is_safetensors(path):
            return load_file(path)
        if path.suffix == ".pdparams":
            with path.open("rb") as file:
                return from_paddle(ArraysOnly(file, encoding="latin1").load())
        stored = _load_past_bookkeeping(path)
    except BadInputError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (asked := _ASKED.search(str(error))):
            raise BadInputError(
                f"{path} asks to import {asked[1]}, and Parfocal never runs pickled code. "
                "Where you trust the file, save just its state_dict() and use that."
            ) from error
        raise BadInputError(f"{path} is damaged, or not a safetensors or PyTorch file of weights.") from error
    if not isinstance(stored, Mapping):
        raise BadInputError(f"{path} holds a {type(stored).__name__}, not named weights.")
    return stored


class _Inert:
    """Stands in for a checkpoint's logs and settings, and does nothing."""

    def __init__(self, *_: object, **__: object) -> None:
        return

    def __setstate__(self, _: object) -> None:
        return


def _load_past_bookkeeping(path: Path) -> Any:
    allowed: dict[str, Any] = {"argparse.Namespace": argparse.Namespace}  # timm's checkpoints hold their flags
    while True:
        try:
            with torch.serialization.safe_globals([(stand_in, name) for name, stand_in in allowed.items()]):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            asked = _ASKED.search(str(error))
            name = asked and (asked[1] if "." in asked[1] else f"builtins.{asked[1]}")
            if not name or name in allowed or not name.startswith(_BOOKKEEPING) or len(allowed) > _MOST_STAND_INS:
                raise
            allowed[name] = type("Inert", (_Inert,), {})


def _flattened(stored: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in stored.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{name}", value
        elif isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")

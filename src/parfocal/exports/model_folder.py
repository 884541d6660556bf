"""A model as a folder to share: its weights, an ONNX file, timm's `config.json`, and a card."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from parfocal.config.loader import is_run
from parfocal.core.callables import names_code
from parfocal.core.errors import BadInputError, RunFailedError, first_line
from parfocal.core.io.export_files import CARD, CONFIG, ONNX, beside_export
from parfocal.core.io.outputs import Output
from parfocal.core.io.provenance import has_mark
from parfocal.core.messages import log
from parfocal.core.seeding import borrowed_globals
from parfocal.exports.model_card import model_card
from parfocal.exports.verification import verify_export
from parfocal.exports.writer import write_verified
from parfocal.inference.source import ModelSource
from parfocal.models.adapters import ADAPTERS
from parfocal.models.building import timm_config
from parfocal.models.metadata import RUN_WEIGHTS, ModelMetadata
from parfocal.models.weights.stored import write_weights


def folder_target(folder: Path, source: ModelSource, *, overwrite: bool) -> Output:
    if folder.is_file():
        raise BadInputError(f"{folder} is a file. Name a folder, or a file that ends in .onnx or .pt2.")
    if is_run(folder):
        raise BadInputError(f"The export would overwrite {RUN_WEIGHTS} of the run {folder}. Name another folder.")
    # In any other folder, a README.md is no model card.
    is_export = has_mark(folder / CARD) or has_mark(folder / RUN_WEIGHTS)
    companions = [RUN_WEIGHTS, *[CARD] * (not is_export), *[CONFIG] * (not _obstacle_for_timm(source.metadata))]
    leftovers = [CONFIG, *beside_export(folder / ONNX)]
    return Output(folder / ONNX, "the export", overwrite, [source.file], companions, leftovers, [CARD] * is_export)


def export_folder(source: ModelSource, target: Output, opset: int) -> float:
    """Write and verify the files, and return the largest error."""
    network, metadata = source.load_network(), source.metadata
    if obstacle := _obstacle_for_timm(metadata):
        log.warning(f"timm cannot load this folder, as {obstacle}. Parfocal can, and the ONNX file works alone.")
    with target.staged() as trial:
        error = write_verified(network, metadata, trial, opset)
        if not obstacle:
            metadata = metadata.for_timm(network.get_submodule("network"))
            network = metadata.deployed(network.get_submodule("network")).eval()
        if not obstacle and _takes_bgr(metadata):
            metadata = _turn_to_rgb(network, metadata)
        write_weights(trial.with_name(RUN_WEIGHTS), network.get_submodule("network").state_dict(), metadata)
        if not obstacle:
            trial.with_name(CONFIG).write_text(json.dumps(_timm_config(metadata), indent=2) + "\n")
            error = max(error, _verify_in_timm(trial.parent, network, metadata))
        card = model_card(source, target.path.parent.resolve().name, for_timm=not obstacle)
        trial.with_name(CARD).write_text(card, encoding="utf-8")
    return error


def _obstacle_for_timm(metadata: ModelMetadata) -> str | None:
    if names_code(metadata.network):
        return "the network is your own"
    if metadata.quantization is not None:
        return "the model is quantized"
    if own := metadata.obstacle_for_timm():
        return own
    if _takes_bgr(metadata) and not _first_convolutions(metadata):
        return "the model takes BGR, and timm's transforms give RGB"
    changed = [key for key in metadata.network_args if key in ADAPTERS]
    return f"model.args.{changed[0]} is not timm's" if changed else None


def _takes_bgr(metadata: ModelMetadata) -> bool:
    return metadata.preprocessing.channel_order == "bgr" and metadata.preprocessing.channels == 3


def _first_convolutions(metadata: ModelMetadata) -> Sequence[str]:
    own = timm_config(metadata.network)
    names = (own and own.first_conv) or ()
    return [names] if isinstance(names, str) else names


@torch.no_grad()
def _turn_to_rgb(network: nn.Module, metadata: ModelMetadata) -> ModelMetadata:
    """In place, as timm's transforms give RGB. It is the same function of an image."""
    before = copy.deepcopy(network)
    for name in _first_convolutions(metadata):
        weight = network.get_parameter(f"network.{name}.weight")
        weight.copy_(weight.flip(1))
    verify_export(lambda images: network(images.flip(1)), before, metadata)
    steps = metadata.preprocessing
    steps = steps.model_copy(update={"channel_order": "rgb", "mean": steps.mean[::-1], "std": steps.std[::-1]})
    return metadata.model_copy(update={"preprocessing": steps})


def _timm_config(metadata: ModelMetadata) -> dict[str, Any]:
    steps, own = metadata.preprocessing, timm_config(metadata.network)
    assert own is not None
    args: dict[str, Any] = {**metadata.network_args, "in_chans": steps.channels}
    if own.fixed_input_size or "img_size" in args:
        args["img_size"] = list(steps.size)
    return {
        "architecture": metadata.network.partition(".")[0],
        "num_classes": len(metadata.head_names),
        "label_names": metadata.head_names,
        "model_args": args,
        "pretrained_cfg": {
            "input_size": steps.shape,
            "fixed_input_size": own.fixed_input_size,
            "interpolation": steps.interpolation,
            "crop_pct": steps.as_recipe_keys()["crop_fraction"],
            "crop_mode": {"shortest": "center", "squash": "squash", "pad": "border"}[steps.resize],
            "mean": steps.mean,
            "std": steps.std,
            "num_classes": len(metadata.head_names),
            "first_conv": own.first_conv,
            "classifier": own.classifier,
        },
    }


def _verify_in_timm(folder: Path, network: nn.Module, metadata: ModelMetadata) -> float:
    try:
        with borrowed_globals(0):
            loaded = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    except Exception as error:
        raise RunFailedError(f"timm cannot load the folder, so it was not written: {first_line(error)}") from error
    # Whatever ends ours, such as scaling to unit length, must end timm's too.
    twin = metadata.deployed(loaded).eval()
    return verify_export(twin, network, metadata)

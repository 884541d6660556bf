"""Reading Jacinto's settings: from its script's flags, or from a mapping."""

import re
import shlex
from pathlib import Path
from typing import Any

from parfocal.core.errors import BadInputError
from parfocal.core.io.files import read_text
from parfocal.importers.expressions import literal

TELLTALE_KEYS = {
    "model_name",
    "model_config",
    "dataset_name",
    "data_path",
    "phase",
    "quantize",
    "img_crop",
    "img_resize",
    "warmup_epochs",
    "warmup_factor",
    "iter_size",
    "total_batch_size",
    "rand_scale",
    "scheduler",
    "milestones",
    "save_onnx",
    "bitwidth_weights",
    "bitwidth_activations",
    "per_channel_q",
    "opset_version",
    "epoch_size",
    "stop_epoch",
    "save_path",
}
FLAG_SUFFIXES = ("", ".txt", ".sh", ".args", ".flags", ".cfg")
_COMMAND = re.compile(r"^[ \t]*(?:--\w|(?:\S+=\S+ +)*python\S* .*\.py\b)", re.MULTILINE)


def holds_flags(path: Path) -> bool:
    is_small = path.suffix.lower() in FLAG_SUFFIXES and path.stat().st_size < 1 << 16
    return is_small and b"\0\0" not in path.read_bytes() and _COMMAND.search(read_text(path)) is not None


def read_flags(path: Path) -> dict[str, Any]:
    """`--key value`, `--key=value` or `--key a b`, on any number of lines, after the script's name if you like."""
    text = read_text(path).replace("\\\n", " ")
    if len(re.findall(r"^[^#\n]*python\S* .*\.py\b", text, re.MULTILINE)) > 1:
        raise BadInputError(f"{path} holds several commands. Put the flags of one into a file of their own.")
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            words = shlex.split(line, comments=True)
        except ValueError as error:
            raise BadInputError(f"{path}:{number}: {str(error).lower()}.") from error
        for word in words:
            if word.startswith("--"):
                key, is_joined, value = word[2:].partition("=")
                found[key.replace("-", "_")] = values = [value] if is_joined else []
            else:
                values.append(word)
    words_for = {"true": True, "false": False, "none": None}
    typed = {key: [words_for.get(word.lower(), literal(word)) for word in words] for key, words in found.items()}
    return {key: items[0] if len(items) == 1 else items or True for key, items in typed.items()}


def flattened(tree: dict[str, Any]) -> dict[str, Any]:
    """With the model's settings under their own names, however they were written."""
    nested = tree.pop("model_config", None) or {}
    return {re.sub(r"^(args\.)?(model_config\.)?", "", key): literal(value) for key, value in (tree | nested).items()}

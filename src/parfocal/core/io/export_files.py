"""The names of the files that go with an export."""

from pathlib import Path

FINDINGS_SUFFIX = ".quantization.json"
CARD, CONFIG, ONNX = "README.md", "config.json", "model.onnx"
"""With the weights, the files of a model folder."""
CARD_MARK = "<!-- Written by parfocal export -->"


def findings_file(export: Path) -> Path:
    """What `quantize` measured."""
    return export.with_name((export.stem if export.suffix.lower() == ".onnx" else export.name) + FINDINGS_SUFFIX)


def weights_of(export: Path) -> Path:
    """Those of an OpenVINO model, and of an ONNX file above 2 GB."""
    return export.with_suffix(".bin") if export.suffix.lower() == ".xml" else export.with_name(f"{export.name}.data")


def page_of(export: Path) -> Path:
    """The example for the web."""
    return export.with_name(f"{export.name}.html")


def beside_export(export: Path) -> list[str]:
    return [file(export).name for file in (weights_of, findings_file, page_of)]

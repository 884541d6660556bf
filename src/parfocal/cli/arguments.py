"""The arguments that several commands take."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="A folder, archive or table of images; a recipe, which is a file of settings; or an earlier run.",
    ),
]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="The folder that `train` wrote, an .onnx file, or hf-hub:OWNER/NAME.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as train.epochs=5."),
]
Images = Annotated[
    list[str], typer.Argument(metavar="IMAGE_OR_FOLDER... [KEY=VALUE]...", help="Images, or folders of them.")
]
RunOutput = Annotated[
    Path | None, typer.Option("-o", "--output", metavar="RUN", help="The folder to write. Default: one in runs/.")
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="The folder that `train` wrote, or hf-hub:OWNER/NAME.")]
Opset = Annotated[
    int | None, typer.Option("--opset", metavar="N", help="The version of ONNX's operators. Default: 18.")
]
Target = Annotated[
    str | None,
    typer.Option("--target", metavar="RUNTIME", help="onnxruntime (the default), openvino, web, litert or tensorrt."),
]
WithPreprocessing = Annotated[
    bool, typer.Option("--with-preprocessing", help="The file takes raw pixels of any size, and gives scores.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Also replace files that Parfocal did not write, or that were changed.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Import the Python code that a run folder names.")]


def paths_and_overrides(arguments: list[str]) -> tuple[list[str], list[str]]:
    """A file with an equals sign in its name is still a file."""
    overrides = [text for text in arguments if re.match(r"[A-Za-z_][\w.-]*=", text) and not os.path.lexists(text)]
    taken = set(overrides)
    return [text for text in arguments if text not in taken], overrides

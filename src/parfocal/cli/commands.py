"""The commands and their arguments. Nothing heavy is imported until one runs."""

import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import parfocal
from parfocal.cli import checking, showing
from parfocal.cli.outcome import perform
from parfocal.core.errors import BadInputError

if TYPE_CHECKING:
    from parfocal.api.results import EvalResult

app = typer.Typer(
    help="Train vision models from one recipe, and ship them as verified ONNX files.",
    epilog="Start with: parfocal demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="A data folder or table, a recipe (also another system's), a bundled recipe's name or a run.",
    ),
]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run folder, an exported .onnx file, or hf-hub:OWNER/NAME.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Recipe keys, such as train.epochs=5.")
]
Images = Annotated[
    list[str], typer.Argument(metavar="IMAGE_OR_FOLDER... [KEY=VALUE]...", help="Images, or folders of them.")
]
RunOutput = Annotated[
    Path | None, typer.Option("-o", "--output", metavar="RUN", help="The run folder. Default: in runs/.")
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or hf-hub:OWNER/NAME.")]
Opset = Annotated[int | None, typer.Option("--opset", metavar="N", help="The ONNX opset. Default: 18.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Import the Python code that a run folder names.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"parfocal {parfocal.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    return


@app.command()
def demo(overrides: Overrides = None, output: RunOutput = None, as_json: Json = False, debug: Debug = False) -> None:
    """Train and export a small model, offline, in about a minute."""
    perform(lambda: parfocal.demo(overrides or (), output=output), showing.demo, as_json, debug)


@app.command()
def train(
    source: Source,
    overrides: Overrides = None,
    output: RunOutput = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run, or start it if there is none.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the resolved recipe, and train nothing.")] = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Train a model."""
    keys = overrides or ()
    if dry_run:
        perform(
            lambda: parfocal.train(source, keys, dry_run=True, trust_code=trust_code), showing.dry_run, as_json, debug
        )
    else:
        perform(
            lambda: parfocal.train(source, keys, output=output, resume=resume, trust_code=trust_code),
            showing.training,
            as_json,
            debug,
        )


@app.command("eval")
def evaluate(
    model: Model,
    rest: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DATA] [KEY=VALUE]...", help="Labelled images. Default: the run's validation data."),
    ] = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Score a model on labelled images."""
    data, overrides = _paths_and_overrides(rest or [])

    def action() -> "EvalResult":
        if len(data) > 1:
            raise BadInputError(f"eval takes one DATA, not {len(data)}. For several: 'data.val={{a: PATH, b: PATH}}'.")
        return parfocal.eval(model, data[0] if data else None, overrides, trust_code=trust_code)

    perform(action, showing.evaluation, as_json, debug)


@app.command()
def predict(
    model: Model,
    rest: Images,
    top: Annotated[int, typer.Option("--top", metavar="K", help="Show the K likeliest classes.")] = 1,
    gallery: Annotated[
        Path | None, typer.Option("--gallery", metavar="FOLDER", help="Name the nearest of these known identities.")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            "--threshold",
            metavar="SCORE",
            help="What a label must exceed. Default: 0.5 for a multi-label model, and the model's own for --gallery.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE.csv", help="Default: print the predictions.")
    ] = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Label images."""
    images, overrides = _paths_and_overrides(rest)
    perform(
        lambda: parfocal.predict(
            model,
            images,
            overrides,
            top=top,
            gallery=gallery,
            threshold=threshold,
            output=output,
            trust_code=trust_code,
        ),
        showing.predictions,
        as_json,
        debug,
    )


@app.command()
def embed(
    model: Model,
    rest: Images,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE.npz", help="Where to write the arrays.")],
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write the embeddings of images."""
    images, overrides = _paths_and_overrides(rest)
    perform(
        lambda: parfocal.embed(model, images, overrides, output=output, trust_code=trust_code),
        showing.embeddings,
        as_json,
        debug,
    )


@app.command()
def export(
    run: Run,
    overrides: Overrides = None,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="An .onnx or .pt2 file. Default: RUN/model.onnx."),
    ] = None,
    opset: Opset = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write a model as a verified ONNX or .pt2 file."""
    perform(
        lambda: parfocal.export(run, overrides or (), output=output, opset=opset, trust_code=trust_code),
        showing.export,
        as_json,
        debug,
    )


@app.command()
def quantize(
    run: Run,
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE.onnx", help="Default: RUN/model.int8.onnx.")
    ] = None,
    opset: Opset = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write a model as a calibrated integer ONNX file, and measure it."""
    perform(
        lambda: parfocal.quantize(run, overrides or (), output=output, opset=opset, trust_code=trust_code),
        showing.quantization,
        as_json,
        debug,
    )


@app.command()
def align(
    source: Source,
    overrides: Overrides = None,
    updates: Annotated[int, typer.Option("--updates", metavar="N", help="How many updates to compare.")] = 3,
    reference_device: Annotated[
        str | None, typer.Option("--reference-device", metavar="DEVICE", help="cpu compares a GPU with the CPU.")
    ] = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Check that this execution computes what a plain loop does."""
    perform(
        lambda: parfocal.align(
            source, overrides or (), updates=updates, reference_device=reference_device, trust_code=trust_code
        ),
        showing.alignment,
        as_json,
        debug,
    )


@app.command()
def plan(
    source: Source,
    devices: Annotated[int, typer.Option("--devices", metavar="N", help="The number of devices, over all hosts.")],
    memory: Annotated[str, typer.Option("--memory", metavar="SIZE", help="The memory of each, such as 80GB.")],
    overrides: Overrides = None,
    per_host: Annotated[int, typer.Option("--devices-per-host", metavar="N", help="Devices in one host.")] = 8,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Predict memory per device, and propose an execution."""
    perform(
        lambda: parfocal.plan(
            source, overrides or (), devices=devices, memory=memory, devices_per_host=per_host, trust_code=trust_code
        ),
        showing.plan,
        as_json,
        debug,
    )


@app.command()
def convert(
    file: Annotated[
        str, typer.Argument(metavar="FILE[:NAME]", help="A recipe of MMPretrain, PLSC, Graphcore's DINO or Jacinto.")
    ],
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="RECIPE.yaml", help="Default: print it.")
    ] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Translate another system's recipe into a native one."""
    perform(lambda: parfocal.convert(file, overrides or (), output=output), showing.conversion, as_json, debug)


app.command()(checking.check)


@app.command()
def schema() -> None:
    """Print the JSON Schema of a recipe, for editors."""
    from parfocal.recipe.json_schema import recipe_json_schema

    print(json.dumps(recipe_json_schema(), indent=2))


def _paths_and_overrides(arguments: list[str]) -> tuple[list[str], list[str]]:
    """A file with an equals sign in its name is still a file."""
    overrides = [text for text in arguments if re.match(r"[A-Za-z_][\w.-]*=", text) and not os.path.lexists(text)]
    taken = set(overrides)
    return [text for text in arguments if text not in taken], overrides

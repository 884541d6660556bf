"""The commands and their arguments. Nothing heavy is imported until one runs."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import parfocal
from parfocal.cli import check_text, text
from parfocal.cli.arguments import (
    Debug,
    Images,
    Json,
    Model,
    Opset,
    Overrides,
    Overwrite,
    Run,
    RunOutput,
    Source,
    Target,
    TrustCode,
    WithPreprocessing,
    paths_and_overrides,
)
from parfocal.cli.output import imported, perform
from parfocal.core.errors import BadInputError

if TYPE_CHECKING:
    from parfocal.api.results import EvalResult

app = typer.Typer(
    help="Train vision models from one recipe, and ship them as verified ONNX files.",
    epilog="Start with: parfocal demo",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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
def demo(
    overrides: Overrides = None,
    output: RunOutput = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Train, check, export and quantize a small model, offline, in under two minutes."""
    perform(lambda: parfocal.demo(overrides or (), output=output, overwrite=overwrite), text.demo, as_json, debug)


@app.command()
def train(
    source: Source,
    overrides: Overrides = None,
    output: RunOutput = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run, or start it if there is none.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the resolved recipe, and train nothing.")] = False,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Train a model."""
    keys = overrides or ()
    if dry_run:
        perform(
            lambda: parfocal.train(
                source, keys, output=output, overwrite=overwrite, resume=resume, dry_run=True, trust_code=trust_code
            ),
            text.dry_run,
            as_json,
            debug,
        )
    else:
        perform(
            lambda: imported("train")(
                source, keys, output=output, overwrite=overwrite, resume=resume, trust_code=trust_code
            ),
            text.training,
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
    data, overrides = paths_and_overrides(rest or [])

    def action() -> "EvalResult":
        if len(data) > 1:
            raise BadInputError(f"eval takes one DATA, not {len(data)}. For several: 'data.val={{a: PATH, b: PATH}}'.")
        return parfocal.eval(model, data[0] if data else None, overrides, trust_code=trust_code)

    perform(action, text.evaluation, as_json, debug)


@app.command()
def predict(
    model: Model,
    rest: Images,
    top: Annotated[int, typer.Option("--top", metavar="K", help="Show the K likeliest classes.")] = 1,
    gallery: Annotated[
        Path | None,
        typer.Option("--gallery", metavar="FOLDER|FILE.npz", help="Name the nearest of these known identities."),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            "--threshold",
            metavar="SCORE",
            help="What a label must exceed. Default: 0.5 for a multi-label model, and one that suits the --gallery.",
        ),
    ] = None,
    explain: Annotated[
        Path | None, typer.Option("--explain", metavar="FOLDER", help="Write a heat map of each image there.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE.csv", help="Default: print the predictions.")
    ] = None,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Label images."""
    images, overrides = paths_and_overrides(rest)
    perform(
        lambda: parfocal.predict(
            model,
            images,
            overrides,
            top=top,
            gallery=gallery,
            threshold=threshold,
            explain=explain,
            output=output,
            overwrite=overwrite,
            trust_code=trust_code,
        ),
        text.predictions,
        as_json,
        debug,
    )


@app.command()
def embed(
    model: Model,
    rest: Images,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE.npz", help="Where to write the arrays.")],
    append: Annotated[bool, typer.Option("--append", help="Add to the file, in place of replacing it.")] = False,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write the embeddings of images. The file serves as a gallery."""
    images, overrides = paths_and_overrides(rest)
    perform(
        lambda: parfocal.embed(
            model, images, overrides, output=output, append=append, overwrite=overwrite, trust_code=trust_code
        ),
        text.embeddings,
        as_json,
        debug,
    )


@app.command()
def serve(
    model: Model,
    overrides: Overrides = None,
    host: Annotated[
        str,
        typer.Option("--host", metavar="ADDRESS", help="Default: this machine only. 0.0.0.0 is for all others too."),
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", metavar="N", help="Default: 8000.")] = 8000,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Answer over HTTP, with a page to try the model on."""
    perform(
        lambda: parfocal.serve(model, overrides or (), host=host, port=port, trust_code=trust_code),
        lambda _: "Stopped.",
        as_json,
        debug,
    )


@app.command()
def export(
    run: Run,
    overrides: Overrides = None,
    output: Annotated[
        str | None,  # a Path would lose its last slash
        typer.Option(
            "-o", "--output", metavar="PATH", help="An .onnx or .pt2 file, or FOLDER/. Default: RUN/model.onnx."
        ),
    ] = None,
    target: Target = None,
    opset: Opset = None,
    with_preprocessing: WithPreprocessing = False,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write a model as a verified file for a runtime, or as a model folder."""
    perform(
        lambda: parfocal.export(
            run,
            overrides or (),
            output=output,
            overwrite=overwrite,
            target=target,
            opset=opset,
            with_preprocessing=with_preprocessing,
            trust_code=trust_code,
        ),
        text.export,
        as_json,
        debug,
    )


@app.command()
def quantize(
    run: Run,
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Default: RUN/model.int8.onnx.")
    ] = None,
    target: Target = None,
    opset: Opset = None,
    with_preprocessing: WithPreprocessing = False,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write a model as a small integer file, and measure it in its runtime."""
    perform(
        lambda: parfocal.quantize(
            run,
            overrides or (),
            output=output,
            overwrite=overwrite,
            target=target,
            opset=opset,
            with_preprocessing=with_preprocessing,
            trust_code=trust_code,
        ),
        text.quantization,
        as_json,
        debug,
    )


@app.command()
def doctor(
    device: Annotated[str | None, typer.Option("--device", metavar="DEVICE", help="Check only this one.")] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Check, offline, that this machine trains rightly and fast."""
    perform(lambda: parfocal.doctor(device=device), text.diagnosis, as_json, debug)


@app.command()
def align(
    source: Source,
    overrides: Overrides = None,
    updates: Annotated[int, typer.Option("--updates", metavar="N", help="How many steps to compare.")] = 3,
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
        text.alignment,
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
        text.plan,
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
    overwrite: Overwrite = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Translate another system's recipe into a native one."""
    perform(
        lambda: parfocal.convert(file, overrides or (), output=output, overwrite=overwrite),
        text.conversion,
        as_json,
        debug,
    )


@app.command()
def check(
    data: Annotated[str, typer.Argument(metavar="DATA", help="Images in any layout, or a recipe that names them.")],
    overrides: Overrides = None,
    labels: Annotated[
        bool, typer.Option("--labels", help="Also rank the labels that look wrong, with pretrained networks.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE.csv", help="For those labels, with thumbnails in FILE.html."),
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Find unreadable and repeated images in a data set, and with --labels wrong labels."""
    perform(
        lambda: parfocal.check(data, overrides or (), labels=labels, output=output, overwrite=overwrite),
        check_text.audit,
        as_json,
        debug,
    )


@app.command()
def report(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN... [KEY=VALUE]...", help="Run folders. For data that has moved: data.train=PATH data.val=PATH."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE.html", help="Default: RUN/report.html, or comparison.html."),
    ] = None,
    images: Annotated[
        int | None,
        typer.Option("--images", metavar="N", help="The most to run the model on; 0 shows none. Default: 2000."),
    ] = None,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write a run's report as one HTML file, or compare several runs."""
    runs, overrides = paths_and_overrides(arguments)
    perform(
        lambda: parfocal.report(
            runs, overrides, output=output, overwrite=overwrite, images=images, trust_code=trust_code
        ),
        text.report,
        as_json,
        debug,
    )


@app.command()
def schema() -> None:
    """Print the JSON Schema of a recipe, for editors."""
    from parfocal.config.json_schema import recipe_json_schema

    print(json.dumps(recipe_json_schema(), indent=2))

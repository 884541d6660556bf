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
    help="Train a model on your own images, learn how good it is, and write it as a file to deploy.",
    epilog="Start with `parfocal demo`, or with `parfocal train FOLDER` on one folder of images per class.",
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
    """Try Parfocal on bundled images, offline, in under two minutes."""
    perform(lambda: parfocal.demo(overrides or (), output=output, overwrite=overwrite), text.demo, as_json, debug)


@app.command()
def train(
    source: Source,
    overrides: Overrides = None,
    output: RunOutput = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run, or start it if there is none.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show every setting, and train nothing.")] = False,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Train a model on images, and say how good it is.

    With no settings it finds the labels, sets some images aside to check the model on, and chooses a pretrained
    network. The model and a report go into a new folder, the run.

    \b
    Examples:
      parfocal train photos                       one folder of images per class
      parfocal train labels.csv                   a table of labels or numbers
      parfocal train photos 'train.budget=5 min'  within a time
      parfocal train photos data.unlabelled=more  with images that lack labels
      parfocal train people task=recognize        one folder per person or thing
    """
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
        typer.Argument(
            metavar="[DATA] [KEY=VALUE]...", help="Labelled images. Default: those that training set aside."
        ),
    ] = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Measure how often a model is right, on images with labels."""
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
        typer.Option(
            "--gallery", metavar="FOLDER|FILE.npz", help="Search these known images, and name the most similar."
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            "--threshold",
            metavar="SCORE",
            help="The least score for a --gallery name, or for one of several labels. Default: automatic.",
        ),
    ] = None,
    explain: Annotated[
        Path | None,
        typer.Option("--explain", metavar="FOLDER", help="Write pictures there of what each answer rests on."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE.csv", help="Default: print the predictions.")
    ] = None,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Print a model's answer for each image.

    A line has the path, the answer and a score from 0 to 1. It ends in `unknown` if the image is unlike those that the
    model was trained on.
    """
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
    """Store images for searching with `predict --gallery`.

    The file holds each image's embedding: a list of numbers that is similar for similar images.
    """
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
    """Write a model as a file that runs without Parfocal.

    The file is run and compared with the model before it is kept. By default it is ONNX, for ONNX Runtime.
    """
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
    """Write a model as a smaller file, in 8-bit integers.

    It is like `export`, and also measures the file's score, size and speed beside those of the full model. It needs
    the run's images.
    """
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
    """Check that a training setup computes the right steps.

    A few steps with the `execution` settings, such as several GPUs, are compared with a plain PyTorch loop.
    """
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
    """Predict each GPU's memory, and propose settings that fit."""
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
    """Translate another trainer's settings into a recipe."""
    perform(
        lambda: parfocal.convert(file, overrides or (), output=output, overwrite=overwrite),
        text.conversion,
        as_json,
        debug,
    )


@app.command()
def check(
    data: Annotated[
        str, typer.Argument(metavar="DATA", help="A folder, an archive or a table of images, or a recipe.")
    ],
    overrides: Overrides = None,
    labels: Annotated[
        bool, typer.Option("--labels", help="Also list the labels that look wrong. It takes longer.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE.csv", help="For those labels, with thumbnails in FILE.html."),
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Find broken or repeated images, and wrong labels."""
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

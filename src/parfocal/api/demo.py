"""`demo`."""

import itertools
import os
from pathlib import Path

from parfocal.api.align import align
from parfocal.api.export import export
from parfocal.api.quantize import quantize
from parfocal.api.results import DemoResult
from parfocal.api.train import RUNS, train
from parfocal.config.draft import Overrides
from parfocal.config.loader import BUNDLED, load_recipe
from parfocal.core.io.files import user_path
from parfocal.core.io.outputs import Output
from parfocal.data.readers import open_dataset

_RECIPE = BUNDLED / "fashion-mini.yaml"
_EXPORTS = ("model.onnx", "model.int8.onnx", "model.int8.quantization.json")
_ON_TWO_PROCESSES = {"execution.device": "cpu", "execution.processes": 2, "execution.pipeline": 2}


def demo(
    overrides: Overrides = (), *, output: str | os.PathLike[str] | None = None, overwrite: bool = False
) -> DemoResult:
    """The whole path on the bundled Fashion-MNIST subset, offline. By default into a new `runs/demo`.

    It trains, aligns a pipeline of two processes, exports, quantizes, and writes the report.
    A file that Parfocal did not write, or that was changed since, is replaced only with `overwrite`.
    """
    if output is None:
        names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
        output = next(RUNS / name for name in names if not (RUNS / name).exists())
    folder = user_path(output)
    sample = Output(folder / "sample.png", "the demo", overwrite, companions=_EXPORTS)
    sample.check()
    trained = train(_RECIPE, overrides, output=folder, overwrite=overwrite)
    with sample.staged() as trial:
        open_dataset(Path(str(load_recipe(_RECIPE).data.val))).open(0).save(trial)
    return DemoResult(
        **vars(trained),
        alignment=align(trained.run, _ON_TWO_PROCESSES, trust_code=True),
        export=export(trained.run, overwrite=overwrite, trust_code=True),
        quantization=quantize(trained.run, overwrite=overwrite, trust_code=True),
        sample=sample.path,
    )

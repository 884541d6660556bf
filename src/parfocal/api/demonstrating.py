"""`demo`."""

import itertools
import os
from pathlib import Path

from parfocal.api.exporting import export
from parfocal.api.results import DemoResult
from parfocal.api.training import RUNS, train
from parfocal.data.sources import open_dataset
from parfocal.recipe.draft import Overrides
from parfocal.recipe.loading import BUNDLED, load_recipe

_RECIPE = BUNDLED / "fashion-mini.yaml"


def demo(overrides: Overrides = (), *, output: str | os.PathLike[str] | None = None) -> DemoResult:
    """Train on the bundled Fashion-MNIST subset and export the model, offline. By default into a new `runs/demo`."""
    if output is None:
        names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
        output = next(RUNS / name for name in names if not (RUNS / name).exists())
    trained = train(_RECIPE, overrides, output=output)
    sample = trained.run / "sample.png"
    open_dataset(Path(str(load_recipe(_RECIPE).data.val))).open(0).save(sample)
    return DemoResult(**vars(trained), export=export(trained.run), sample=sample)

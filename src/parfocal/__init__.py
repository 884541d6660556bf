"""Train vision models from one recipe. Each command is a function here, and returns a result object."""

import importlib
from typing import TYPE_CHECKING, Any

from parfocal.core.errors import BadInputError, Interrupted, ParfocalError, RunFailedError
from parfocal.version import __version__

if TYPE_CHECKING:
    from parfocal.api.align import align
    from parfocal.api.check import check
    from parfocal.api.convert import convert
    from parfocal.api.demo import demo
    from parfocal.api.doctor import doctor
    from parfocal.api.eval import eval
    from parfocal.api.export import export
    from parfocal.api.plan import plan
    from parfocal.api.predict import embed, load, predict
    from parfocal.api.provide import provide
    from parfocal.api.quantize import quantize
    from parfocal.api.report import report
    from parfocal.api.serve import serve
    from parfocal.api.train import train
    from parfocal.core.metrics import Metric
    from parfocal.core.wrapped_task import WrappedTask
    from parfocal.prediction.model import Model

# Imported on first use: PyTorch takes seconds, and `parfocal --help` must not wait for it.
_MODULE_OF = {
    "Metric": "core.metrics",
    "Model": "prediction.model",
    "WrappedTask": "core.wrapped_task",
    "align": "api.align",
    "check": "api.check",
    "convert": "api.convert",
    "demo": "api.demo",
    "doctor": "api.doctor",
    "embed": "api.predict",
    "eval": "api.eval",
    "export": "api.export",
    "load": "api.predict",
    "plan": "api.plan",
    "predict": "api.predict",
    "provide": "api.provide",
    "quantize": "api.quantize",
    "report": "api.report",
    "serve": "api.serve",
    "train": "api.train",
}

__all__ = [
    "BadInputError",
    "Interrupted",
    "Metric",
    "Model",
    "ParfocalError",
    "RunFailedError",
    "WrappedTask",
    "__version__",
    "align",
    "check",
    "convert",
    "demo",
    "doctor",
    "embed",
    "eval",
    "export",
    "load",
    "plan",
    "predict",
    "provide",
    "quantize",
    "report",
    "serve",
    "train",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'parfocal' has no attribute {name!r}")
        return getattr(importlib.import_module(f"parfocal.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return sorted(__all__)

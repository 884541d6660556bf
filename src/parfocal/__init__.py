"""Train vision models from one recipe. Each command is a function here, and returns a result object."""

import importlib
from typing import TYPE_CHECKING, Any

from parfocal.core.errors import BadInputError, Interrupted, ParfocalError, RunFailedError
from parfocal.version import __version__

if TYPE_CHECKING:
    from parfocal.api.aligning import align
    from parfocal.api.checking import check
    from parfocal.api.converting import convert
    from parfocal.api.demonstrating import demo
    from parfocal.api.evaluating import eval
    from parfocal.api.exporting import export
    from parfocal.api.planning import plan
    from parfocal.api.predicting import embed, predict
    from parfocal.api.providing import provide
    from parfocal.api.quantizing import quantize
    from parfocal.api.reporting import report
    from parfocal.api.training import train
    from parfocal.core.wrapping import WrappedTask

# Imported on first use: PyTorch takes seconds, and `parfocal --help` must not wait for it.
_MODULE_OF = {
    "WrappedTask": "core.wrapping",
    "align": "api.aligning",
    "check": "api.checking",
    "convert": "api.converting",
    "demo": "api.demonstrating",
    "embed": "api.predicting",
    "eval": "api.evaluating",
    "export": "api.exporting",
    "plan": "api.planning",
    "predict": "api.predicting",
    "provide": "api.providing",
    "quantize": "api.quantizing",
    "report": "api.reporting",
    "train": "api.training",
}

__all__ = [
    "BadInputError",
    "Interrupted",
    "ParfocalError",
    "RunFailedError",
    "WrappedTask",
    "__version__",
    "align",
    "check",
    "convert",
    "demo",
    "embed",
    "eval",
    "export",
    "plan",
    "predict",
    "provide",
    "quantize",
    "report",
    "train",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'parfocal' has no attribute {name!r}")
        return getattr(importlib.import_module(f"parfocal.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return sorted(__all__)

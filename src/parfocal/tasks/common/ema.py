"""The weight average that a task may keep beside the trained network."""

from functools import partial

from parfocal.config.sections.optimization import Ema
from parfocal.core.contracts import EmaModel

AVERAGED = "ema"


def averaged_weights(ema: Ema) -> dict[str, EmaModel]:
    return {AVERAGED: EmaModel(partial(_decay, ema), ema.buffers)} if ema.decay else {}


def _decay(ema: Ema, step: int) -> float:
    return min(ema.decay, (1 + step) / (10 + step)) if ema.warmup else ema.decay

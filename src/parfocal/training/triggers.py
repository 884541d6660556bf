"""When to log, evaluate, save and stop."""

import time
from dataclasses import dataclass

from parfocal.config.durations import Clock, parse_duration
from parfocal.config.recipe import Recipe

_LONGEST_UNLOGGED = 1000
"""Logging is also when a diverged run is noticed, so it cannot be put off for ever."""


@dataclass
class Triggers:
    total: int
    stop: int
    log_every: int
    evaluate_every: int
    save_every: int
    save_seconds: float
    last_save: float

    @classmethod
    def of(cls, recipe: Recipe, clock: Clock) -> "Triggers":
        stop_at = recipe.train.stop_at
        return cls(
            clock.total,
            clock.total if stop_at is None else min(clock.total, clock.steps(stop_at)),
            clock.steps(recipe.log.every) or _LONGEST_UNLOGGED,
            clock.steps(recipe.evaluate.every),
            clock.steps(recipe.checkpoint.every),
            float(parse_duration(recipe.checkpoint.every).seconds),
            time.monotonic(),
        )

    def logs(self, step: int) -> bool:
        return _falls_on(step, self.log_every) or step in (1, self.stop)

    def evaluates(self, step: int) -> bool:
        return _falls_on(step, self.evaluate_every) or step == self.total

    def saves(self, step: int) -> bool:
        return _falls_on(step, self.save_every) or 0 < self.save_seconds <= time.monotonic() - self.last_save


def _falls_on(step: int, every: int) -> bool:
    return every > 0 and step % every == 0

"""Schedules as pure functions of the step number, so that they have no state to save."""

import math
from dataclasses import dataclass

from parfocal.config.durations import Clock
from parfocal.config.sections.optimization import Curve, Schedule, Window
from parfocal.core.errors import BadInputError


@dataclass(frozen=True)
class _TimedWindow:
    """A window with its durations in steps."""

    window: Window
    begin: int
    end: int
    origin: int
    span: int
    every: int | None
    milestones: tuple[int, ...]
    tick: int

    def apply(self, value: float, step: int) -> float:
        window = self.window
        if step < self.begin or (step >= self.end and not window.hold):
            return value
        return max(window.at_least, self._on_curve(value, step))

    def _on_curve(self, value: float, step: int) -> float:
        window = self.window
        # A window that moves per epoch still ends exactly where it should, also in the middle of one.
        now = self.end if step >= self.end else step // self.tick * self.tick
        elapsed = max(0, now - self.origin)
        elapsed = elapsed % self.span if window.restarts and self.span > 0 else elapsed
        progress = elapsed / self.span if self.span > 0 else 1.0
        start = value * window.start if window.start_value is None else window.start_value
        final = value * window.final if window.final_value is None else window.final_value
        match window.kind:
            case "cosine":
                return final + (start - final) * (1 + math.cos(math.pi * progress)) / 2
            case "linear":
                return start + (final - start) * min(1.0, progress)
            case "polynomial":
                return final + (start - final) * math.pow(max(0.0, 1 - progress), window.power)
            case "exponential":
                return start * math.pow(window.gamma, elapsed / self.every if self.every else progress)
            case "step":
                drops = sum(now >= milestone for milestone in self.milestones)
                return start * window.gamma ** (drops + (elapsed // self.every if self.every else 0))
            case "constant":
                return start


class TimedSchedule:
    """`schedule(base, step)`: each window in turn acts on what the windows before it made of the base."""

    def __init__(self, schedule: Schedule, clock: Clock, key: str = "schedule") -> None:
        self._windows: list[_TimedWindow] = []
        for place, window in enumerate(schedule.windows or _plain_windows(schedule)):
            previous_end = self._windows[-1].end if self._windows else 0
            begin = previous_end if window.begin is None else clock.steps(window.begin)
            end = clock.steps(window.end)
            if end < begin <= clock.total:
                raise BadInputError(f"{key}.windows.{place} ends at step {end}, before it begins at step {begin}.")
            origin = begin if window.origin is None else clock.steps(window.origin)
            timed = _TimedWindow(
                window,
                begin,
                max(begin, end),
                origin,
                span=end - origin if window.span is None else clock.steps(window.span),
                every=None if window.every is None else clock.steps(window.every),
                milestones=tuple(map(clock.steps, window.milestones)),
                tick=clock.epoch if window.per == "epoch" else 1,
            )
            self._windows.append(timed)

    def __call__(self, base: float, step: int) -> float:
        if base == 0:  # what is exempt stays exempt, even under absolute values
            return 0.0
        for window in self._windows:
            base = window.apply(base, step)
        return base


def _plain_windows(schedule: Schedule) -> list[Window]:
    warmup = Window(kind="linear", end=schedule.warmup, start=schedule.warmup_start, final=1.0)
    return [warmup, Window(**schedule.model_dump(include=set(Curve.model_fields)))]

"""Charts as inline SVG. The page's style sheet colours them, so they follow its dark mode."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np
from markupsafe import Markup

from parfocal.reports.html.axes import Axis, Scale
from parfocal.reports.html.markup import Content, card, colour_class, note, swatch, tag

Point = tuple[float, float]

_WIDTH, _HEIGHT = 360, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 350, 16, 186
_MOST_POINTS = 400
_MOST_DOTS = 30


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[Point]
    """One that is not finite leaves a gap."""
    colour: int = 0
    style: Literal["line", "dashed", "area", "dots"] = "line"
    intervals: Sequence[tuple[float, float]] = ()
    """Of each point, drawn as whiskers."""
    is_guide: bool = False


def chart(
    title: str,
    lines: Sequence[Line],
    x: Axis,
    y: Axis,
    marks: Mapping[str, float] | None = None,
    remark: Content = None,
) -> Markup | None:
    """None if there is nothing to draw. `marks` are named places on the x axis."""
    drawn = [(line, runs) for line in lines if (runs := _unbroken(thinned(line.points, _MOST_POINTS)))]
    if not drawn:
        return None
    xs, ys = zip(*(point for _, runs in drawn for run in runs for point in run), strict=True)
    ends = [end for line, _ in drawn for interval in line.intervals for end in interval]
    plot = _Plot(x, y, x.fitted([*xs, *(marks or {}).values()], to_ticks=False), y.fitted([*ys, *ends], to_ticks=True))
    picture = tag(
        "svg",
        plot.frame(),
        [plot.mark(name, place) for name, place in (marks or {}).items()],
        [tag("g", plot.line(line, runs), class_=colour_class(line.colour)) for line, runs in drawn],
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=title,
    )
    legend = [tag("span", swatch(line.colour, line.style), line.name) for line, _ in drawn if line.name]
    return card(title, picture, tag("div", legend, class_="legend"), note(remark) if remark else None)


def histogram(name: str, values: Sequence[float], edges: Sequence[float], colour: int = 0) -> Line:
    """The share of the values in each bin."""
    shares = np.histogram(values, edges)[0] / max(1, len(values))
    heights = [0.0, *np.repeat(shares, 2).tolist(), 0.0]
    return Line(name, list(zip(np.repeat(edges, 2).tolist(), heights, strict=True)), colour, "area")


def thinned(points: Sequence[Point], most: int) -> Sequence[Point]:
    """The first and the last point, and between them the means of stretches. A stretch without a number is a gap."""
    if len(points) <= most:
        return points
    inner = np.array(points[1:-1], float)
    starts, is_finite = np.arange(most - 2) * len(inner) // (most - 2), np.isfinite(inner).all(1)
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(np.where(is_finite[:, None], inner, 0), starts)
        means = sums / np.add.reduceat(is_finite.astype(int), starts)[:, None]
    return [points[0], *map(tuple, means.tolist()), points[-1]]


def _unbroken(points: Sequence[Point]) -> list[list[Point]]:
    return [list(run) for is_finite, run in groupby(points, lambda point: math.isfinite(sum(point))) if is_finite]


@dataclass(frozen=True)
class _Plot:
    x: Axis
    y: Axis
    across: Scale
    up: Scale

    def frame(self) -> Iterator[Markup]:
        for value, label in self.up.ticks.items():
            yield tag("path", d=f"M{_LEFT} {self._y(value)}H{_RIGHT}", class_="rule")
            yield tag("text", label, x=_LEFT - 6, y=self._y(value), dy=4, text_anchor="end")
        for value, label in self.across.ticks.items():
            yield tag("path", d=f"M{self._x(value)} {_BOTTOM}v4", class_="rule")
            yield tag("text", label, x=self._x(value), y=_BOTTOM + 16, text_anchor="middle")
        yield tag("text", self.x.label, x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 3, text_anchor="middle")

    def mark(self, name: str, place: float) -> Iterator[Markup]:
        anchor = "end" if self.across.share(place) > 0.5 else "start"
        yield tag("path", d=f"M{self._x(place)} {_TOP - 3}V{_BOTTOM}", class_="dashed grey")
        yield tag("text", name, x=self._x(place), y=_TOP - 6, text_anchor=anchor)

    def line(self, line: Line, runs: list[list[Point]]) -> Iterator[Markup]:
        for (x, _), (low, high) in zip(line.points, line.intervals, strict=False):
            yield tag("path", d=f"M{self._x(x)} {self._y(low)}V{self._y(high)}", class_="whisker")
        path = "".join("M" + " ".join(f"{self._x(x)},{self._y(y)}" for x, y in run) for run in runs)
        yield tag("path", d=path, class_=line.style) if line.style != "dots" else Markup()
        has_dots = len(line.points) <= _MOST_DOTS and line.style != "area" and not line.is_guide
        for x, y in (point for run in runs if has_dots or line.style == "dots" or len(run) == 1 for point in run):
            reading = tag("title", f"{self.y.reading(y)} at {self.x.label} {self.x.reading(x)}")
            yield tag("circle", reading, cx=self._x(x), cy=self._y(y), r=2.2)

    def _x(self, value: float) -> float:
        return round(_LEFT + self.across.share(value) * (_RIGHT - _LEFT), 1)

    def _y(self, value: float) -> float:
        return round(_BOTTOM - self.up.share(value) * (_BOTTOM - _TOP), 1)

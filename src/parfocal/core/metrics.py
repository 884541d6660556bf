"""What a metric's name means: its direction, its unit, and how to write it for people."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Metric:
    title: str
    unit: Literal["share", "target", "none"] = "share"
    """A `share` from 0 to 1, which is shown in percent; the unit of the `target`; or `none`."""
    higher_is_better: bool = True
    best: float | None = 1.0
    """What a perfect model gets, if there is such a value."""
    over_classes: bool = False
    """Whether it is a mean over classes, which makes a small class count for much."""
    is_trivial: bool = False
    """Whether every model gets the same, so that people are not shown it."""

    @property
    def is_share(self) -> bool:
        return self.unit == "share"

    @property
    def sign(self) -> int:
        """Times this, higher is better."""
        return 1 if self.higher_is_better else -1

    def text(self, value: float, decimals: int = 1) -> str:
        """`decimals` are those of a percentage. Other values get as many digits."""
        if self.is_share:
            return f"{value:.{decimals}%}"
        if self.unit == "none":
            return f"{value:z.{decimals + 2}f}"
        return f"{value:,.0f}" if abs(value) >= 10 ** (decimals + 1) else f"{value:.{decimals + 2}g}"

    def change(self, difference: float, decimals: int = 1) -> str:
        """With its sign. That of a share is in percentage points."""
        size = self.text(abs(difference), decimals).removesuffix("%")
        return ("−" if difference < 0 and size.strip("0.") else "+") + size


Metrics = Mapping[str, Metric]
"""By a regular expression for the name. A title has `{}` for each group in it."""


def metric_named(metrics: Metrics, key: str) -> Metric:
    """`key` may be `set/metric`. One that nobody has described is a share."""
    data, _, name = key.rpartition("/")
    matches = ((re.fullmatch(pattern, name), metric) for pattern, metric in reversed(list(metrics.items())))
    own = next((replace(one, title=one.title.format(*found.groups())) for found, one in matches if found), Metric(name))
    return replace(own, title=f"{own.title} on {data}") if data else own


def metrics_text(values: Mapping[str, float], metrics: Metrics) -> str:
    named = ((key, value, metric_named(metrics, key)) for key, value in values.items())
    return "  ".join(f"{key} {metric.text(value, 2)}" for key, value, metric in named if not metric.is_trivial)

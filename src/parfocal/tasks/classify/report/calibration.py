"""Whether scores can be read as probabilities."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt
from markupsafe import Markup

from parfocal.core.intervals import wilson
from parfocal.data.dataset import Floats
from parfocal.reports.html.axes import Axis
from parfocal.reports.html.charts import Line, chart, histogram
from parfocal.reports.html.markup import grid, joined, tile, tiles

CALIBRATION_BINS = 15
_SCORES = Axis("score", "share", includes=[0, 1])


@dataclass(frozen=True)
class Reliability:
    """Of each bin of scores that is not empty. The bins are equally wide, and include their upper edge."""

    counts: npt.NDArray[np.int64]
    scores: Floats
    accuracies: Floats

    @classmethod
    def of(cls, scores: Floats, is_right: npt.NDArray[np.bool_]) -> Self:
        bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], scores)
        counts = np.bincount(bins)
        used = counts > 0
        mean_scores, accuracies = (np.bincount(bins, values)[used] / counts[used] for values in (scores, is_right))
        return cls(counts[used], mean_scores, accuracies)

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(np.average(np.abs(self.scores - self.accuracies), weights=self.counts))


def calibration_charts(scores: Floats, is_right: npt.NDArray[np.bool_], kinds: tuple[str, str]) -> Markup:
    """`kinds` name the scores that are right, and those that are not."""
    bins, edges = Reliability.of(scores, is_right), np.linspace(0, 1, CALIBRATION_BINS + 1).tolist()
    measured = Line(
        "measured, with 95% intervals",
        list(zip(bins.scores.tolist(), bins.accuracies.tolist(), strict=True)),
        intervals=list(map(wilson, bins.accuracies.tolist(), bins.counts.tolist())),
    )
    ideal = Line("calibrated", [(0, 0), (1, 1)], -1, "dashed", is_guide=True)
    spread = [
        histogram(f"{kind} ({chosen.sum():,})", scores[chosen].tolist(), edges, colour)
        for colour, (kind, chosen) in enumerate(zip(kinds, (is_right, ~is_right), strict=True))
        if chosen.any()
    ]
    return joined(
        tiles(
            tile("Expected calibration error", f"{bins.error:.1%}", f"over {CALIBRATION_BINS} equal bins"),
            tile("Mean score", f"{scores.mean():.1%}"),
            tile(f"Share {kinds[0]}", f"{is_right.mean():.1%}"),
        ),
        grid(
            chart(
                f"Share {kinds[0]} at each score",
                [ideal, measured],
                _SCORES,
                Axis(kind="share"),
                remark="Below the diagonal the scores are too high, and above it too low.",
            ),
            chart("Scores", spread, _SCORES, Axis(kind="share"), remark="Each kind adds up to 100%."),
        ),
    )

"""The confusion matrix: whole while its names can be read, and otherwise as a map with its worst part enlarged."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from PIL import Image

from parfocal.data.dataset import Indices
from parfocal.reports.html.markup import card, grid, joined, note, table, tag
from parfocal.reports.html.pictures import data_address

_MOST_NAMED = 24
_MOST_PAIRS = 14
_MAP_CELLS = 200
_RIGHT, _WRONG = (37, 99, 235), (214, 72, 30)
_FAINTEST = 0.12


def confusion_matrix(labels: Indices, predicted: Indices, classes: Sequence[str]) -> Markup:
    counts, sizes = Counter(zip(labels.tolist(), predicted.tolist(), strict=True)), Counter(labels.tolist())
    reading = "Rows are the true classes, and columns the predicted ones. The shade is the share of the row."
    if len(classes) <= _MOST_NAMED:
        return joined(note(reading), _named(range(len(classes)), counts, sizes, classes))
    mistakes = sorted((pair for pair in counts if pair[0] != pair[1]), key=lambda pair: (-counts[pair], pair))
    rows = [
        (f"{classes[true]} → {classes[other]}", f"{counts[true, other]:,} of {sizes[true]:,}")
        for true, other in mistakes[:_MOST_PAIRS]
    ]
    worst = list(dict.fromkeys(label for pair in mistakes for label in pair))[:_MOST_NAMED]
    return joined(
        grid(
            _map(labels, predicted, len(classes)),
            card("The commonest confusions", table(("True → predicted", "Images"), rows) if rows else note("None.")),
        ),
        worst and (tag("h3", f"The {len(worst)} classes in the commonest confusions"), note(reading)),
        worst and _named(worst, counts, sizes, classes),
    )


def _named(
    shown: Sequence[int], counts: Counter[tuple[int, int]], sizes: Counter[int], classes: Sequence[str]
) -> Markup:
    def cell(true: int, other: int) -> Markup:
        if not (count := counts[true, other]):
            return tag("span", "\N{NO-BREAK SPACE}")
        shade = _FAINTEST + (1 - _FAINTEST) * count / sizes[true]
        return tag(
            "span",
            f"{count:,}",
            class_=("right" if true == other else "wrong") + " dark" * (shade > 0.7),
            style=f"--shade:{shade:.2f}",
            title=f"{count:,} of {sizes[true]:,} {classes[true]} predicted as {classes[other]}",
        )

    names = [tag("span", classes[label], title=classes[label]) for label in shown]
    rows = [[name, *(cell(true, other) for other in shown)] for name, true in zip(names, shown, strict=True)]
    return tag("div", table(["", *names], rows, "matrix"), style=f"--cell:{3 if len(shown) <= 12 else 1.9}rem")


def _map(labels: Indices, predicted: Indices, classes: int) -> Markup:
    """Classes are pooled until a cell is large enough to see. It takes the colour of most of its images."""
    pooled = -(-classes // _MAP_CELLS)
    side = -(-classes // pooled)
    places = labels // pooled * side + predicted // pooled
    right, wrong = (
        np.bincount(places[chosen], minlength=side**2).reshape(side, side)
        for chosen in (labels == predicted, labels != predicted)
    )
    pixels = np.zeros((side, side, 4), np.uint8)
    for counts, is_most, colour in ((right, right > wrong, _RIGHT), (wrong, (wrong >= right) & (wrong > 0), _WRONG)):
        pixels[is_most, :3] = colour
        pixels[is_most, 3] = 255 * (0.45 + 0.55 * counts[is_most] / counts.max(initial=1))
    cells = f" Each cell pools {pooled} × {pooled} classes." if pooled > 1 else ""
    return card(
        f"All {classes:,} classes",
        tag("img", src=data_address(Image.fromarray(pixels), "png"), alt="The confusion matrix", class_="map"),
        note(f"True classes run down and predicted ones across. Blue is right, and red is wrong.{cells}"),
    )

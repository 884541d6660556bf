"""HTML from parts. Plain text is always escaped, so no class name or path can become markup."""

import base64
import io
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from markupsafe import Markup, escape

from parfocal.core.io.csv_table import Rows, write_rows
from parfocal.core.messages import printable

Content: TypeAlias = "str | Iterable[Content] | None"

_WITHOUT_END = ("img", "meta")
_MOST_ROWS_UNFOLDED = 15


def joined(*content: Content) -> Markup:
    return Markup("".join(map(_text, content)))


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """`class_` stands for `class`, and `aria_label` for `aria-label`. An attribute that is None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(printable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    end = "" if name in _WITHOUT_END else f"</{name}>"
    return Markup(f"<{name}{written}>{''.join(map(_text, content))}{end}")


def note(*content: Content) -> Markup:
    return tag("p", content, class_="note")


def warning(*content: Content) -> Markup:
    return tag("p", content, class_="warning")


def card(title: str, *content: Content) -> Markup:
    return tag("figure", tag("figcaption", title), content, class_="card")


def grid(*cards: Content) -> Markup:
    return tag("div", cards, class_="grid")


def tile(label: str, value: str, *details: Content, is_main: bool = False) -> Markup:
    parts = tag("span", label), tag("strong", value), [tag("small", one) for one in details if one]
    return tag("div", parts, class_="tile main" if is_main else "tile")


def tiles(*content: Content) -> Markup:
    return tag("div", content, class_="tiles")


def folded(summary: str, *content: Content) -> Markup:
    return tag("details", tag("summary", summary), content)


def csv_link(text: str, name: str, rows: Rows) -> Markup:
    """The file lies inside the page."""
    write_rows(written := io.StringIO(), rows)
    address = f"data:text/csv;base64,{base64.b64encode(written.getvalue().encode()).decode()}"
    return tag("a", text, href=address, download=name)


def table(heading: Sequence[Content], rows: Iterable[Sequence[Content]], kind: str = "figures") -> Markup:
    """The first cell of each row names it. In `figures` the others are aligned right, and in `text` left."""
    head = tag("thead", tag("tr", [tag("th", cell) for cell in heading])) if heading else None
    body = [tag("tr", tag("th", name, scope="row"), [tag("td", cell) for cell in cells]) for name, *cells in rows]
    return tag("div", tag("table", head, tag("tbody", body), class_=kind), class_="scroll")


def long_table(heading: Sequence[Content], rows: Sequence[Sequence[Content]], what: str) -> Markup:
    """The first rows, and the others behind a click."""
    if len(rows) <= _MOST_ROWS_UNFOLDED + 5:
        return table(heading, rows)
    first, rest = rows[:_MOST_ROWS_UNFOLDED], rows[_MOST_ROWS_UNFOLDED:]
    return joined(table(heading, first), folded(f"{len(rest):,} more {what}", table(heading, rest)))


def bar(share: float, interval: tuple[float, float] | None = None, colour: int = 0) -> Markup:
    """A share of the full width, with whiskers."""
    whiskers = None
    if interval is not None:
        whiskers = tag("b", style=f"left:{interval[0]:.1%};width:{interval[1] - interval[0]:.1%}")
    return tag("span", tag("i", style=f"width:{share:.1%}"), whiskers, class_=f"bar {colour_class(colour)}")


def swatch(colour: int, style: str = "line") -> Markup:
    return tag("i", class_=f"swatch {colour_class(colour)} {style}")


def colour_class(number: int) -> str:
    """One of the style sheet's eight colours, or grey for a negative number."""
    return "grey" if number < 0 else f"c{number % 8}"


def _text(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return escape(printable(content))
    return "" if content is None else "".join(map(_text, content))

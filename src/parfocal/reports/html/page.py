"""The page around the sections. It has no script, and its policy lets it load nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from markupsafe import Markup

from parfocal.reports.html.markup import Content, joined, tag
from parfocal.version import __version__

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_GENERATOR = tag("meta", name="generator", content="Parfocal")


@dataclass(frozen=True)
class Section:
    title: str
    body: Markup


def page(title: str, subtitle: Content, opening: Content, sections: Sequence[Section]) -> str:
    head = [
        tag("meta", charset="utf-8"),
        _GENERATOR,
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · Parfocal"),
        tag("style", Markup(resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8"))),
    ]
    body = [
        tag("header", tag("h1", title), tag("p", subtitle)),
        tag("nav", [link_to(one.title) for one in sections]),
        tag(
            "main",
            opening,
            [tag("section", tag("h2", one.title), one.body, id=_anchor(one.title)) for one in sections],
        ),
        tag("footer", f"Written by Parfocal {__version__}."),
    ]
    return str(joined(Markup("<!doctype html>\n"), tag("html", tag("head", head), tag("body", body), lang="en"), "\n"))


def link_to(section: str) -> Markup:
    return tag("a", section, href=f"#{_anchor(section)}")


def has_section(text: str, title: str) -> bool:
    return f'<section id="{_anchor(title)}">' in text


def _anchor(title: str) -> str:
    return title.lower().replace(" ", "-")

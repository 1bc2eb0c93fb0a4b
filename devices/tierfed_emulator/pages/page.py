"""Filling the page's template, which escapes all text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from jinja2 import Template

from tierfed.util.atomic_write import write_atomically


@dataclass(frozen=True)
class Section:
    """A part of a page: a title and a paragraph, then any chart, as base64 SVG, and any table."""

    title: str
    text: str
    chart: str | None = None
    rows: Sequence[Mapping[str, str]] = ()


def write_page(
    path: Path,
    title: str,
    subtitle: str,
    sections: Sequence[Section],
    warnings: Sequence[str] = (),
    figures: Mapping[str, str] | None = None,
) -> None:
    """Write a page that needs no other file. `figures` are its headline numbers, by their labels."""
    template = Template(files(__package__).joinpath("page.html").read_text("utf-8"), autoescape=True)
    page = template.render(title=title, subtitle=subtitle, sections=sections, warnings=warnings, figures=figures)
    write_atomically(path, page.encode())

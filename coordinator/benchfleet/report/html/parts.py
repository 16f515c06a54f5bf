"""The parts that pages are made of, and their rendering as HTML. Every text is escaped, wherever it came from."""

import base64
import functools
import gzip
import hashlib
import importlib.resources
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
from markupsafe import Markup

from benchfleet_protocol.util.text import escape_control_chars

from ..text import drop_empty_columns
from ..tones import state_tone


@dataclass(frozen=True)
class Badge:
    """Text with a tone (good, bad, warn, live or quiet), a link, or a progress bar filled to `share`."""

    text: str
    tone: str = ""
    href: str = ""
    share: float | None = None
    checkbox: str = ""  # the value of one that stands before the text, and is sent with the form `compare`


def state_badge(state: str) -> Badge:
    return Badge(state, state_tone(state))


@dataclass(frozen=True)
class HtmlTable:
    headings: list[str]  # a heading that starts with ">" marks a column of numbers
    rows: list[list[Badge]]
    wraps: bool = False  # on a phone each row flows over several lines, so that nothing is off the screen


@dataclass(frozen=True)
class Chart:
    title: str
    figure: dict[str, Any]  # for Plotly


@dataclass(frozen=True)
class Code:
    """Preformatted text. With `folded_as`, it is hidden behind that title until clicked."""

    text: str
    folded_as: str = ""


@dataclass(frozen=True)
class Field:
    """A line of text in a form; or, if its value is a bool, a checkbox."""

    name: str
    label: str
    value: str | bool = ""


@dataclass(frozen=True)
class Form:
    """Asks for the page at `action`. Its id is that without the slash."""

    action: str
    button: str
    fields: Sequence[Field] = ()


Part = str | Badge | HtmlTable | Chart | Code | Form


@dataclass
class Section:
    """A titled part of a page. It is left out, with its note, if it has no parts or all are None."""

    title: str
    parts: Sequence[Part | None] = field(default_factory=list)
    note: str = ""
    folded: bool = False


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], wraps: bool = False) -> HtmlTable | None:
    """Builds an HTML table, without its empty columns. Returns None if there are no rows."""
    cells = [
        [cell if isinstance(cell, Badge) else Badge("" if cell is None else str(cell)) for cell in row] for row in rows
    ]
    return HtmlTable(*drop_empty_columns(headings, cells, lambda cell: cell.text), wraps) if cells else None


@functools.cache
def asset(name: str) -> str:
    """Returns the text of a script or style sheet."""
    if name == "plotly.js":
        return importlib.resources.files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")
    return importlib.resources.files("benchfleet.report.html").joinpath(f"static/{name}").read_text("utf-8")


def compress(value: Any) -> str:
    """Returns a value as gzipped JSON in base64, which page.js unpacks."""
    return base64.b64encode(gzip.compress(json.dumps(value).encode(), 6, mtime=0)).decode()


def _digest(name: str) -> str:
    """Returns the hash by which a Content-Security-Policy allows an inline script."""
    return "sha256-" + base64.b64encode(hashlib.sha256(asset(name).encode()).digest()).decode()


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader("benchfleet.report.html"), jinja2.PackageLoader("benchfleet", "dashboard/templates")]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        finalize=lambda value: escape_control_chars(value, keep="\n") if type(value) is str else value,
    )
    environment.globals.update(asset=lambda name: Markup(asset(name)), digest=_digest)
    environment.filters["kind"] = lambda part: type(part).__name__
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)

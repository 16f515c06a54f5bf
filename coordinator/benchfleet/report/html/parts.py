"""What pages are made of, and how they become HTML. Every text is escaped, wherever it came from."""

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

TONES = {
    **dict.fromkeys(("succeeded", "idle", "pass", "ok"), "good"),
    **dict.fromkeys(("failed", "offline", "quarantined", "slower", "FAIL"), "bad"),
    **dict.fromkeys(("cancelled", "inconclusive", "drained", "reserved"), "warn"),
    **dict.fromkeys(("running", "busy"), "live"),
    "queued": "quiet",
}


@dataclass(frozen=True)
class Badge:
    """Text with a tone (good, bad, warn, live or quiet), a link, or a share done to draw beside it."""

    text: str
    tone: str = ""
    href: str = ""
    share: float | None = None


def state(name: str) -> Badge:
    return Badge(name, TONES.get(name, ""))


@dataclass(frozen=True)
class HtmlTable:
    headings: list[str]  # one that starts with ">" is of figures
    rows: list[list[Badge]]


@dataclass(frozen=True)
class Chart:
    title: str
    figure: dict[str, Any]  # for Plotly


@dataclass(frozen=True)
class Code:
    text: str
    folded_as: str = ""


Part = str | Badge | HtmlTable | Chart | Code


@dataclass
class Section:
    """It is left out if it has no parts. A note is said only beside them."""

    title: str
    parts: Sequence[Part | None] = field(default_factory=list)
    note: str = ""
    folded: bool = False


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> HtmlTable | None:
    """Empty columns are left out."""
    words = [
        [each if isinstance(each, Badge) else Badge("" if each is None else str(each)) for each in row] for row in rows
    ]
    used = [index for index in range(len(headings)) if any(row[index].text for row in words)]
    return HtmlTable([headings[at] for at in used], [[row[at] for at in used] for row in words]) if words else None


@functools.cache
def asset(name: str) -> str:
    if name == "plotly.js":
        return importlib.resources.files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")
    return importlib.resources.files("benchfleet.report.html").joinpath(f"static/{name}").read_text("utf-8")


def packed(value: Any) -> str:
    return base64.b64encode(gzip.compress(json.dumps(value).encode(), 6, mtime=0)).decode()


def _digest(name: str) -> str:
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

"""Small pieces of terminal text. Every name is data: it never reaches the terminal as markup or as an escape."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from benchfleet_protocol.util.text import escape_control_chars
from benchfleet_protocol.util.units import format_shape

Lines = Iterator[RenderableType]
STATE_STYLES = {
    "succeeded": "green",
    "failed": "red",
    "cancelled": "yellow",
    "idle": "green",
    "offline": "red",
    "quarantined": "red",
}


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def render(lines: Iterable[RenderableType]) -> str:
    """Returns a view as the text that stdout's terminal would show, without trailing spaces."""
    terminal = console()
    with terminal.capture() as captured:
        for line in lines:
            terminal.print(line)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def text(value: object, style: str = "") -> Text:
    return Text(escape_control_chars(str(value)), style)


def state(name: str) -> Text:
    return text(name, STATE_STYLES.get(name, ""))


def number(value: float | None) -> str:
    """Four significant digits, never an exponent."""
    if value is None:
        return "-"
    return f"{value:,.{min(max(3 - math.floor(math.log10(abs(value))), 0), 6) if value else 0}f}"


def size(count: float) -> str:
    return (
        f"{count / 2**30:.1f} GiB"
        if count >= 2**30
        else f"{count / 2**20:.1f} MiB"
        if count >= 2**20
        else f"{count / 1024:.0f} KiB"
    )


def duration(seconds: float) -> str:
    return (
        f"{seconds / 3600:.1f} h"
        if seconds >= 5400
        else f"{seconds / 60:.0f} min"
        if seconds >= 120
        else f"{seconds:.0f} s"
    )


def count(how_many: int, noun: str) -> str:
    return f"{how_many:,} {noun}{'' if how_many == 1 else 's'}"


def tail(name: str, width: int) -> str:
    """The end of a long name, which is the part that tells. The dots keep it from being taken for the whole."""
    return name if len(name) <= width else "..." + name[3 - width :]


def value(item: Any, key: str = "") -> str:
    if isinstance(item, list) and key.endswith(("shape", "shapes")):
        return format_shape(item)
    return item if isinstance(item, str) else json.dumps(item)


def point(case: str | None, params: dict[str, Any]) -> str:
    short = {
        re.sub(r"^(dims|options(\.vars|\.template\.set)?|timing|inputs)\.", "", key): item
        for key, item in params.items()
    }
    return " ".join([*([case] if case else []), *(f"{key}={value(item, key)}" for key, item in short.items())])


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A heading that starts with ">" marks a column of figures, which never wraps. Empty columns are left out."""
    cells = [[cell if isinstance(cell, Text) else text("" if cell is None else cell) for cell in row] for row in rows]
    used = [index for index in range(len(headings)) if any(row[index].plain for row in cells)]
    made = Table(box=None, pad_edge=False, header_style="bold", show_header=any(each.lstrip(">") for each in headings))
    for index in used:
        figures = headings[index].startswith(">")
        narrow = max(len(row[index]) for row in cells) <= 12
        heading = text(headings[index].lstrip(">"))
        made.add_column(heading, justify="right" if figures else "left", no_wrap=figures or narrow, overflow="fold")
    for row in cells:
        made.add_row(*(row[index] for index in used))
    return made

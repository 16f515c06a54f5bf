"""Formats numbers, names and tables as text.

Every name is data: it never reaches the terminal as markup or as an escape sequence.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from benchfleet_protocol.util.text import escape_control_chars
from benchfleet_protocol.util.units import format_shape

T = TypeVar("T")
Lines = Iterator[RenderableType]

NARROW = 12  # a column of at most this many characters never wraps
STATE_STYLES = {
    "succeeded": "green",
    "failed": "red",
    "cancelled": "yellow",
    "idle": "green",
    "offline": "red",
    "quarantined": "red",
}


def console(stderr: bool = False) -> Console:
    """Returns a console that prints text as it is, without markup, highlighting or emoji."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def supports_unicode() -> bool:
    return console().encoding.startswith("utf")


def render(lines: Iterable[RenderableType]) -> str:
    """Returns a view as the text that stdout's terminal would show, without trailing spaces."""
    terminal = console()
    with terminal.capture() as captured:
        for line in lines:
            terminal.print(line)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def text(value: object, style: str = "") -> Text:
    """Returns styled text whose control characters are escaped."""
    return Text(escape_control_chars(str(value)), style)


def state(name: str) -> Text:
    """Returns the state of a run, job or device in its colour."""
    return text(name, STATE_STYLES.get(name, ""))


def join(separator: str, *parts: str | None) -> str:
    """Joins the parts that are neither empty nor None."""
    return separator.join(filter(None, parts))


def number(value: float | None) -> str:
    """Formats a number to four significant digits, and never with an exponent."""
    if value is None:
        return "-"
    decimals = 3 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(decimals, 0), 6)}f}"


def optional(value: float | None, template: str) -> str:
    """Formats a number by a `str.format` template. None gives an empty string."""
    return "" if value is None else template.format(value)


def change(ratio: float) -> str:
    """Formats a ratio as a change: 1.05 is "+5.0%"."""
    return f"{ratio - 1:+.1%}"


def size(byte_count: float) -> str:
    if byte_count >= 2**30:
        return f"{byte_count / 2**30:.1f} GiB"
    if byte_count >= 2**20:
        return f"{byte_count / 2**20:.1f} MiB"
    return f"{byte_count / 1024:.0f} KiB"


def duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s"


def timestamp(iso_time: str) -> str:
    """Shortens an ISO 8601 time to its date and minute."""
    return iso_time[:16].replace("T", " ")


def count(how_many: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 run" or "2 runs"."""
    return f"{how_many:,} {noun}{'' if how_many == 1 else 's'}"


def tail(name: str, width: int) -> str:
    """Shortens a long name to its end, which tells names apart. Leading dots show that it was cut."""
    return name if len(name) <= width else "..." + name[3 - width :]


def value(item: Any, key: str = "") -> str:
    """Formats the value of a spec key or a condition. A list is written as a shape if its key says that it is one."""
    if isinstance(item, list) and key.endswith(("shape", "shapes")):
        return format_shape(item)
    return item if isinstance(item, str) else json.dumps(item)


def labels(pairs: dict[str, str]) -> str:
    return " ".join(f"{key}={item}" for key, item in pairs.items())


def point(case: str | None, params: dict[str, Any]) -> str:
    """Names a sweep point by its case and its swept keys, such as "small batch=8"."""
    short_params = {
        re.sub(r"^(dims|options(\.vars|\.template\.set)?|timing|inputs|generate)\.", "", key): item
        for key, item in params.items()
    }
    return join(" ", case, *(f"{key}={value(item, key)}" for key, item in short_params.items()))


def drop_empty_columns(
    headings: Sequence[str], rows: Sequence[Sequence[T]], text_of: Callable[[T], str]
) -> tuple[list[str], list[list[T]]]:
    """Returns the headings and rows without the columns in which no cell has any text."""
    kept = [index for index in range(len(headings)) if any(text_of(row[index]) for row in rows)]
    return [headings[index] for index in kept], [[row[index] for index in kept] for row in rows]


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Builds a terminal table, without its empty columns.

    A heading that starts with ">" marks a column of numbers, which is aligned right and never wraps.
    """
    has_header = any(heading.lstrip(">") for heading in headings)
    cells = [[cell if isinstance(cell, Text) else text("" if cell is None else cell) for cell in row] for row in rows]
    headings, cells = drop_empty_columns(headings, cells, lambda cell: cell.plain)
    rich_table = Table(box=None, pad_edge=False, header_style="bold", show_header=has_header)
    for index, heading in enumerate(headings):
        is_numeric = heading.startswith(">")
        is_narrow = max(len(row[index]) for row in cells) <= NARROW
        rich_table.add_column(
            text(heading.lstrip(">")),
            justify="right" if is_numeric else "left",
            no_wrap=is_numeric or is_narrow,
            overflow="fold",
        )
    for row in cells:
        rich_table.add_row(*row)
    return rich_table

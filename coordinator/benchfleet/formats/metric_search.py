"""Finds metrics in a program's output or files, by regular expression or by a key of a JSON file."""

import contextlib
import json
import math
import re
import signal
from collections.abc import Callable, Iterator
from statistics import fmean, median
from typing import Any

from benchfleet_protocol.util.suggest import suggest

SEARCH_S = 3.0
TAKE: dict[str, Callable[[list[float]], float]] = {
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
    "min": min,
    "max": max,
    "mean": fmean,
    "median": median,
}


@contextlib.contextmanager
def limited() -> Iterator[None]:
    """Ends a search that backtracks for ever, by raising ValueError. It works only in the main thread.

    It counts processor time, so a busy host fails no search.
    """

    def give_up(*_: object) -> None:
        raise ValueError(f"its pattern took over {SEARCH_S:g} s; simplify it, and avoid repeats within repeats")

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, SEARCH_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def by_pattern(text: str, pattern: str) -> list[Any]:
    """Returns the first group of each match. Raises ValueError if there is none."""
    matches = [match[1] for match in re.finditer(pattern, text, re.MULTILINE)]
    if not matches:
        raise ValueError(f"nothing matches {pattern}")
    return matches


def by_key(text: str, key: str) -> list[Any]:
    """Returns the values at a key of a JSON text.

    The key is dotted, with numbers for the items of a list. It may end at a list of values.
    """
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from None
    rest = key
    while rest:
        table = {str(at): item for at, item in enumerate(value)} if isinstance(value, list) else value
        names = list(table) if isinstance(table, dict) else []
        name = max((name for name in names if f"{rest}.".startswith(f"{name}.")), key=len, default=None)
        if name is None:
            raise ValueError(f"it has no key {key}; {suggest(rest.partition('.')[0], names)}")
        value, rest = table[name], rest[len(name) + 1 :]
    return value if isinstance(value, list) and value else [value]


def fold(matches: list[Any], take: str | None) -> float:
    """Reduces the matches to one number, as `take` says. Without `take` they must all be equal."""
    values = [_number(match) for match in matches]
    if take is None and len(set(values)) > 1:
        raise ValueError(f"there are {len(values)} values; choose with take = {', '.join(TAKE)}")
    return TAKE[take or "first"](values)


def _number(value: Any) -> float:
    # 1,234.5 is plain, but 1,234 may be a fraction.
    grouped = isinstance(value, str) and re.fullmatch(r"\s*\d{1,3}(,\d{3})+(\.\d+|,\d{3})\s*", value)
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        number = float(value.replace(",", "") if grouped else value)
        if math.isfinite(number) and abs(number) < 1e100 and not isinstance(value, bool):
            return number
    raise ValueError(f"{json.dumps(value)[:60]} is not a number")

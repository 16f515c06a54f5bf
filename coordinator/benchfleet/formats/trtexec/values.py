"""The values of trtexec's flags: numbers, sizes and lists."""

import math
import re
from collections.abc import Callable, Collection
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.units import QUOTED, parse_shape, splits, unquoted

Given = dict[str, str]


def number(flag: str, text: str, least: float = 0, most: float = 1e9) -> float:
    try:
        found = float(text)
    except ValueError:
        found = math.nan
    if not least <= found <= most:
        raise BadInput(f"--{flag}={text}: expected a number from {least:g} to {most:,.0f}")
    return found


def whole(given: Given, flag: str, default: int, least: int = 0) -> int:
    found = number(flag, given.get(flag, str(default)), least)
    if found % 1:
        raise BadInput(f"--{flag}={given[flag]}: expected a whole number")
    return int(found)


def size(flag: str, text: str, unit: str) -> str:
    """As a spec writes it. `unit` is that of a bare number."""
    if not (match := re.fullmatch(r"([\d.]+(?:e\+?\d+)?)([BKMG]?)(?:iB)?", text, re.IGNORECASE)):
        raise BadInput(f"--{flag}: expected a size, such as 512M, got {text}")
    unit = match[2].upper() or unit
    return f"{number(flag, match[1], most=1e12):f}{'B' if unit == 'B' else unit + 'iB'}"


def word(given: Given, flag: str, choices: Collection[str], why: str = "") -> str:
    """One of the choices, in any case. The first is the default."""
    found = given.get(flag, next(iter(choices)))
    for each in choices:
        if each.lower() == found.lower():
            return each
    raise BadInput(f"--{flag}={found}: expected {' or '.join(choices)}{why}")


def by_name(given: Given, flag: str, convert: Callable[[str], Any] = parse_shape) -> dict[str, Any]:
    """From `name:value,name:value`. A name may hold colons, and so may a quoted name's value; a shape, commas."""
    found = {}
    for item in re.findall(rf"(?=[^,])(?:{QUOTED})?(?:[^,]|,(?= *\d+ *(?:,|$)))*", given.get(flag, "")):
        try:
            if not (ways := splits(item, ":")):
                raise ValueError(f"expected NAME:VALUE, got {item!r}; quote a name that has a comma")
            name, value = ways[-1]
            found[name] = convert("" if value == "scalar" else value)
        except ValueError as error:
            raise BadInput(f"--{flag}: {error}") from None
    return found


def names(given: Given, flag: str) -> list[str]:
    """Reads `name,name`. A name may be quoted."""
    return [unquoted(each) for each in re.findall(f"(?:{QUOTED})(?=,|$)|[^,]+", given.get(flag, ""))]


def signed(given: Given, flag: str) -> dict[str, bool]:
    """From `+name,-name`."""
    items = [each.strip() for each in given.get(flag, "").split(",") if each.strip()]
    if not all(each[0] in "+-" and each[1:] for each in items):
        raise BadInput(f"--{flag}={given[flag]}: each name needs a + or a - before it")
    return {each[1:]: each[0] == "+" for each in items}

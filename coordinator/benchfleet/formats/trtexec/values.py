"""The values of trtexec's flags: numbers, sizes and lists."""

import math
import re
from collections.abc import Callable, Collection
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.units import QUOTED, parse_shape, splits, unquoted

Flags = dict[str, str]  # each flag that was given, without its dashes, and its value


def number(flag: str, text: str, least: float = 0, most: float = 1e9) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        raise BadInput(f"--{flag}={text}: expected a number from {least:g} to {most:,.0f}", "invalid_value")
    return value


def whole(flags: Flags, flag: str, default: int, least: int = 0) -> int:
    """Returns a flag's value as a whole number."""
    value = number(flag, flags.get(flag, str(default)), least)
    if value % 1:
        raise BadInput(f"--{flag}={flags[flag]}: expected a whole number", "invalid_value")
    return int(value)


def size(flag: str, text: str, unit: str) -> str:
    """Returns a size as a spec writes it. `unit` is the unit of a bare number."""
    if not (match := re.fullmatch(r"([\d.]+(?:e\+?\d+)?)([BKMG]?)(?:iB)?", text, re.IGNORECASE)):
        raise BadInput(f"--{flag}: expected a size, such as 512M, got {text}", "invalid_value")
    unit = match[2].upper() or unit
    return f"{number(flag, match[1], most=1e12):f}{'B' if unit == 'B' else unit + 'iB'}"


def word(flags: Flags, flag: str, choices: Collection[str], why: str = "") -> str:
    """Returns the choice that a flag names, in upper or lower case. The first choice is the default."""
    value = flags.get(flag, next(iter(choices)))
    for choice in choices:
        if choice.lower() == value.lower():
            return choice
    raise BadInput(f"--{flag}={value}: expected {' or '.join(choices)}{why}", "invalid_value")


def by_name(flags: Flags, flag: str, convert: Callable[[str], Any] = parse_shape) -> dict[str, Any]:
    """Reads `name:value,name:value`. A name may hold colons, as may a quoted name's value. A shape may hold commas."""
    table = {}
    for item in re.findall(rf"(?=[^,])(?:{QUOTED})?(?:[^,]|,(?= *\d+ *(?:,|$)))*", flags.get(flag, "")):
        try:
            if not (ways := splits(item, ":")):
                raise ValueError(f"expected NAME:VALUE, got {item!r}; quote a name that has a comma")
            name, value = ways[-1]
            table[name] = convert("" if value == "scalar" else value)
        except ValueError as error:
            raise BadInput(f"--{flag}: {error}", "invalid_value") from None
    return table


def names(flags: Flags, flag: str) -> list[str]:
    """Reads `name,name`. A name may be quoted."""
    return [unquoted(name) for name in re.findall(f"(?:{QUOTED})(?=,|$)|[^,]+", flags.get(flag, ""))]


def signed(flags: Flags, flag: str) -> dict[str, bool]:
    """Reads `+name,-name`, and returns True for each name with a plus."""
    items = [item.strip() for item in flags.get(flag, "").split(",") if item.strip()]
    if not all(item[0] in "+-" and item[1:] for item in items):
        raise BadInput(f"--{flag}={flags[flag]}: each name needs a + or a - before it", "invalid_value")
    return {item[1:]: item[0] == "+" for item in items}

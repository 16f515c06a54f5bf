"""Times, sizes and names as people type them, in a spec and in either daemon's settings."""

import difflib
import re
from collections.abc import Iterable

_SECONDS = {
    name: seconds
    for names, seconds in {
        "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s usec": 1e-6,
        "ms msec": 1e-3,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 604800,
    }.items()
    for name in names.split()
}
NUMBER = r"(\d{1,12}(?:\.\d*)?|\.\d+)"


def parse_duration(value: object) -> float:
    """Seconds. A bare number is refused: tools disagree on whether it means seconds or milliseconds."""
    text = str(value).strip().lower()
    if re.fullmatch(r"0+(\.0*)?", text):
        return 0.0
    match = re.fullmatch(NUMBER + r"\s*([^\W\d]+)", text)
    if not match or match[2] not in _SECONDS:
        raise ValueError(f"expected a time with its unit, such as 200ms, 5s, 10m or 2h, got {value!r}")
    return float(match[1]) * _SECONDS[match[2]]


def parse_size(value: object) -> int:
    """Bytes."""
    match = re.fullmatch(NUMBER + r"\s*(?:([kmgt])(i?))?b", str(value).strip().lower())
    if not match:
        raise ValueError(f"expected a size with its unit, such as 512MiB or 2GB, got {value!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def suggest(word: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    """The end of a message about an unknown name."""
    known = list(known)
    lowered = {each.lower(): each for each in known}
    if near := difflib.get_close_matches(word.lower(), lowered, 1, cutoff):
        return f"did you mean {lowered[near[0]]}?"
    return f"there are: {', '.join(known[:12])}{', ...' if known[12:] else ''}" if known else "there are none"

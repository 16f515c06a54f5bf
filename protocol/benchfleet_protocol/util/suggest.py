"""Suggests a known name for a misspelt one."""

import difflib
from collections.abc import Iterable


def suggest(word: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    """Returns the end of a message about an unknown name: the nearest known one, or else a list."""
    known = list(known)
    lowered = {name.lower(): name for name in known}
    if near := difflib.get_close_matches(word.lower(), lowered, 1, cutoff):
        return f"did you mean {lowered[near[0]]}?"
    return f"there are: {', '.join(known[:12])}{', ...' if known[12:] else ''}" if known else "there are none"

"""Chooses the tensors that a run dumps."""

from fnmatch import fnmatchcase
from glob import escape
from itertools import pairwise

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest

from .setup import Setup


def choose_layers(setup: Setup, aliases: dict[str, str], outputs: list[str]) -> list[str]:
    """Returns the tensors that `collect.layers` matches by name or alias, less the outputs, which are always kept."""
    selected: set[str] = set()
    for pattern in setup.collect.layers:
        matched = _matching(pattern, aliases)
        if not matched and pattern != "*":
            raise BadInput(
                f"collect.layers: no tensor of {setup.model} matches {pattern}; {suggest(pattern, aliases)}",
                "unknown_name",
            )
        selected.update(matched)
    selected.difference_update(outputs)
    return [name for name in aliases if name in selected]


def _matching(pattern: str, aliases: dict[str, str]) -> list[str]:
    """Returns the names that a pattern matches.

    It is tried as an exact name first, then as a glob whose brackets are part of a name, and last as a whole glob.
    """
    for glob in [pattern] if pattern == "*" else [escape(pattern), pattern.replace("[", "[[]"), pattern]:
        names = [
            name for name, alias in aliases.items() if fnmatchcase(name, glob) or fnmatchcase(alias, glob.lstrip("/"))
        ]
        if names:
            return names
    return []


def outputs_before(order: list[str], outputs: list[str], kept: list[str]) -> dict[str, str]:
    """Maps each output in the middle of the graph to the next tensor that is kept.

    Outputs are recorded apart from dumps, so this is what puts them back in the graph's order.
    """
    wanted, final = set(kept), set(outputs)
    names = [name for name in order if name in wanted]
    return {name: after for name, after in pairwise(names) if name in final}

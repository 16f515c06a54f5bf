"""Chooses the tensors that a run dumps."""

from fnmatch import fnmatchcase
from glob import escape
from itertools import pairwise

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest

from .setup import Setup


def choose_layers(setup: Setup, aliases: dict[str, str], outputs: list[str]) -> list[str]:
    """The tensors that `collect.layers` matches by name or by alias, but for the outputs, which are always kept."""
    chosen: set[str] = set()
    for pattern in setup.collect.layers:
        matched = _matching(pattern, aliases)
        if not matched and pattern != "*":
            raise BadInput(f"collect.layers: no tensor of {setup.model} matches {pattern}; {suggest(pattern, aliases)}")
        chosen.update(matched)
    chosen.difference_update(outputs)
    return [name for name in aliases if name in chosen]


def _matching(pattern: str, aliases: dict[str, str]) -> list[str]:
    """Takes the pattern as a name if there is one, else its brackets as a name's, and only then as a glob's."""
    for glob in [pattern] if pattern == "*" else [escape(pattern), pattern.replace("[", "[[]"), pattern]:
        found = [
            name for name, alias in aliases.items() if fnmatchcase(name, glob) or fnmatchcase(alias, glob.lstrip("/"))
        ]
        if found:
            return found
    return []


def outputs_before(order: list[str], outputs: list[str], kept: list[str]) -> dict[str, str]:
    """Outputs are recorded apart from dumps. For one in the middle of the graph, this is the next tensor kept."""
    wanted, final = set(kept), set(outputs)
    names = [name for name in order if name in wanted]
    return {name: after for name, after in pairwise(names) if name in final}

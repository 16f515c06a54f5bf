"""Finds the fewest nodes of a graph that still show a failure, and tells whether two failures are the same."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from .diff_values import INFINITE

MOST_PRUNED = 60  # nodes, since doing without each one costs a check
# A part's error is the model's if it is at least this share of that, or at least this large.
LEAST_SHARE = 0.05
LARGE_ERROR = 0.005
MOST_CANDIDATES = 3

Nodes = frozenset[int]
Parents = Sequence[Collection[int]]  # of each node. Nodes are numbered so that each comes after its parents
# Runs some nodes as a model. Returns None if it does not show the failure, and else the nodes whose outputs are wrong,
# of which there are none if it did not get as far as outputs.
Check = Callable[[Nodes], Nodes | None]


@dataclass(frozen=True)
class Reduced:
    nodes: Nodes
    is_minimal: bool  # the failure goes if any one node does
    is_the_cause: bool = True  # most of the model's error goes if these nodes give the right values


def find_cause(
    parents: Parents, errors: Mapping[int, float], check: Check, errors_of: Callable[[Nodes], Mapping[int, float]]
) -> Reduced:
    """Reduces a graph whose outputs have `errors`, by node, to the nodes that cause most of that.

    An inner tensor may be far off and do no harm, as when rounding flips a Floor. So the rest of the model is run
    without the nodes that were found, which `errors_of` does. If that is nearly as wrong, the search goes on in it.
    """
    whole, outputs, candidates = max(errors.values()), set(errors), []
    rest = frozenset(range(len(parents)))
    for _ in range(MOST_CANDIDATES):
        before = max(errors.values())
        found = reduce(parents, frozenset(node for node in errors if errors[node] >= whole / 2), check, rest)
        parents = [set(of_node) - found.nodes for of_node in parents]
        rest = frozenset(ancestors(parents, outputs := outputs - found.nodes))
        errors = errors_of(rest) if rest else {}
        if (after := max(errors.values(), default=0)) < whole / 2:
            return found
        candidates.append((before - after, found))
    return replace(max(candidates, key=lambda candidate: candidate[0])[1], is_the_cause=False)


def reduce(parents: Parents, wrong: Nodes, check: Check, among: Nodes | None = None) -> Reduced:
    """Reduces a graph, or the nodes `among` it, that is known to fail, with `wrong` as its check would give it.

    It finds the last node that the failure needs, then how far back from that it must reach, and then drops the nodes
    between that it can do without.
    """
    cached = functools.cache(check)
    last, failing = _last_needed(parents, wrong, cached, among or frozenset(range(len(parents))))
    nearest = [node for node in ancestors(parents, [last]) if node in failing]
    order = nearest + sorted(failing.difference(nearest), reverse=True)
    needed = order[: _shortest_start(order, lambda nodes: cached(frozenset(nodes)) is not None)]
    nodes, between = frozenset(needed), needed[-2:0:-1]
    if len(between) > 2:  # mostly, only those on a path between the two ends matter
        on_a_path = frozenset(node for node in nodes if needed[-1] in ancestors(parents, [node]))
        nodes = on_a_path if last in on_a_path and cached(on_a_path) is not None else nodes
    between = [node for node in between if node in nodes]
    for node in between[:MOST_PRUNED]:
        nodes = nodes - {node} if cached(nodes - {node}) is not None else nodes
    return Reduced(nodes, len(between) <= MOST_PRUNED)


def ancestors(parents: Parents, nodes: Iterable[int]) -> list[int]:
    """Returns the nodes and all that they depend on, the nearest first."""
    found = list(nodes)
    seen = set(found)
    for node in found:
        found += sorted(new := set(parents[node]) - seen, reverse=True)
        seen |= new
    return found


def _last_needed(parents: Parents, wrong: Nodes, check: Check, failing: Nodes) -> tuple[int, Nodes]:
    """Bisects for the first node with which the failure appears. Returns it with the last set that was seen to fail.

    Every tensor that leaves a part is one of its outputs, so a fault in a branch shows wherever the part ends. Each
    wrong output narrows the search to its ancestors.
    """

    def suspects_in(part: Sequence[int], wrong: Nodes) -> list[int]:
        wrong = wrong.intersection(part)  # a check may have had to add nodes
        return sorted(ancestors(parents, [min(wrong)])) if wrong else list(part)

    cleared: set[int] = set()
    suspects = suspects_in(sorted(failing), wrong)
    while len(left := [node for node in suspects if node not in cleared]) > 1:
        part = suspects[: suspects.index(left[len(left) // 2 - 1]) + 1]
        if (found := check(frozenset(part))) is None:
            cleared.update(part)
        else:
            failing, suspects = frozenset(part), suspects_in(part, found)
    return (left or suspects)[-1], failing


def _shortest_start(order: Sequence[int], fails: Callable[[Sequence[int]], bool]) -> int:
    """Returns the length of the shortest start of `order` that fails. The whole does, and a short one is likely."""
    low, high = 0, 1
    while high < len(order) and not fails(order[:high]):
        low, high = high, min(2 * high, len(order))
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fails(order[:middle]) else (middle, high)
    return high


def words_of(message: str, names: Iterable[str]) -> set[str]:
    """Returns the words of an error, without what varies from part to part: numbers, addresses and the model's names.

    A part has the same failure if it has no word that the model's error lacks. Of a crash only the signal counts, and
    for an abort what was said last.
    """
    head, _, printed = message.partition("; its last output: ")
    said = [line for line in printed.split(" | ") if not line.startswith("Fatal Python error")]
    text = " ".join([head, *said[-1:]]) if "SIGABRT" in head else head.removesuffix("; it printed nothing")
    for name in sorted((name for name in names if name and name in text), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z]){re.escape(name)}(?![A-Za-z])\w*", " ", text)
    return set(re.findall(r"[A-Za-z_]\w*", re.sub(r"\b(0x[0-9a-fA-F]+|[0-9a-f]{8,}|tmp\w+|\d\w*)\b", " ", text)))


def alike_errors(errors: Mapping[str, float], original: float) -> list[str]:
    """Returns the outputs whose error could be the model's: NaN for NaN, and otherwise one that is not far smaller."""
    least = INFINITE if original == INFINITE else min(LEAST_SHARE * original, LARGE_ERROR)
    return [name for name, error in errors.items() if error >= least]

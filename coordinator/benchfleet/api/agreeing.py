"""The agreement of two runs over their samples, which are fetched side by side."""

from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

from numpy.typing import NDArray

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal

from ..analysis.diff_values import Tolerance
from ..analysis.samples import Agreement, Tally
from ..formats.bodies import read_answers

Values = Mapping[str, NDArray[Any]]
Pair = Callable[[str, Values, Values], tuple[NDArray[Any], NDArray[Any]] | None]  # A's output, and B's for it


def agreement(
    a: Journal, b: Journal, pair: Pair, tolerance: Tolerance, shares: Mapping[str, float], any_inputs: bool
) -> list[Agreement]:
    """For each of A's outputs. `shares` has the least percentages: of `samples` within tolerance, and of `top1`."""
    tallies: dict[str, Tally] = {}
    for first, second in zip_longest(read_answers(a), read_answers(b)):
        if not (first and second and first.name == second.name):
            names = [each.name if each else "no more" for each in (first, second)]
            raise BadInput(f"the runs had different samples: A has {names[0]} where B has {names[1]}")
        if first.inputs != second.inputs and not any_inputs:
            raise BadInput(f"the sample {first.name} had other values in B; if that is meant, pass --any-inputs")
        for name in first.outputs:
            tally = tallies.setdefault(name, Tally(tolerance))
            if both := pair(name, first.outputs, second.outputs):
                tally.add(first.name, *both)
    found = [
        tally.conclude(name, shares.get("samples", 100), shares.get("top1"))
        if tally.count
        else Agreement(name, 0, None, None, None, None, None, None, [])
        for name, tally in tallies.items()
    ]
    if "top1" in shares and all(each.top1_percent is None for each in found):
        raise BadInput("tolerance.top1 cannot be checked: no output that both runs have is a score for each class")
    return found

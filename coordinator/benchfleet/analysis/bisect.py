"""Finds the version at which something got worse, by comparing versions two at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ..results.comparison import CellComparison


class Unusable(Exception):
    """Some versions of a comparison cannot be installed or run. They are skipped."""

    def __init__(self, *versions: int) -> None:
        self.versions = versions


@dataclass(frozen=True)
class Change:
    """How a later version compares with an earlier one. `worse` is None if that could not be told.

    Sizes add up along the versions, as the logarithms of ratios do.
    """

    worse: bool | None
    size: float

    @staticmethod
    def of(cell: CellComparison) -> "Change":
        return Change({"slower": True, "pass": False}.get(cell.verdict), math.log(cell.ratio or 1))


@dataclass(frozen=True)
class Outcome:
    """Why the search ended, and the two versions that it compared last."""

    reason: Literal["confirmed", "unconfirmed", "ends_alike", "ends_unclear", "too_few"]
    good: int | None = None
    bad: int | None = None


Compare = Callable[[int, int], Change]


def bisect(count: int, compare: Compare, confirm: Compare) -> Outcome:
    """Searches versions that are numbered from 0. `confirm` compares the last two neighbours afresh.

    It goes into the half that has the larger share of the change, and not by a step's verdict. That way a step that is
    too near the margin still tells the way, and a creep does not hide a jump.
    """
    usable = list(range(count))
    suspects, size = list(usable), None  # from the good version to the bad one, and the change between those two
    while len(suspects) >= 2:
        good, bad, middle = suspects[0], suspects[-1], len(suspects) // 2
        try:
            if size is None:
                if not (ends := compare(good, bad)).worse:
                    return Outcome("ends_unclear" if ends.worse is None else "ends_alike", good, bad)
                size = ends.size
            elif len(suspects) == 2:
                return Outcome("confirmed" if confirm(good, bad).worse else "unconfirmed", good, bad)
            elif (first_half := compare(good, suspects[middle]).size) > size / 2:
                suspects, size = suspects[: middle + 1], first_half
            else:
                suspects, size = suspects[middle:], size - first_half
        except Unusable as unusable:
            usable = [version for version in usable if version not in unusable.versions]
            if good in usable and bad in usable:
                suspects = [version for version in suspects if version in usable]
            else:
                suspects, size = list(usable), None
    return Outcome("too_few")

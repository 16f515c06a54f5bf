"""Accuracy against labels, and agreement between two runs, over samples that come one at a time."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchfleet_protocol.words import suggest

from ..results import Answer, Metric
from ..units import format_shape
from .diff_values import Tolerance, compare

WORST = 10


def scores(values: NDArray[Any]) -> NDArray[np.float64] | None:
    """If it is a score for each class."""
    is_index = values.dtype.kind in "iu" and values.dtype.itemsize > 2  # such as TopK gives
    is_vector = values.dtype.kind not in "Ob" and not is_index and values.size > 1 and values.size in values.shape
    return values.reshape(-1).astype(np.float64) if is_vector else None


def accuracy(answers: Iterable[Answer], output: str | None) -> dict[str, Metric]:
    """Of equal scores the first class wins, as with argmax. Raises ValueError, which names the sample."""
    count, right = 0, {1: 0, 5: 0}
    for answer in answers:
        if output not in answer.outputs and (output or len(answer.outputs) != 1):
            told = f"there is no output {output}" if output else "say which output has the classes"
            raise ValueError(f"data.output: {told}; {suggest(output or '', answer.outputs)}")
        values, label = answer.outputs[output or next(iter(answer.outputs))], answer.label or 0
        count += 1
        if values.size == 1 and values.dtype.kind in "iu":  # the class itself
            right = {1: right[1] + (values.item() == label)}
        elif (found := scores(values)) is None or label >= len(found):
            what = f"has the label {label}, but its output is {format_shape(values.shape)} of {values.dtype}"
            raise ValueError(f"the sample {answer.name} {what}; it needs a score for each class, counted from 0")
        elif not np.isnan(found).any():
            rank = int((found > found[label]).sum() + (found[:label] == found[label]).sum())
            right = {top: so_far + (rank < top) for top, so_far in right.items()}
    return {f"top{top}_percent": Metric(100 * each / count, "%", "higher") for top, each in right.items()}


@dataclass(frozen=True)
class WorstSample:
    name: str
    ok: bool
    cosine: float | None
    max_abs: float | None
    top1_agrees: bool | None
    note: str | None


@dataclass(frozen=True)
class Agreement:
    """Of one output. `within_percent` of the samples are within the tolerance."""

    name: str
    count: int
    ok: bool | None
    within_percent: float | None
    top1_percent: float | None
    mean_cosine: float | None
    min_cosine: float | None
    max_abs: float | None
    worst: list[WorstSample]


@dataclass
class Tally:
    tolerance: Tolerance
    count: int = 0
    judged: int = 0
    within: int = 0
    ranked: int = 0
    same_top: int = 0
    cosines: int = 0
    cosine_sum: float = 0.0
    min_cosine: float | None = None
    max_abs: float | None = None
    worst: list[tuple[Any, ...]] = field(default_factory=list)

    def add(self, sample: str, a: NDArray[Any], b: NDArray[Any]) -> None:
        found, first, second, same = compare(sample, a, b, self.tolerance), scores(a), scores(b), None
        self.count, self.judged = self.count + 1, self.judged + (found.ok is not None)
        self.within += bool(found.ok)
        if first is not None and second is not None:
            same = bool(first.argmax() == second.argmax() and not (np.isnan(first).any() or np.isnan(second).any()))
            self.ranked, self.same_top = self.ranked + 1, self.same_top + same
        if found.cosine is not None:
            self.cosines, self.cosine_sum = self.cosines + 1, self.cosine_sum + found.cosine
            self.min_cosine = min(found.cosine, 1 if self.min_cosine is None else self.min_cosine)
        if found.max_abs is not None:
            self.max_abs = max(found.max_abs, self.max_abs or 0)
        note = f"{found.nan} NaN or infinite" if found.nan else found.note
        entry = WorstSample(sample, found.ok is not False, found.cosine, found.max_abs, same, note)
        badness = not entry.ok, found.nan > 0, -(found.cosine or 0), same is False, -self.count
        (heapq.heappush if len(self.worst) < WORST else heapq.heappushpop)(self.worst, (*badness, entry))

    def conclude(self, name: str, least_within: float, least_top1: float | None) -> Agreement:
        """Integers of unknown scale can be judged only by their top class."""
        within = 100 * self.within / self.count if self.judged else None
        top1 = 100 * self.same_top / self.count if self.ranked == self.count else None
        limits = (within, least_within), (top1, least_top1)
        verdicts = [value >= least - 1e-9 for value, least in limits if value is not None and least is not None]
        mean = self.cosine_sum / self.cosines if self.cosines else None
        worst = [each[-1] for each in sorted(self.worst, reverse=True)]
        ok = all(verdicts) if verdicts else None
        return Agreement(name, self.count, ok, within, top1, mean, self.min_cosine, self.max_abs, worst)

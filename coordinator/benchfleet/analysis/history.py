"""Since when? A series for each class of device and sweep point, with the steps in it and what changed at each."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import median, median_low

import numpy as np

from ..results import Job, Run
from ..results.history import HistoryEntry, Series, Step
from .cells import point_of
from .conditions import device_class, differences, of_runs
from .metrics import MetricSelector, select_metric

LEAST_NOISE = 0.005
SHORT, MOST_NOISE = 8, 0.1  # in a shorter series most differences may be steps, so its noise is capped


def find_steps(values: Sequence[float], margin: float) -> list[int]:
    """Where each new level starts, in a series of logarithms: the best step function, with a price on each step."""
    if len(values) < 3:
        return []
    # From neighbours' differences, which a few steps do not disturb.
    noise = max(1.4826 * median_low(abs(b - a) for a, b in pairwise(values)) / math.sqrt(2), LEAST_NOISE)
    noise = min(noise, MOST_NOISE) if len(values) < SHORT else noise
    price = noise**2 * (6 + 2 * math.log(len(values)))
    # One odd job between two that agree is no step.
    smooth = np.array([values[0], *(median(values[at - 1 : at + 2]) for at in range(1, len(values) - 1)), values[-1]])
    sums, squares = (np.concatenate([[0], np.cumsum(each)]) for each in (smooth, smooth**2))
    best, previous = np.zeros(len(values) + 1), [0]
    for end in range(1, len(values) + 1):
        costs = (
            best[:end] + price + squares[end] - squares[:end] - (sums[end] - sums[:end]) ** 2 / np.arange(end, 0, -1)
        )
        previous.append(int(costs.argmin()))
        best[end] = costs.min()
    bounds = [len(values)]
    while bounds[0]:
        bounds.insert(0, previous[bounds[0]])
    while sizes := [abs(each) for each in _sizes(values, bounds)]:
        if min(sizes) > math.log1p(margin):
            break
        del bounds[1 + sizes.index(min(sizes))]
    return bounds[1:-1]


def _sizes(values: Sequence[float], bounds: Sequence[int]) -> list[float]:
    levels = [median(values[start:end]) for start, end in pairwise(bounds)]
    return [after - before for before, after in pairwise(levels)]


def series(jobs: Sequence[Job], metric: str, margin: float, by: str | None = None) -> list[Series]:
    """`jobs` are the oldest first."""
    chosen = select_metric(metric, [run for job in jobs for run in job.runs])
    found: dict[tuple[str, str], dict[int, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for number, job in enumerate(jobs):
        for run in job.runs:
            if chosen.log_cost(run) is not None:
                found[device_class(run, by), point_of(run)][number].append(run)
    return [
        _series(name, [(jobs[at], runs) for at, runs in each.items()], chosen, margin)
        for (name, _), each in found.items()
    ]


def _series(name: str, measured: list[tuple[Job, list[Run]]], chosen: MetricSelector, margin: float) -> Series:
    values = [median(chosen.log_costs(runs)) for _, runs in measured]
    entries = [
        HistoryEntry(job.id, job.created_at, chosen.value(value), len(runs), job.tags)
        for (job, runs), value in zip(measured, values, strict=True)
    ]
    bounds, steps = [0, *find_steps(values, margin), len(values)], []
    for since, start, end, size in zip(bounds, bounds[1:], bounds[2:], _sizes(values, bounds), strict=False):
        before, after = (
            {
                **of_runs(runs),
                **{f"tags.{key}": text for key, text in job.tags.items()},
                "devices": sorted({str(run.device) for run in runs}),
            }
            for job, runs in measured[start - 1 : start + 1]
        )
        entry, changes = entries[start], differences(before, after, same_unit=False)
        steps.append(
            Step(
                entry.job,
                entries[start - 1].job,
                entry.created_at,
                math.exp(size),
                min(start - since, end - start) > 1,
                changes,
            )
        )
    first = measured[0][1][0]
    return Series(name, first.case, first.params, chosen.unit, entries, steps)

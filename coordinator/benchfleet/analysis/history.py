"""Follows a metric over jobs: a series for each class of device and sweep point, with its steps and their causes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import median, median_low

import numpy as np

from ..results import Job, Run
from ..results.history import HistoryEntry, Series, Step
from .cells import point_key
from .conditions import device_class, differences, typical_conditions
from .metrics import MetricSelector, select_metric

LEAST_NOISE = 0.005
# In a series shorter than this most differences may be steps, so its noise is capped.
SHORT = 8
MOST_NOISE = 0.1


def find_steps(values: Sequence[float], margin: float) -> list[int]:
    """Returns where each new level starts, in a series of logarithms.

    It fits a step function by least squares with a penalty for each step, and then drops the steps within the margin.
    """
    if len(values) < 3:
        return []
    # From neighbours' differences, which a few steps do not disturb.
    noise = max(1.4826 * median_low(abs(b - a) for a, b in pairwise(values)) / math.sqrt(2), LEAST_NOISE)
    noise = min(noise, MOST_NOISE) if len(values) < SHORT else noise
    penalty = noise**2 * (6 + 2 * math.log(len(values)))
    # One odd job between two that agree is no step.
    smooth = np.array([values[0], *(median(values[at - 1 : at + 2]) for at in range(1, len(values) - 1)), values[-1]])
    sums, squares = (np.concatenate([[0], np.cumsum(terms)]) for terms in (smooth, smooth**2))
    best = np.zeros(len(values) + 1)  # the least cost of the values before each place
    previous = [0]  # where the last level starts, in that fit
    for end in range(1, len(values) + 1):
        costs = (
            best[:end] + penalty + squares[end] - squares[:end] - (sums[end] - sums[:end]) ** 2 / np.arange(end, 0, -1)
        )
        previous.append(int(costs.argmin()))
        best[end] = costs.min()
    bounds = [len(values)]
    while bounds[0]:
        bounds.insert(0, previous[bounds[0]])
    while sizes := [abs(size) for size in _step_sizes(values, bounds)]:
        if min(sizes) > math.log1p(margin):
            break
        del bounds[1 + sizes.index(min(sizes))]
    return bounds[1:-1]


def _step_sizes(values: Sequence[float], bounds: Sequence[int]) -> list[float]:
    levels = [median(values[start:end]) for start, end in pairwise(bounds)]
    return [after - before for before, after in pairwise(levels)]


def series(jobs: Sequence[Job], metric: str, margin: float, by: str | None = None) -> list[Series]:
    """Returns a series for each class of device and sweep point. `jobs` must have the oldest first."""
    selector = select_metric(metric, [run for job in jobs for run in job.runs])
    groups: dict[tuple[str, str], dict[int, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for number, job in enumerate(jobs):
        for run in job.runs:
            if selector.log_cost(run) is not None:
                groups[device_class(run, by), point_key(run)][number].append(run)
    return [
        _series(name, [(jobs[at], runs) for at, runs in by_job.items()], selector, margin)
        for (name, _), by_job in groups.items()
    ]


def _series(name: str, measured: list[tuple[Job, list[Run]]], selector: MetricSelector, margin: float) -> Series:
    values = [median(selector.log_costs(runs)) for _, runs in measured]
    entries = [
        HistoryEntry(job.id, job.created_at, selector.value(value), len(runs), job.tags)
        for (job, runs), value in zip(measured, values, strict=True)
    ]
    bounds = [0, *find_steps(values, margin), len(values)]
    steps = []
    for since, start, end, size in zip(bounds, bounds[1:], bounds[2:], _step_sizes(values, bounds), strict=False):
        before, after = (
            {
                **typical_conditions(runs),
                **{f"tags.{key}": text for key, text in job.tags.items()},
                "devices": sorted({str(run.device) for run in runs}),
            }
            for job, runs in measured[start - 1 : start + 1]
        )
        entry = entries[start]
        changes = differences(before, after, same_device=False)
        steps.append(
            Step(
                job=entry.job,
                previous=entries[start - 1].job,
                created_at=entry.created_at,
                ratio=math.exp(size),
                confirmed=min(start - since, end - start) > 1,
                changes=changes,
            )
        )
    first = measured[0][1][0]
    return Series(name, first.case, first.params, selector.unit, entries, steps)

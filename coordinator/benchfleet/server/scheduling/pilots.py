"""Sets the length of a comparison's runs: a pilot's own, and for any other run what its cell's pilots call for.

Lengths are not stored. They follow from the pilots' stored results, so a restart arrives at the same ones.
"""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.messages import Task
from benchfleet_protocol.requests import Point

from ...analysis import launch_length
from ...analysis.launch_length import PAIR_LIMIT, Length
from ...results import ComparisonConfig, RunResult
from ...store import jobs, queue
from ...store.changes import PILOT, OpenJob, OpenRun
from ...store.database import Store


def _with_length(task: Task, length: Length, **conditions: Any) -> Task:
    """Returns the task with another length, in its settings and in the conditions that its result will state."""
    stated = task.settings["conditions"]
    conditions = {**stated, **conditions, "timing": stated["timing"] | asdict(length)}
    timing = task.settings["timing"] | asdict(length)
    return replace(task, settings=task.settings | {"timing": timing, "conditions": conditions})


def shortened(runs: Iterable[OpenRun]) -> list[OpenRun]:
    """Returns the runs, of which each pilot has a short timing pass. Its other passes stay, to count in its time."""

    def pilot(task: Task) -> Task:
        return _with_length(replace(task, settings=task.settings | {"pilot": True}), launch_length.PILOT)

    return [replace(run, task=pilot(run.task)) if run.origin and run.origin.repeat == PILOT else run for run in runs]


def _tasks_after(pilots: list[RunResult], sides: list[Point], config: ComparisonConfig) -> list[Task]:
    tasks = [point.task for point in sides]
    time_limits = [task.timeout_s for task in tasks if not task.progress_renews]  # those that the spec sets
    length = launch_length.choose(pilots, config, min(time_limits, default=None))
    limit = {PAIR_LIMIT: launch_length.pair_limit(pilots, length, config)} if sides[0].open_pairs else {}
    return [_with_length(task, length, **limit) for task in tasks]


def cell_tasks(
    store: Store, job: str, points: list[Point], point: int, device: str, latest: RunResult | None = None
) -> dict[int, Task]:
    """Returns, by point, the tasks of the pair that `point` belongs to on a device.

    They are as submitted unless both pilots have succeeded. `latest` is a pilot's result that is not yet stored.
    """
    first = point // 2 * 2
    sides = points[first : first + 2]
    pilots = [serde.load(RunResult, result) for result in jobs.pilot_results(store, job, first, device)]
    pilots += filter(None, [latest])
    tasks = [side.task for side in sides]
    if len(pilots) == len(sides):
        with contextlib.suppress(ArithmeticError, ValueError, LookupError):  # a plug-in may report any figures
            tasks = _tasks_after(pilots, sides, serde.load(ComparisonConfig, jobs.gate(store, job)))
    return dict(enumerate(tasks, first))


def open_job(store: Store, job: str) -> tuple[OpenJob, list[OpenRun]]:
    """Reads a job back for the scheduler, with the lengths of its runs."""
    info, runs = queue.open_job(store, job)
    if not jobs.gate(store, job):
        return info, runs
    tasks = functools.cache(functools.partial(cell_tasks, store, job, queue.job_and_points(store, job)[1]))

    def with_length(run: OpenRun) -> OpenRun:
        assert run.origin
        return replace(run, task=tasks(run.origin.point, min(run.pool, default=""))[run.origin.point])

    return info, shortened(map(with_length, runs))

"""Makes a comparison's runs: its pilots, its first pairs, and further pairs. Its points are A, B, A, B, ..."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.requests import MAX_RUNS, Plan
from benchfleet_protocol.util.logs import Log

from ...analysis.launch_length import needs_pilots
from ...results import ComparisonConfig, Device, Run, RunResult
from ...store import jobs, queue
from ...store.changes import PILOT, OpenRun, Placed, RunChanged, RunsAdded
from ...store.database import Store
from . import pilots
from .placement import place
from .scheduler import Action, Scheduler
from .state import FinishedAttempt

NewId = Callable[[], str]
Event = Callable[[Scheduler, float], list[Action]]


def _pairs(point: int, device: str, numbers: range, new_id: NewId) -> Iterator[Placed]:
    """Yields the two runs of each numbered pair, in random order. `point` is that of A."""
    for number in numbers:
        ids = new_id(), new_id()
        first = int(ids[0], 16) % 2  # a coin, since ids are random
        for follows, side in enumerate((first, 1 - first)):
            yield Placed(ids[follows], point + side, frozenset([device]), number, bool(follows))


def place_pairs(plan: Plan, devices: list[Device], new_id: NewId) -> tuple[list[Placed], list[str]]:
    """Returns a comparison's first runs, and notes on what was left out. Both sides of a pair share one device."""
    from ...analysis.compare import SIDE, interim_sample_sizes

    try:
        config = serde.load(ComparisonConfig, plan.gate)
    except serde.Malformed as error:
        raise BadInput(f"the comparison is malformed: {error}", "invalid_value") from None
    if [point.params.get(SIDE) for point in plan.points] != ["A", "B"] * (len(plan.points) // 2) or config.pairs < 2:
        raise BadInput(
            "the comparison is malformed: it needs two pairs or more, of points A and B in turn", "invalid_value"
        )
    runs: list[Placed] = []
    notes: dict[str, None] = {}
    for number in range(0, len(plan.points), 2):
        sides = plan.points[number : number + 2]
        either_shares = any(point.task.shares_host for point in sides)  # then both are placed on CPU sets
        a, b = (replace(point, task=replace(point.task, shares_host=either_shares)) for point in sides)
        for_b, left_out = place(replace(plan, points=[replace(b, pick="all", repeats=1)]), devices, new_id)
        able_to_run_b = [device for device in devices if any(device.name in run.pool for run in for_b)]
        try:
            pools, notes_on_a = place(replace(plan, points=[replace(a, repeats=1)]), able_to_run_b, new_id)
        except LabError as error:
            raise LabError(f"of the devices that can run B, none can run A: {error}", error.code) from None
        for_a, _ = place(replace(plan, points=[replace(a, repeats=1)]), devices, new_id)
        if only_a := [min(run.pool) for run in for_a if not any(device.name in run.pool for device in able_to_run_b)]:
            raise LabError(  # a pass on the others would read as a pass on these
                f"{', '.join(only_a[:5])} can run A but not B{f' ({left_out[0]})' if left_out else ''}\n"
                "Leave such devices out with `on`.",
                "no_device",
            )
        notes |= dict.fromkeys(left_out + notes_on_a)
        states = {device.name: device.state for device in able_to_run_b}
        for pool in (run.pool for run in pools):
            device = min(pool, key=lambda name: (states[name] != "idle", states[name] != "busy", name))
            if needs_pilots(sides, config):
                runs += [Placed(new_id(), number + side, frozenset([device]), PILOT) for side in (0, 1)]
            runs += _pairs(number, device, range(interim_sample_sizes(config.pairs)[0]), new_id)
    if (most := sum(run.repeat == 0 for run in runs) * config.pairs) > MAX_RUNS:
        raise BadInput(
            f"the comparison could come to {most:,} runs, and the limit is {MAX_RUNS:,}; split it", "too_large"
        )
    return sorted(runs, key=lambda run: run.repeat), list(notes)


def on_run_finished(store: Store, finished: FinishedAttempt, new_id: NewId, log: Log) -> Event:
    """Returns the scheduler's event for a finished attempt.

    What a comparison makes of the result happens in the same event. So it never looks finished too soon, and no pair
    starts before its length is set.
    """
    try:
        follow_up = None if finished.error else _follow_up(store, finished, new_id)
    except (ArithmeticError, ValueError, LookupError, TypeError):  # the result counts, whatever statistics make of it
        log.exception("no further pairs", job=finished.job)
        follow_up = None

    def event(scheduler: Scheduler, now: float) -> list[Action]:
        actions = scheduler.finish(finished, now)
        if follow_up and any(isinstance(action, RunChanged) and action.state == "succeeded" for action in actions):
            actions += follow_up(scheduler, now)
        return actions

    return event


def _follow_up(store: Store, finished: FinishedAttempt, new_id: NewId) -> Event | None:
    """Returns the event that sets a cell's length after its pilots, or that adds pairs after an interim analysis."""
    if not (gate := jobs.gate(store, finished.job)):
        return None
    run = queue.attempt(store, finished.attempt)
    is_pilot = run["repeat"] == PILOT
    added = [] if is_pilot else next_pairs(store, finished, serde.load(ComparisonConfig, gate), new_id)
    if not (is_pilot or added):
        return None
    job, points = queue.job_and_points(store, finished.job)
    latest = serde.load(RunResult, finished.result) if is_pilot else None
    tasks = pilots.cell_tasks(store, job.id, points, run["point"], finished.device, latest)
    if is_pilot:
        return lambda scheduler, now: scheduler.replace_tasks(job.id, frozenset([finished.device]), tasks)
    queued = [replace(OpenRun.new(run, points[run.point]), task=tasks[run.point]) for run in added]
    return lambda scheduler, now: [RunsAdded(job.id, added), *scheduler.add(job, queued, now)]


def next_pairs(store: Store, finished: FinishedAttempt, config: ComparisonConfig, new_id: NewId) -> list[Placed]:
    """Returns the runs to add if this attempt completes a comparison's runs on its device, and they decide nothing."""
    from ...analysis.compare import more_pairs

    run_id, point, stored = jobs.paired_runs(store, finished.attempt)
    if sum(run["state"] != "succeeded" for run in stored) > 1:
        return []
    ended: dict[str, Any] = {**(finished.result or {}), "state": "succeeded"}
    runs = [serde.load(Run, {**run, **ended} if run["id"] == run_id else run) for run in stored]
    start = 1 + max(run.repeat for run in runs)
    count = more_pairs(runs, config)
    return list(_pairs(point, finished.device, range(start, start + count), new_id))

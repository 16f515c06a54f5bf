"""Makes a comparison's runs: its first pairs, and those that its results call for. Its points are A, B, A, B, ..."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.requests import MAX_RUNS, Plan
from benchfleet_protocol.util.logs import Log

from ...results import ComparisonConfig, Device, Run
from ...store import jobs, queue
from ...store.changes import OpenRun, Placed, RunChanged, RunsAdded
from ...store.database import Store
from .placement import place
from .scheduler import Action, Scheduler
from .state import FinishedAttempt

NewId = Callable[[], str]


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
            runs += _pairs(number, device, range(interim_sample_sizes(config.pairs)[0]), new_id)
    if (most := len(runs) // interim_sample_sizes(config.pairs)[0] * config.pairs) > MAX_RUNS:
        raise BadInput(
            f"the comparison could come to {most:,} runs, and the limit is {MAX_RUNS:,}; split it", "too_large"
        )
    return sorted(runs, key=lambda run: run.repeat), list(notes)


def on_run_finished(
    store: Store, finished: FinishedAttempt, new_id: NewId, log: Log
) -> Callable[[Scheduler, float], list[Action]]:
    """Returns the scheduler's event for a finished attempt.

    Any further pairs are added in the same event, so that a comparison never looks finished too soon.
    """
    try:
        added = None if finished.error else next_pairs(store, finished, new_id)
    except (ArithmeticError, ValueError, LookupError, TypeError):  # the result counts, whatever statistics make of it
        log.exception("no further pairs", job=finished.job)
        added = None
    if not added:
        return lambda scheduler, now: scheduler.finish(finished, now)
    job, points = queue.job_and_points(store, finished.job)
    queued = [OpenRun.new(run, points[run.point]) for run in added]

    def event(scheduler: Scheduler, now: float) -> list[Action]:
        actions = scheduler.finish(finished, now)
        if any(isinstance(action, RunChanged) and action.state == "succeeded" for action in actions):
            actions += [RunsAdded(job.id, added), *scheduler.add(job, queued, now)]
        return actions

    return event


def next_pairs(store: Store, finished: FinishedAttempt, new_id: NewId) -> list[Placed]:
    """Returns the runs to add if this attempt completes a comparison's runs on its device, and they decide nothing."""
    if not (config := jobs.gate(store, finished.job)):
        return []
    from ...analysis.compare import more_pairs

    run_id, point, stored = jobs.paired_runs(store, finished.attempt)
    if sum(run["state"] != "succeeded" for run in stored) > 1:
        return []
    ended: dict[str, Any] = {**(finished.result or {}), "state": "succeeded"}
    runs = [serde.load(Run, {**run, **ended} if run["id"] == run_id else run) for run in stored]
    start = 1 + max(run.repeat for run in runs)
    count = more_pairs(runs, serde.load(ComparisonConfig, config))
    return list(_pairs(point, finished.device, range(start, start + count), new_id))

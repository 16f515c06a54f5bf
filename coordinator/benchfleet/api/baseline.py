"""Plans a job that measures a new model as a stored job measured its own."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.requests import Plan, Point

from ..analysis import conditions
from ..analysis.cells import point_key
from ..analysis.selector import list_some
from ..analysis.unpaired import ADVISED_RUNS, MIN_RUNS, sides_by_cell
from ..engines.sources import FileResolver
from ..results import OPEN_STATES, Device, Job, Run
from ..server.scheduling.placement import matching, unfit_reason
from ..spec import document
from ..spec.document import Source, Spec
from ..transport.connection import Connection
from . import jobs, submission
from .arguments import Values
from .fleet import list_devices
from .verdicts import like_by

_NOT_INHERITED = "name", "tags", "on", "pick"  # and so `history` does not count a candidate among its baseline's jobs


@contextlib.contextmanager
def prepared(
    connection: Connection, baseline: Job, model: Source, values: Values, allow_unlike: bool, tags: dict[str, str]
) -> Iterator[tuple[Plan, FileResolver]]:
    """Yields the plan of the baseline's points, with another model or spec, on its devices or their like."""
    runs: dict[str, list[Run]] = defaultdict(list)
    for run in _measured(connection, baseline):
        runs[point_key(run)].append(run)
    spec = _spec(baseline, model, values)
    with contextlib.ExitStack() as stack:
        try:
            plan, files = stack.enter_context(submission.prepared(connection, spec))
        except BadInput as error:
            raise error.within(f"with the spec of job {baseline.id[:8]}") from None
        devices = list_devices(connection, "all")
        points = [
            _placed(point, runs[point_key(point)], devices, allow_unlike and "on" in values)
            for point in plan.points
            if point_key(point) in runs
        ]
        if not points:
            raise BadInput(f"B has none of the cases and sweep points of job {baseline.id[:8]}", "not_comparable")
        submission.notify_of_budgets(connection, points)
        yield replace(plan, points=points, tags=plan.tags | tags), files


def _measured(connection: Connection, baseline: Job) -> list[Run]:
    """Returns the runs that succeeded. Refuses a job that cannot be a baseline."""
    name = f"job {baseline.id[:8]}"
    if "imported" in baseline.spec or "a" in baseline.spec or not baseline.spec:
        raise BadInput(f"{name} has no one spec to measure with, as it is a comparison or an import", "unsupported")
    runs = [run for run in baseline.runs if run.state == "succeeded"]
    if baseline.state in OPEN_STATES or not runs:
        raise jobs.no_result(name.removeprefix("job "))
    if (launches := min(len(side) for side, _ in sides_by_cell(runs, []).values())) < MIN_RUNS:
        connection.notify(
            f"warning: {name} has {launches} of the {MIN_RUNS} launches that a verdict on one device needs; "
            f"make a baseline with --repeats {ADVISED_RUNS}"
        )
    return runs


def _spec(baseline: Job, model: Source, values: Values) -> Spec:
    """Returns the baseline's spec with the new model; or, if that is itself a spec, that one."""
    values = {"on": "all", "pick": "all", **values}
    if not isinstance(model, str | PurePath) or str(model).lower().endswith(".toml"):
        return document.read(model, values)
    if len(models := {jobs.model_of(baseline, run) for run in baseline.runs}) > 1:
        message = f"job {baseline.id[:8]} measured {len(models)} models, and one cannot stand for them all"
        raise BadInput(f"{message}; give B as a spec with the same cases", "ambiguous")
    table = {key: value for key, value in baseline.spec.items() if key not in _NOT_INHERITED}
    name = f"{PurePath(model).stem} against {baseline.name}"[:200]
    return document.read(table, {"name": name, **values, "model": model})


def _placed(point: Point, runs: list[Run], devices: list[Device], takes_any: bool) -> Point:
    """Gives a point as many devices of each class as the baseline had, its own ones first."""
    matched, misses = matching(replace(point, on=point.on if point.on != ["all"] else _kinds(runs)), devices)
    fit = [device for device in matched.values() if not unfit_reason(device, point)]
    as_runs = [replace(runs[0], device=each.name, labels=each.labels, conditions=each.facts) for each in fit]
    class_of = like_by(runs + ([run for run in as_runs if "class" in run.labels] or as_runs))
    units = {conditions.unit(run) for run in runs}
    is_held = {device.name: device.state not in ("idle", "busy") for device in fit}
    chosen: list[str] = []
    for name in dict.fromkeys(map(class_of, runs)):
        like = [run for run in as_runs if class_of(run) == name] or as_runs * takes_any
        if not like:
            found = list_some(sorted(set(map(class_of, as_runs)))) or next(iter(misses), "none that can run B")
            raise LabError(
                f"the baseline ran on {name}, and no such device is here (there is {found})\n"
                "To measure on another all the same, name it with `on` and pass `allow_unlike=True`.",
                "no_device",
            )
        like = [run for run in like if not is_held[str(run.device)]] or like
        like.sort(key=lambda run: conditions.unit(run) not in units)
        chosen += [str(run.device) for run in like[: len({run.device for run in runs if class_of(run) == name})]]
    return replace(point, on=list(dict.fromkeys(chosen)), pick="all", repeats=max(point.repeats, MIN_RUNS))


def _kinds(runs: list[Run]) -> list[str]:
    """Returns selectors for every device of the kinds that these runs had. Without them, CPU sets would be left out."""
    return sorted({f"*/{str(run.device).partition('/')[2].partition(':')[0]}*" for run in runs})

"""Comparisons: preparing one, and reading the verdict of one or of two stored jobs."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.journal import DamagedRecord
from benchfleet_protocol.requests import GetJob, ListJobs, Plan, Point
from benchfleet_protocol.util.suggest import suggest

from ..analysis import compare, conditions, diff_times, unpaired
from ..analysis.agreement import UNMATCHED
from ..analysis.compare import SIDE
from ..analysis.history import series
from ..analysis.metrics import OF_SUMMARY, primary_metric, select_metric
from ..analysis.selector import select
from ..engines.base import METRICS
from ..engines.sources import FileResolver
from ..results import ComparisonConfig, Device, Job, Run
from ..results.comparison import CellComparison, Comparison
from ..results.conditions import Difference
from ..results.history import Series
from ..spec.document import Spec
from ..transport.connection import Connection
from . import outputs, pairing
from .client import Client, DamagedJournal
from .tensors import Side


@contextlib.contextmanager
def prepared(
    connection: Connection, a: Spec, b: Spec, gate: ComparisonConfig, rebuild: bool, allow_unlike: bool
) -> Iterator[tuple[Plan, FileResolver]]:
    """A gate without a metric gets the one that A's engine leads with."""
    with pairing.prepared(connection, a, b) as (first, second, sources):
        settings = [point.task.settings for point in first.points]
        known = [*OF_SUMMARY, *(name for each in settings for name in each.get("metrics", METRICS))]
        if gate.metric and not any(fnmatchcase(gate.metric, each) for each in known):
            raise BadInput(f"--metric: there is no {gate.metric}; {suggest(gate.metric, dict.fromkeys(known))}")
        if gate.check_outputs and any(point.task.programs for point in first.points + second.points):
            raise BadInput("--check-outputs compares tensors, and a program gives none")
        gate = replace(gate, metric=gate.metric or settings[0].get("lead", "median"))
        pairs = _pair_up(first, second)
        pairs = [pairing.with_same_inputs(*pair, sources) for pair in pairs] if gate.check_outputs else pairs
        points = [point for pair in pairs for point in _sides(*pair, rebuild, allow_unlike)]
        if rebuild and not any("cache" in point.task.settings for point in points):
            raise BadInput("--rebuild would have no effect: neither side builds an engine")
        if any(point.task.settings["expect"] for point in points):
            connection.notify("[expect] has no part in a comparison's verdict; `benchfleet show` has its checks.")
        name = first.name if first.name == second.name else f"{first.name} vs {second.name}"[:200]
        spec = {"a": first.spec, "b": second.spec}
        yield Plan(name, points, spec, first.tags | second.tags, first.priority, gate=serde.dump(gate)), sources


def _pair_up(first: Plan, second: Plan) -> list[tuple[Point, Point]]:
    a, b = (
        {json.dumps([each.case, each.params], sort_keys=True): each for each in plan.points} for plan in (first, second)
    )
    for key in a.keys() ^ b.keys():
        point = a.get(key) or b[key]
        what = " ".join([point.case or "", *(f"{name}={value}" for name, value in point.params.items())]).strip()
        raise BadInput(
            f"A and B must have the same cases and sweeps, but only {'A' if key in a else 'B'} has "
            f"{what or 'none'}\nSetting a key for one side takes it out of that side's sweep."
        )
    return [(a[key], b[key]) for key in a]


def _sides(a: Point, b: Point, rebuild: bool, allow_unlike: bool) -> list[Point]:
    """A spec's `repeats` is for `run`: here pairs take its place."""
    kinds = [kind for kind in a.kinds if kind in b.kinds]
    if not kinds:
        raise BadInput(f"A needs a {a.kind} device and B a {b.kind} one, and a pair runs on one device")
    if not allow_unlike:
        timings = [
            {f"timing.{key}": value for key, value in (each["timing"] | each.get("cuda", {})).items()}
            for each in (a.task.settings, b.task.settings)
        ]
        _refuse_unlike(conditions.unlike(timings[0], timings[1]))
    sides = []
    for side, point in zip("AB", (a, b), strict=True):
        settings = (
            {**point.task.settings, "cache": False}
            if rebuild and "cache" in point.task.settings
            else point.task.settings
        )
        task, params = replace(point.task, settings=settings), {**point.params, SIDE: side}
        sides.append(replace(point, task=task, params=params, kind=kinds[0], kinds=kinds, wait_s=a.wait_s))
    return sides


def _refuse_unlike(found: Sequence[Difference]) -> None:
    if found:
        told = "; ".join(f"{each.key} is {json.dumps(each.a)} in A and {json.dumps(each.b)} in B" for each in found[:3])
        raise BadInput(f"A and B measure different things: {told}\nPass --allow-unlike to compare them all the same.")


def checked_metric(metric: str | None, runs: Sequence[Run]) -> str:
    metric = metric or primary_metric(runs)
    succeeded = [run for run in runs if run.state == "succeeded"]
    if succeeded and not select_metric(metric, runs).log_costs(runs):
        known = dict.fromkeys(["median", "p99", "throughput", *(name for run in succeeded for name in run.metrics)])
        able = [name for name in known if select_metric(name, runs).log_costs(runs)]
        raise BadInput(f"--metric: no run has a {metric} above 0; {suggest(metric, able)}")
    return metric


def check_group_by(by: str | None, runs: list[Run]) -> None:
    known = dict.fromkeys(key for each in runs for key in [*each.labels, *each.conditions])
    if by and by not in known:
        raise BadInput(f"--group-by: no run has a label or condition called {by}; {suggest(by, known)}")


def history(
    client: Client, name: str, metric: str | None, margin: float = 0.05, by: str | None = None, limit: int = 500
) -> tuple[str, list[Series]]:
    """With the metric that it goes by."""
    call = client._connection.call
    if not (listed := call(ListJobs(limit, name))):
        raise BadInput(f"no job is called {name}; {suggest(name, dict.fromkeys(job.name for job in client.jobs(500)))}")
    jobs = [serde.load(Job, call(GetJob(each["id"]))) for each in reversed(listed) if not each["gate"]]
    runs = [run for job in jobs for run in job.runs]
    metric = checked_metric(metric, runs)
    check_group_by(by, runs)
    if not (found := series(jobs, metric, margin, by)):
        raise BadInput(f"no job called {name} has a run that succeeded, other than in a comparison")
    return metric, found


def of_job(client: Client, job: Job) -> Comparison:
    """The verdict of a job that was submitted as a comparison, from the pairs that it has so far."""
    assert job.gate
    found = compare.paired(job.id, job.runs, job.gate)
    return _in_detail(client, found, job.gate, job.runs, lambda run: bool(run.params[SIDE] == "A"))


def of_stored(
    client: Client,
    a: list[Run],
    b: list[Run],
    gate: ComparisonConfig,
    controls: str | None,
    allow_unlike: bool,
    allow_missing: bool,
) -> Comparison:
    cells = [sides for sides in unpaired.matched(a, b).values() if all(sides)]
    if not cells:
        raise BadInput("the jobs have no device and sweep point in common; `benchfleet show` lists those of each")
    for before, after in [] if allow_unlike else cells:
        if (folded := conditions.of_runs(before)) and (other := conditions.of_runs(after)):
            _refuse_unlike(conditions.unlike(folded, other))
    found = unpaired.compare(
        a, b, gate, _controls(controls, [after[0] for _, after in cells]) if controls else (), allow_missing
    )
    first = {run.id for run in a}
    return _in_detail(client, found, gate, a + b, lambda run: run.id in first)


def _controls(selector: str, runs: list[Run]) -> set[str]:
    devices = {
        str(run.device): Device(
            str(run.device), "idle", {}, run.labels, {key: str(value) for key, value in run.conditions.items()}
        )
        for run in runs
    }
    try:
        chosen = {device.name for device in select(selector, list(devices.values()))}
    except LabError as error:
        raise BadInput(f"--controls: of the devices in both jobs, {str(error).splitlines()[0]}") from None
    if chosen == devices.keys():
        raise BadInput(f"--controls: {selector} matches every device, so none is left to judge")
    return chosen


def _in_detail(
    client: Client, found: Comparison, gate: ComparisonConfig, runs: list[Run], is_a: Callable[[Run], bool]
) -> Comparison:
    """With what its cells' profiles and outputs say."""
    succeeded, cells = {run.id: run for run in runs if run.state == "succeeded"}, []
    for cell in found.cells:
        own = [succeeded[id] for id in cell.runs if id in succeeded]
        a, b = ([run for run in own if is_a(run) == side] for side in (True, False))
        cell = _with_layers(cell, a, b, gate, paired=bool(found.id))
        cells.append(_with_outputs(client, cell, a, b) if gate.check_outputs else cell)
    return replace(compare.conclude(found.id, gate, cells), unmatched=found.unmatched)


def _with_layers(
    cell: CellComparison, a: list[Run], b: list[Run], gate: ComparisonConfig, paired: bool
) -> CellComparison:
    """A cell of several devices has none: its launches are not of one kind."""
    if paired:
        pairs = compare.whole_pairs(a + b)
        a, b = [first for first, _ in pairs], [second for _, second in pairs]
    if not (a and b and all(run.profile for run in a + b)) or len({run.device for run in a + b}) > 1:
        return cell
    profiles = [run.profile or [] for run in a], [run.profile or [] for run in b]
    return replace(cell, layers=diff_times.changes(*profiles, paired, compare.confidence_of(gate)))


def _with_outputs(client: Client, cell: CellComparison, a: list[Run], b: list[Run]) -> CellComparison:
    """By the first runs on each device."""
    first, second = ({run.device: run for run in reversed(side)} for side in (a, b))
    devices, doubt = sorted(first.keys() & second.keys(), key=str), None
    for device in devices:
        try:
            agree, note = _check_outputs(
                *(Side(run, client._result(run.id)) for run in (first[device], second[device]))
            )
        except (BadInput, DamagedJournal, DamagedRecord) as error:
            agree, note = None, str(error).splitlines()[0]
        if agree is False:
            return replace(cell, outputs_agree=False, note=note)
        doubt = doubt or note
    if doubt:
        return replace(cell, outputs_inconclusive=True, note=f"outputs cannot be checked: {doubt}")
    return replace(cell, outputs_agree=True) if devices else cell


def _check_outputs(a: Side, b: Side) -> tuple[bool | None, str | None]:
    rules = outputs.rules_for(a, b, {})
    judged = outputs.conclude(outputs.check(a, b, {}, rules), rules, a.has_samples)
    hint = (
        ""
        if a.has_samples or a.has_real_inputs
        else ". The inputs were generated; give real ones with --input or [data]"
    )
    for each in judged:
        if each.ok is False:
            ids = f"{a.run.id[:8]} {b.run.id[:8]}"
            return (
                False,
                f"the output {each.name} differs: {each.reason}{hint}. See `benchfleet diff {ids}`, or `explain`",
            )
    for each in judged:
        if each.reason == UNMATCHED and len(b.outputs) < len(a.outputs):
            return False, f"B has no output {each.name}"
        if each.ok is None:
            return None, f"there is nothing to compare in {each.name}: {each.reason}{hint}"
    return (True, None) if judged else (None, "the runs have no outputs")

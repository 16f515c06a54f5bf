"""Prepares a spec on the client, and hands it to the coordinator."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput, LabError, WaitTimeout
from benchfleet_protocol.messages import DeviceId
from benchfleet_protocol.requests import Cancel, Plan, Point, Submit
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import new_id

from ..analysis import launch_length
from ..engines.sources import FileResolver
from ..journal.settings import TaskSettings
from ..results.jobs import ComparisonConfig, DryRun, PlannedRun
from ..server.replies import Submitted
from ..spec import document
from ..spec.document import Source, Spec
from ..spec.plan import make_plan
from ..transport.connection import Connection, Need
from .arguments import Sweep, Values
from .jobs import claim

STARTUP_S = 0.5  # to start a runner and load a small model


def within_host(selector: str) -> str:
    """Returns the terms of a selector that choose among a host's devices, such as `kind=cuda` or `*/cuda:1`."""
    terms = [re.sub(r"^[^=/]*/", "*/", term.strip()) for term in selector.split(",")]
    return ",".join(term for term in terms if re.match(r"kind *!?=|\*/", term)) or "all"


@contextlib.contextmanager
def prepared(connection: Connection, spec: Spec) -> Iterator[tuple[Plan, FileResolver]]:
    """Yields a spec's plan and its files. Files that were made for it last until the block ends."""
    connection.expect_to_measure()
    with scratch.folder() as folder:
        files = FileResolver(spec.base, connection.home.path / "cache", folder, connection.admit)
        plan = make_plan(spec, files)
        if connection.local:  # in place of the spec's hosts, which stay in the spec
            plan = replace(plan, points=[replace(point, on=list(map(within_host, point.on))) for point in plan.points])
        if not connection.runs_locally and not all(point.on for point in plan.points):
            message = "with a fleet, say where to run: `on=SELECTOR`, or `local=True` for this machine"
            raise BadInput(message, "missing_argument")
        yield plan, files


def send(connection: Connection, job: str, plan: Plan, files: FileResolver, dry_run: bool = False) -> Submitted:
    """Uploads the blobs that the coordinator lacks, and submits the plan under the id `job`."""
    if not dry_run:
        connection.expect_to_run(plan.points[0].task)
    plan_blob = files.blob_of(json.dumps(serde.dump(plan)).encode())
    inputs = {} if dry_run else {blob: None for point in plan.points for blob in point.task.files.values()}
    blobs = [*inputs, plan_blob]
    claim(connection, job, blobs)
    for blob in filter(files.paths.__contains__, blobs):  # any other is a stored job's
        connection.upload(blob, files.paths[blob])
    request = Submit(job, plan_blob, connection.runs_locally, dry_run)
    submitted = connection.fetch(request, Submitted, Need.MEASURE, timeout_s=300)
    for note in submitted.notes:
        connection.notify(note)
    return submitted


def submit(connection: Connection, plan: Plan, files: FileResolver) -> str:
    """Submits a plan, and returns the job's id. Ctrl-C leaves no job behind."""
    job = new_id()
    try:
        send(connection, job, plan, files)
        connection.home.remember(job, connection.runs_locally)
    except KeyboardInterrupt:
        connection.try_once(Cancel(job))
        raise
    except (LabError, WaitTimeout):
        connection.home.remember(None, connection.runs_locally)
        raise
    return job


def submit_spec(connection: Connection, spec: Source, values: Values | None, sweep: Sweep | None = None) -> str:
    with prepared(connection, document.read(spec, values, sweep)) as (plan, files):
        return submit(connection, plan, files)


def notify_of_budgets(connection: Connection, points: list[Point]) -> None:
    """Says that budgets do not count in a comparison, if these points of one have any."""
    if any(TaskSettings.from_wire(point.task.settings).analysis.budgets for point in points):
        connection.notify("[expect] has no part in a comparison's verdict; `benchfleet show` has its checks.")


def dry_run(connection: Connection, plan: Plan, files: FileResolver) -> DryRun:
    """Returns the runs that a plan comes to, and the least time that they take on idle devices."""
    runs = []
    busy_ms: Counter[str] = Counter()
    for run in send(connection, new_id(), plan, files, dry_run=True).runs:
        point = plan.points[run.point]
        runs.append(PlannedRun(point.case, point.params, point.task.engine, run.devices, run.repeat, point.edit))
        held = run.devices if point.task.shares_host else [DeviceId.parse(device).agent for device in run.devices]
        busy_ms[min(held, key=lambda name: busy_ms[name])] += _least_ms(point, _has_pilot(plan, run.point))
    return DryRun(plan.name, runs, estimate_s=max(busy_ms.values()) / 1000)


def _has_pilot(plan: Plan, point: int) -> bool:
    sides = plan.points[point // 2 * 2 :][:2]
    return bool(plan.gate) and launch_length.needs_pilots(sides, serde.load(ComparisonConfig, plan.gate))


def _least_ms(point: Point, has_pilot: bool) -> int:
    settings = TaskSettings.from_wire(point.task.settings)
    timing = settings.timing
    duration_s = launch_length.SHORTEST_S if has_pilot else timing.duration_s
    measured_s = max(duration_s, timing.iterations * (1 / timing.rate if timing.rate else timing.idle_s))
    profiled_s = STARTUP_S + min(measured_s, 1) if settings.collect.profile else 0
    return round(1000 * (STARTUP_S + timing.warmup_s + measured_s + profiled_s))

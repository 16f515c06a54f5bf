"""Preparing a spec on the client, and handing it to the coordinator."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.requests import Cancel, ClaimBlobs, Plan, Point, Submit
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import new_id

from ..engines.sources import FileResolver
from ..spec.document import Spec
from ..spec.plan import make_plan
from ..transport.connection import Connection, Need

LAUNCH_S = 0.5  # to start a runner and load a small model


def within_host(selector: str) -> str:
    """What a selector says of which of a host's devices, such as `kind=cuda` or `*/cuda:1`."""
    terms = [re.sub(r"^[^=/]*/", "*/", term.strip()) for term in selector.split(",")]
    return ",".join(term for term in terms if re.match(r"kind *!?=|\*/", term)) or "all"


@contextlib.contextmanager
def prepared(connection: Connection, spec: Spec) -> Iterator[tuple[Plan, FileResolver]]:
    connection.expect_to_measure()
    with scratch.folder() as folder:
        sources = FileResolver(spec.base, connection.home.path / "cache", folder, connection.admit)
        plan = make_plan(spec, sources)
        if connection.local:  # in place of the spec's hosts, which stay in the spec
            points = [replace(point, on=[within_host(each) for each in point.on]) for point in plan.points]
            plan = replace(plan, points=points)
        if not connection.runs_locally and not all(point.on for point in plan.points):
            raise BadInput(
                "with a fleet, say where to run: --on SELECTOR (or the key `on`), or --local for this machine"
            )
        yield plan, sources


def send(connection: Connection, job: str, plan: Plan, sources: FileResolver, dry_run: bool = False) -> Any:
    """Uploads the blobs that the coordinator lacks, and submits."""
    plan_blob = sources.blob_of(json.dumps(serde.dump(plan)).encode())
    files = {} if dry_run else {blob: None for point in plan.points for blob in point.task.files.values()}
    blobs = [*files, plan_blob]
    for first in range(0, len(blobs), 10_000):
        connection.call(ClaimBlobs(job, [blob.sha256 for blob in blobs[first : first + 10_000]]), Need.MEASURE)
    for blob in blobs:
        connection.upload(blob, sources.paths[blob])
    answer = connection.call(Submit(job, plan_blob, connection.runs_locally, dry_run), Need.MEASURE, timeout_s=300)
    for note in answer["notes"]:
        connection.notify(note)
    return answer


def submit(connection: Connection, plan: Plan, sources: FileResolver) -> str:
    """Returns the job's id. Ctrl-C leaves no job behind."""
    job = new_id()
    try:
        send(connection, job, plan, sources)
        connection.home.remember(job, connection.runs_locally)
    except KeyboardInterrupt:
        connection.try_once(Cancel(job))
        raise
    except LabError:
        connection.home.remember(None, connection.runs_locally)
        raise
    return job


def dry_run(connection: Connection, plan: Plan, sources: FileResolver) -> dict[str, Any]:
    """The runs that a plan comes to, and the least time that they take on idle devices."""
    placed = send(connection, new_id(), plan, sources, dry_run=True)["runs"]
    runs = []
    load: Counter[str] = Counter()
    for run in placed:
        point, devices = plan.points[run["point"]], run["devices"]
        runs.append(
            {
                "case": point.case,
                "params": point.params,
                "engine": point.task.engine,
                "devices": devices,
                "repeat": run["repeat"],
                "edit": point.edit,
            }
        )
        load[min(devices, key=lambda device: load[device])] += _least_ms(point)
    return {"name": plan.name, "runs": runs, "estimate_s": max(load.values()) / 1000}


def _least_ms(point: Point) -> int:
    timing = point.task.settings["timing"]
    measured = max(
        timing["duration_s"], timing["iterations"] * (1 / timing["rate"] if "rate" in timing else timing["idle_s"])
    )
    profiled = LAUNCH_S + min(measured, 1) if point.task.settings["profile"] else 0
    return round(1000 * float(LAUNCH_S + timing["warmup_s"] + measured + profiled))

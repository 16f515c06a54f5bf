"""Runs the rounds of a search as ordinary jobs, and stores its result.

A search's strategy is a pure function in `analysis`, which asks its questions through a callback. The callback answers
with a round. A round's job has an id that follows from the search's id and from what it runs, so to resume is to
start again: the rounds that were made are found in the store.
"""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from benchfleet_protocol import requests, serde
from benchfleet_protocol.errors import BadInput, LabError, RunFailed
from benchfleet_protocol.messages import choose_environment
from benchfleet_protocol.requests import Plan
from benchfleet_protocol.util.files import new_id
from benchfleet_protocol.util.units import timestamp

from ..engines.sources import FileResolver
from ..results import Device, Job, Progress, Run
from ..results.searches import SearchResult
from ..server.scheduling.placement import matching
from ..transport.connection import SLOW_S, Need
from ..transport.unfinished import Unfinished
from . import jobs, submission
from .fleet import list_devices
from .jobs import Waiter

Submit = Callable[[str, dict[str, str]], object]  # queues a job under an id, with tags; again, it does nothing
_UPGRADED = "nvidia_driver", "kernel"  # of a device's facts


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(serde.dump(parts), default=str).encode()).hexdigest()[:16]


def _software(plan: Plan, devices: list[Device]) -> list[str]:
    """Returns the versions that a plan would run with, so that a round from before an upgrade is not reused."""
    versions = set()
    for point in plan.points:
        for device in matching(point, devices)[0].values():
            offered = device.engines.get(point.task.engine, {})
            name = choose_environment(offered, point.task.environment) or ""
            facts = [device.facts.get(key) for key in _UPGRADED]
            versions.add(_digest(point.task.environment, offered.get(name), device.environments.get(name), facts))
    return sorted(versions)


class Search:
    """One search, new or resumed. `kind` is its command, and `key` stands for its arguments."""

    def __init__(self, waiter: Waiter, kind: str, key: str) -> None:
        self.connection = waiter.connection
        self.waiter = replace(waiter, keeps_partial=False)
        self._kind, self._key = kind, key
        earlier = self.connection.home.unfinished.read(key)
        self._state = earlier or Unfinished(new_id(), timestamp(time.time()))
        self._is_resumed = earlier is not None
        self.id = self._state.id
        self.rounds = 0
        self.last_job: str | None = None
        if earlier:
            self.connection.notify(
                f"Resuming {kind} {self.id[:8]} of {earlier.began}. To start anew: benchfleet cancel {self.id[:8]}"
            )

    def device(self, choose: Callable[[], str]) -> str:
        """Returns the device of all rounds, which is chosen once."""
        self._state.device = self._state.device or choose()
        return self._state.device

    def run(self, title: str | None, plan: Plan, files: FileResolver, until_failure: bool = False) -> Job:
        """Runs a plan as the next round. `until_failure` cancels the rest of it once a run has failed."""

        def submit(job: str, tags: dict[str, str]) -> None:
            submission.send(self.connection, job, replace(plan, tags=plan.tags | tags), files)
            self.connection.home.remember(job, self.connection.runs_locally)

        software = _software(plan, list_devices(self.connection, "all"))
        return self.round(title, [plan.points, plan.gate, software], submit, until_failure)

    def round(self, title: str | None, content: Any, submit: Submit, until_failure: bool = False) -> Job:
        """Returns the next round's job once it has ended. `content` is all that decides what the job does."""
        connection = self.connection
        self.rounds += 1
        id = _digest(self.id, self.rounds, content)
        if title:
            connection.notify(f"Round {self.rounds}: {title}")
        if self.rounds == 1:
            connection.home.unfinished.write(self._key, self._state)
        try:
            submit(id, {"search": self.id})
            if self._is_resumed:
                self._resume(id, until_failure)
        except KeyboardInterrupt:
            connection.try_once(requests.Cancel(id))
            raise
        self.last_job = id
        job = self._until_failure(id) if until_failure else self.waiter.wait_or_cancel(id)
        if job.counts.get("cancelled") and not (until_failure and job.counts.get("failed")):
            raise LabError(f"job {id[:8]}, a round of this search, was cancelled")
        return job

    def _resume(self, id: str, until_failure: bool) -> None:
        """Queues again what an interruption or a lab fault left undone. Finished runs are kept."""
        runs = jobs.get_job(self.connection, id).runs
        faults = {run.error.fault for run in runs if run.error}
        is_undone = "lab" in faults or any(run.state == "cancelled" for run in runs)
        if is_undone and not (until_failure and "job" in faults):
            self.connection.call(requests.Retry(id, resume=True), Need.MEASURE, SLOW_S)

    def _until_failure(self, id: str) -> Job:
        def on_progress(progress: Progress) -> None:
            if self.waiter.on_progress:
                self.waiter.on_progress(progress)
            if progress.counts.get("failed") and progress.state == "running":
                jobs.cancel(self.connection, id)

        return replace(self.waiter, on_progress=on_progress).wait_or_cancel(id)

    def save(self, result: SearchResult, job: str | None = None, as_last: bool = True) -> None:
        """Stores the result with a job, by default the last round's. `as_last` makes it what "last" means."""
        connection = self.connection
        if job := job or self.last_job:
            blob = connection.upload_bytes([json.dumps(serde.dump(result), allow_nan=False).encode()])
            connection.call(requests.SaveSearch(self.id, job, blob, self._kind), Need.MEASURE)
            if as_last:
                connection.home.remember(self.id, connection.runs_locally)


@contextlib.contextmanager
def searching(waiter: Waiter, kind: str, *arguments: Any) -> Iterator[Search]:
    """Yields the unfinished search that had these arguments, or else a new one.

    It stays unfinished if it is interrupted or the lab fails it. A fault of the job's ends it, since the user will
    change something, and the stored rounds would then be out of date.
    """
    connection = waiter.connection
    search = Search(waiter, kind, key := _digest(kind, os.getcwd(), connection.runs_locally, arguments))
    try:
        yield search
    except BaseException as error:
        if isinstance(error, BadInput | RunFailed) and error.code != "cannot_write":
            connection.home.unfinished.forget(key)
        elif search.rounds:
            connection.notify(f"The same command resumes {kind} {search.id[:8]}, and keeps what it has measured.")
        raise
    connection.home.unfinished.forget(key)


def job_fault(run: Run) -> str | None:
    """Returns the error of a run that failed by the job's fault. Any other failure is raised, as it tells nothing."""
    if not (error := run.error):
        return None
    if error.fault == "job" and not error.bad_input:
        return error.message
    raise (BadInput if error.bad_input else LabError)(f"run {run.id[:8]} on {run.device} failed: {error.message}")

"""Gives each job of a list its outcome, since a job whose runs all succeeded may still have said no."""

from dataclasses import replace

from benchfleet_protocol.errors import BadInput

from ..results import Job
from ..results.jobs import JobList, has_verdict
from ..results.status import INCONCLUSIVE, SLOWER
from ..transport.connection import Connection
from . import outcome_cache
from .jobs import get_job


def with_outcomes(connection: Connection, jobs: list[Job]) -> JobList:
    return JobList(replace(job, outcome=_outcome(connection, job)) for job in jobs)


def _outcome(connection: Connection, job: Job) -> str:
    if has_verdict(job) and job.state in ("succeeded", "failed"):
        return outcome_cache.read(connection.home, job) or _verdict(connection, job)
    if job.state != "succeeded":
        return job.state
    return {SLOWER: "over budget", INCONCLUSIVE: "inconclusive"}.get(job.exit_status, job.state)


def _verdict(connection: Connection, job: Job) -> str:
    from .verdicts import verdict_of

    try:
        return verdict_of(connection, get_job(connection, job.id)).outcome
    except BadInput:  # it was collected meanwhile
        return "inconclusive"

"""A job: its runs, their repeats folded into cells, and its progress."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest

from .base import Result, ResultList, Row, data_frame, flat_rows, html_table
from .runs import OPEN_STATES, Check, Run, State
from .status import CANCELLED, INCONCLUSIVE, JOB_FAULT, OK, worst
from .tables import COLUMNS, TABLES, TableName

BASELINE_TAG = "baseline_id"  # of a job that was measured to be held against that job or run

# The columns that Jupyter leaves out of a job.
_DETAIL = (
    r"job$|environment$|warmup_iterations$|total_compute_s$|cores\.|(?!(latency|ttft|itl)_ms\.(median|p99)$)\w+_ms\."
)


@dataclass(frozen=True)
class Spread:
    """One metric over several runs. `spread_percent` is their range over their median."""

    median: float
    min: float
    max: float
    spread_percent: float | None


@dataclass(frozen=True)
class Cell:
    """The runs that differ only by repeat."""

    case: str | None
    params: dict[str, Any]
    device: str | None
    runs: list[str]
    succeeded: int
    latency_ms: Spread | None  # of the runs' medians
    p99_ms: Spread | None
    throughput_qps: Spread | None
    samples_per_s: Spread | None
    metrics: dict[str, Spread] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)  # each as its worst run had it
    unbeaten: bool | None = None
    generation: dict[str, Spread] = field(default_factory=dict)  # its runs' median times and their token rates

    @property
    def pareto_optimal(self) -> bool | None:
        """Whether no other cell of its device is better in both latency and throughput. It is `unbeaten` in JSON."""
        return self.unbeaten


@dataclass(frozen=True)
class ComparisonConfig:
    """What a comparison asks. `margin` is a fraction, and `pairs` the most that a cell may take."""

    metric: str = "median"
    margin: float = 0.05
    pairs: int = 40
    inconclusive: str | None = None  # pass or fail
    check_outputs: bool = False


@dataclass(frozen=True)
class BundleSource:
    """Where a job that was imported from a bundle came from: who exported it first, on which host, and when."""

    host: str
    exported_by: str
    exported_at: str
    file: str = ""
    imported_by: str = ""
    imported_at: str = ""


@dataclass(frozen=True, repr=False)
class Job(Result):
    """A submitted spec with its runs. It is ok if every run succeeded and kept its budgets.

    A comparison's job does not hold its verdict, so its `ok` is None: `Client.compare`, `watch` and `show` give that.
    """

    id: str
    name: str
    owner: str
    created_at: str
    tags: dict[str, str]
    spec: dict[str, Any]
    state: State
    counts: dict[str, int]  # runs by state
    aliases: list[str] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    gate: ComparisonConfig | None = None  # if it is a comparison
    explanations: list[str] = field(default_factory=list)  # the ids of those whose B is one of its runs
    # A list of jobs has no runs, and has their distinct exit statuses instead.
    run_statuses: list[int] | None = field(default=None, metadata=serde.key(omit_none=True))
    searches: dict[str, str] = field(default_factory=dict)  # the command of each search that is kept with it, by id
    imported_from: BundleSource | None = None
    # In a list of jobs: the state; or `over budget`; or a comparison's `pass`, `slower`, `outputs differ` and so on.
    outcome: str | None = field(default=None, metadata=serde.key(omit_none=True))

    _repr_fields = "id", "name", "state", "counts"

    @property
    def ok(self) -> bool | None:  # type: ignore[override]
        return None if self.state == "succeeded" and self.exit_status == INCONCLUSIVE else self.exit_status == OK

    @property
    def exit_status(self) -> int:
        if has_verdict(self) and self.state == "succeeded":
            return INCONCLUSIVE
        statuses = [run.exit_status for run in self.runs] or self.run_statuses
        if statuses is None and '"expect' in json.dumps(self.spec):  # an older coordinator's list does not tell
            statuses = [INCONCLUSIVE] if self.state == "succeeded" else None
        of_state = {"succeeded": OK, "failed": OK if statuses else JOB_FAULT, "cancelled": CANCELLED}
        return worst([*(statuses or []), of_state.get(self.state, INCONCLUSIVE)])

    def to_dict(self) -> Any:
        document = super().to_dict()
        if not self.runs:
            del document["runs"], document["cells"]
        return document

    def to_pandas(self, table: TableName = "runs") -> Any:
        """Returns a row for each run, or else the table `attributes`, `metrics`, `checks` or `layers`."""
        if table not in TABLES:
            raise BadInput(f"`table`: there is no table {table}; {suggest(table, TABLES)}", "unknown_name")
        if not self.runs:
            raise BadInput(f"a list of jobs has no runs; fetch them with client.job({self.id[:8]!r})", "no_result")
        return data_frame(self._rows(table), COLUMNS.get(table, ()))

    def _rows(self, table: TableName = "runs") -> list[Row]:
        return [row for run in self.runs for row in TABLES[table](run, self.tags)]

    def _repr_html_(self) -> str:
        """Shows the main columns of each run; or, in a list of jobs, the job's own row."""
        if not self.runs:
            return JobList([self])._repr_html_()
        shown = [{name: value for name, value in row.items() if not re.match(_DETAIL, name)} for row in self._rows()]
        return html_table(repr(self), shown)


def has_verdict(job: Job) -> bool:
    """Tells whether a job is a comparison: in pairs, or against a baseline."""
    return bool(job.gate) or BASELINE_TAG in job.tags


class JobList(ResultList[Job]):
    """Jobs without their runs, the newest first."""

    _columns = "id", "name", "state", "outcome", "ok", "owner", "created_at", "aliases"

    def to_dict(self) -> Any:
        return [job.to_dict() for job in self]

    def _rows(self) -> list[Row]:
        return flat_rows({name: getattr(job, name) for name in (*self._columns, "counts", "tags")} for job in self)


def job_state(counts: dict[str, int]) -> State:
    """Derives a job's state from how many of its runs are in each."""
    if any(counts.get(state) for state in OPEN_STATES):
        return "queued" if counts.get("queued") == sum(counts.values()) else "running"
    return "failed" if counts.get("failed") else "cancelled" if counts.get("cancelled") else "succeeded"


@dataclass(frozen=True)
class Activity:
    """A run under way."""

    run: str
    device: str
    case: str | None
    params: dict[str, Any]
    phase: str
    progress: dict[str, float]
    job: str = ""


@dataclass(frozen=True)
class Progress:
    """How far a job has come. An `on_progress` callback gets one about twice a second."""

    state: State
    counts: dict[str, int]
    active: list[Activity]
    waiting: list[str]  # for which devices, and why


@dataclass(frozen=True)
class PlannedRun:
    """A run that a spec would make. Any one of `devices` may take it."""

    case: str | None
    params: dict[str, Any]
    engine: str
    devices: list[str]
    repeat: int
    edit: str | None  # what it changes in a program's template, as a diff


@dataclass(frozen=True, repr=False)
class DryRun(Result):
    """The runs that a spec would make, and the least time that they take on idle devices."""

    name: str
    runs: list[PlannedRun]
    estimate_s: float

    _repr_fields = "name", "runs", "estimate_s"

    def _rows(self) -> list[Row]:
        return flat_rows(self.runs)

"""The public Python API."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from benchfleet_protocol import requests, serde
from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.journal import DamagedRecord, Entry, Journal
from benchfleet_protocol.messages import Get
from benchfleet_protocol.util.files import default_home

from ..analysis.cells import cells
from ..results import OPEN_STATES, Answer, Device, Job, Progress, Trace
from ..results.explanation import Explanation
from ..spec import document
from ..spec.document import Source
from ..transport.connection import SLOW_S, Connection, Need
from ..transport.home import Home

if TYPE_CHECKING:
    from numpy.typing import NDArray

Values = Mapping[str, Any]
Sweep = Mapping[str, Sequence[Any]]


class DamagedJournal(LabError):
    """A run's journal is missing from the store, or is not whole."""


class _Stored(NamedTuple):
    journal: Journal
    succeeded: bool
    problem: str | None


def describe_damage(run: str, problem: str) -> str:
    return f"the journal of run {run[:8]} {problem}; run `benchfleet store check`"


def connect(
    home: str | os.PathLike[str] | None = None, *, local: bool = False, notify: Callable[[str], None] | None = None
) -> "Client":
    """A client of the coordinator that `home` is logged in to or served by; failing both, of one of its own.

    `local` sends jobs to this machine even when there is a fleet. `notify` hears of waits and omissions.
    """
    path = default_home() if home is None else Path(home).expanduser().absolute()
    return Client(Connection(Home(path), local, notify or (lambda _: None)))


class Client:
    """Made by `connect`, for one thread. An `id` is a job's or run's id, the start of one, an alias, or "last"."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Jobs on a fleet go on. Unfinished jobs on this machine are cancelled, since their agent is this client's."""
        self._connection.close()

    def submit(self, spec: Source, values: Values | None = None, *, sweep: Sweep | None = None) -> str:
        """Checks and queues a spec file, a model or a table of spec keys. Returns the job's id.

        `values` and `sweep` set and sweep dotted keys, as `--set` and `--sweep` do.
        """
        from . import submission

        with submission.prepared(self._connection, document.read(spec, values, sweep)) as (plan, sources):
            return submission.submit(self._connection, plan, sources)

    def wait(self, id: str, on_progress: Callable[[Progress], None] | None = None) -> Job:
        """Returns the job once it has ended, whether or not its runs succeeded."""
        job = self._find(id)[0]
        while True:
            progress = serde.load(Progress, self._connection.call(requests.Watch(job), Need.CONTROL))
            if on_progress:
                on_progress(progress)
            if progress.state not in OPEN_STATES:
                return self.job(job)

    def run(self, spec: Source, values: Values | None = None, *, sweep: Sweep | None = None) -> Job:
        """`submit`, then `wait`. Ctrl-C cancels the job."""
        job = self.submit(spec, values, sweep=sweep)
        try:
            return self.wait(job)
        except KeyboardInterrupt:
            self.cancel(job)
            raise

    def cancel(self, id: str) -> None:
        """Stops a job's open runs. Those that have finished are kept."""
        self._connection.call(requests.Cancel(self._find(id)[0]), Need.CONTROL)

    def retry(self, id: str) -> int:
        """Queues a job's failed runs again, and returns how many."""
        return int(self._connection.call(requests.Retry(self._find(id)[0]), Need.MEASURE, SLOW_S))

    def job(self, id: str) -> Job:
        """The job, or the job of a run."""
        job = serde.load(Job, self._connection.call(requests.GetJob(self._find(id)[0])))
        return replace(job, cells=cells(job.runs))

    def jobs(self, limit: int = 50) -> list[Job]:
        """The newest first, without their runs."""
        return [serde.load(Job, each) for each in self._connection.call(requests.ListJobs(limit))]

    def devices(self, selector: str = "all") -> list[Device]:
        local = self._connection.runs_locally
        need = Need.MEASURE if local and self._connection.served else Need.CONTROL
        return [serde.load(Device, each) for each in self._connection.call(requests.ListDevices(selector, local), need)]

    def trace(self, id: str) -> Trace:
        """A run's times per iteration. A job of one run stands for that run, here and below."""
        from ..journal.readers import read_trace

        if trace := read_trace(self._result(id, enough="trace")):
            return trace
        raise BadInput(f"{id} has no trace; `benchfleet show {id}` says why")

    def tensors(self, id: str) -> "Mapping[str, NDArray[Any]]":
        """A run's dumped layers and outputs by name. Each is fetched when it is read, while this client is open."""
        from ..journal.readers import Tensors

        return Tensors(self._result(id, enough="tensor"), ("layer", "output"))

    def inputs(self, id: str) -> "Mapping[str, NDArray[Any]]":
        """A run's inputs. They are kept when its layers are dumped, or they come to 1 MiB or less."""
        from ..journal.readers import Tensors

        return Tensors(self._result(id, enough="tensor"), ("input",))

    def answers(self, id: str) -> Iterator[Answer]:
        """A run's outputs for each of its samples, fetched as they are read."""
        from ..journal.readers import read_answers

        if not (journal := self._result(id, enough="answers")).find("answers"):
            raise BadInput(f"{id} ran no samples; give it some with --set data.files=PATTERN")
        return read_answers(journal)

    def logs(self, id: str) -> str:
        """What the runner of a run's newest attempt printed."""
        journal = self._journal(run := self._run_id(id)).journal
        try:
            return journal.output()
        except DamagedRecord as error:
            self._connection.notify("warning: " + describe_damage(run, f"is damaged ({error})"))
            return ""

    def explain(
        self,
        a: Source,
        b: Source | None = None,
        values: Values | None = None,
        *,
        set_a: Values | None = None,
        set_b: Values | None = None,
        repair: str | os.PathLike[str] | None = None,
        worst: int = 3,
        maps: Sequence[str] = (),
        any_inputs: bool = False,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> Explanation:
        """Ranks A's layers by how much of B's error each causes. Both are models or specs, or both are stored runs.

        `values` sets dotted keys for both, and `set_a` and `set_b` for one. With [data], the `worst` samples are
        dumped. `repair` is where to write B with the fewest layers back in float that make it agree. `maps` are as
        `--map` takes them. The id of an explanation, alone, gives that again.
        """
        from . import pairing

        stored = pairing.are_stored(a, b)
        if stored and (values or set_a or set_b):
            raise BadInput(f"{a} is no file, so it is taken for a stored run, and settings would have no effect")
        if stored and b is None and not repair and (found := self._explanation(str(a))):
            return found
        if b is None and not (set_a or set_b):
            raise BadInput("name a second model or run, or say how B differs with --set-b KEY=VALUE")
        if worst < 1:
            raise BadInput(f"worst is a number of samples, so it cannot be {worst}")
        from . import explain, tensors

        options = explain.Options(
            tensors.read_map(list(maps)), worst, any_inputs, Path(repair).expanduser() if repair else None, on_progress
        )
        if stored:
            return explain.of_runs(self, str(a), str(b), options)
        first = document.read(a, {**(values or {}), **(set_a or {})})
        return explain.of_specs(self, first, document.read(b or a, {**(values or {}), **(set_b or {})}), options)

    def _explanation(self, id: str) -> Explanation | None:
        found = self._lookup(id).get("explanation")
        return serde.load(Explanation, self._connection.call(requests.GetExplanation(found))) if found else None

    def _find(self, id: str) -> tuple[str, str | None]:
        found = self._lookup(id)
        return found["job"], found["run"]

    def _lookup(self, id: str) -> Any:
        if id == "last":
            if not (last := self._connection.home.last()):
                raise BadInput("this client has not submitted a job yet; `benchfleet jobs` lists all jobs")
            if not last[0]:
                raise LabError(
                    "the last job could not be queued, so submit it again; `benchfleet jobs` lists older ones"
                )
            id = last[0]
        return self._connection.call(requests.ResolveId(id))

    def _run_id(self, id: str) -> str:
        job, run = self._find(id)
        if run:
            return run
        runs = self.job(job).runs
        if len(runs) > 1:
            some = ", ".join(each.id[:8] for each in runs[:6]) + (", ..." if runs[6:] else "")
            raise BadInput(
                f"job {job[:8]} has {len(runs)} runs; name one: {some}\n`benchfleet show {id} --runs` lists them."
            )
        return runs[0].id

    def _journal(self, run: str, quietly: bool = False) -> _Stored:
        index = self._connection.call(requests.GetJournalIndex(run))

        def read(start: int, end: int) -> Iterator[bytes]:
            return self._connection.download(Get("journal", index["id"], start, end - start))

        if (problem := index.get("problem") and describe_damage(run, index["problem"])) and not quietly:
            self._connection.notify(f"warning: {problem}")
        return _Stored(Journal([Entry(**entry) for entry in index["entries"]], read), index["succeeded"], problem)

    def _result(self, id: str, enough: str = "") -> Journal:
        """Gives a succeeded run's journal. What is left of a damaged one will do if it has records of kind `enough`."""
        journal, succeeded, problem = self._journal(self._run_id(id), quietly=True)
        if not succeeded:
            raise BadInput(f"{id} has no complete result; `benchfleet show {id}` gives its state")
        if problem and not journal.find(enough):
            raise DamagedJournal(f"{problem}\n`benchfleet show {id}` still has its figures.")
        if problem:
            self._connection.notify(f"warning: {problem}. This is only what is left of it.")
        if journal.find("trimmed"):
            self._connection.notify("This run's layer dumps were removed by `benchfleet store gc`.")
        return journal

"""The public Python API. docs/python.md is generated from its docstrings.

Each method imports its operation when it is called, since numpy, onnx and the like are slow to load.
"""

from __future__ import annotations

import contextlib
import operator
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TextIO

from benchfleet_protocol import requests
from benchfleet_protocol.enrol import check_name
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import DamagedRecord
from benchfleet_protocol.messages import Role
from benchfleet_protocol.util.files import default_home, new_id

from ..results import Answer, ComparisonConfig, Device, Job, Run, Trace
from ..results.base import ResultList
from ..results.fleet import AuditEntry, Environment, EnvironmentChange, Invitation, Key, Login, PowerCycle, Revocation
from ..results.jobs import DryRun, JobList, has_verdict
from ..transport.connection import SLOW_S, Connection, Need
from ..transport.home import Home
from . import arguments, fleet, jobs, journals, outcomes
from .arguments import Duration, ExportFormat, FilePath, Id, Maps, Share, Sweep, Values, id_of, listed
from .jobs import OnProgress, Waiter

if TYPE_CHECKING:
    from datetime import date

    from numpy.typing import NDArray

    from ..results.bisection import Bisection
    from ..results.comparison import Comparison
    from ..results.details import Export, JobDetails, Pin, RunLog
    from ..results.diff import Diff
    from ..results.doctor import HealthReport
    from ..results.engines import EngineInfo
    from ..results.explanation import Explanation
    from ..results.graphs import GraphReport, PeaksReport, Roofline
    from ..results.history import History
    from ..results.models import ModelInfo
    from ..results.outliers import Outliers
    from ..results.reduction import Reduction
    from ..results.store import GarbageReport, StoreBackup, StoreCheck, StoreRebuild
    from ..spec.document import Source


def connect(
    home: str | os.PathLike[str] | None = None, *, local: bool = False, notify: Callable[[str], None] | None = None
) -> Client:
    """Returns a client of the fleet that `home` is logged in to or served by, or else of this machine.

    `home` defaults to BENCHFLEET_HOME. `local` sends jobs to this machine even when there is a fleet. `notify` is
    called with each line that a command would print on stderr, such as why it waits or what it left out.
    """
    path = default_home() if home is None else _path(home).absolute()
    return Client(Connection(Home(path), local, notify or (lambda _: None)))


def _path(path: FilePath) -> Path:
    return Path(os.path.expanduser(path))


def _source(side: Source | Id) -> Source:
    """Returns a model or spec as it is, and a stored result as its id."""
    return side if isinstance(side, str | os.PathLike | Mapping) else id_of(side)


class Client:
    """Runs every operation that the commands do. `connect` makes one, for use by one thread.

    An `id` is a job, a run, the id of one or its start, an alias, or "last". A job of one run stands for that run.
    """

    _keeps_partial = False  # whether Ctrl-C gives the cancelled job's result, instead of raising

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._local_connection = connection if connection.local else None

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the connection. Jobs on a fleet go on; unfinished jobs on this machine are cancelled."""
        self._connection.close()
        if self._local_connection:
            self._local_connection.close()

    def _connection_for(self, *ids: object, local: bool = False) -> Connection:
        """Returns the usual connection; or one to this machine, if that is asked for or an id means a job on it."""
        usual = self._connection
        if not (local or any(map(self._is_local_job, ids))) or usual.runs_locally:
            return usual
        self._local_connection = self._local_connection or Connection(usual.home, True, usual.notify)
        return self._local_connection

    def _is_local_job(self, id: object) -> bool:
        """Tells whether "last" means a job on this machine, or a whole id is of one that this client may have given."""
        if id == "last":
            return bool((last := self._connection.home.last()) and last[1])
        whole_id = getattr(id, "id", id)
        if self._local_connection in (None, self._connection) or not re.fullmatch("[0-9a-f]{16,}", str(whole_id)):
            return False
        with contextlib.suppress(BadInput):
            assert self._local_connection
            return bool(jobs.resolve(self._local_connection, str(whole_id)))
        return False

    @contextlib.contextmanager
    def _using(self, *ids: object, local: bool = False, timeout: Duration | None = None) -> Iterator[Connection]:
        connection = self._connection_for(*ids, local=local)
        with connection.in_use(None if timeout is None else arguments.seconds("timeout", timeout)):
            try:
                yield connection
            except DamagedRecord as error:
                message = f"a stored journal cannot be read: {error}\nRun `benchfleet store check`."
                raise journals.DamagedJournal(message) from None

    def _waiter(self, connection: Connection, on_progress: OnProgress | None) -> Waiter:
        return Waiter(connection, on_progress, self._keeps_partial)

    # Measuring

    def run(
        self,
        spec: Source,
        values: Values | None = None,
        *,
        sweep: Sweep | None = None,
        timeout: Duration | None = None,
        on_progress: OnProgress | None = None,
    ) -> Job:
        """Measures a model, a spec file or a dict of spec keys, and returns the job once it has ended.

        `values` sets dotted keys, and `sweep` gives some of them a list of values. A failed run does not raise: see
        `Job.ok`. Ctrl-C and the timeout cancel the job, and its finished runs are kept.
        """
        with self._using(timeout=timeout) as connection:
            return self._waiter(connection, on_progress).wait_or_cancel(self.submit(spec, values, sweep=sweep))

    def submit(self, spec: Source, values: Values | None = None, *, sweep: Sweep | None = None) -> str:
        """Checks and queues what `run` takes, and returns the job's id without waiting."""
        from .submission import submit_spec

        with self._using() as connection:
            return submit_spec(connection, spec, values, sweep)

    def dry_run(self, spec: Source, values: Values | None = None, *, sweep: Sweep | None = None) -> DryRun:
        """Returns the runs that `run` would make, and runs nothing."""
        from ..spec import document
        from . import submission

        with self._using() as connection, submission.prepared(connection, document.read(spec, values, sweep)) as plan:
            return submission.dry_run(connection, *plan)

    def wait(self, id: Id, on_progress: OnProgress | None = None, *, timeout: Duration | None = None) -> Job:
        """Returns the job once it has ended. Ctrl-C and the timeout leave it running."""
        with self._using(id, timeout=timeout) as connection:
            return self._waiter(connection, on_progress).wait(id_of(id))

    def watch(
        self, id: Id, *, timeout: Duration | None = None, on_progress: OnProgress | None = None
    ) -> Job | Comparison:
        """Waits as `wait` does. For a comparison it returns the verdict instead of the job."""
        with self._using(id, timeout=timeout) as connection:
            return self._job_or_verdict(connection, self._waiter(connection, on_progress).wait(id_of(id)))

    def _job_or_verdict(self, connection: Connection, job: Job) -> Job | Comparison:
        if not has_verdict(job):
            return job
        from .verdicts import verdict_of

        return verdict_of(connection, job, Waiter(connection))

    def cancel(self, id: Id) -> None:
        """Stops a job's open runs. Those that have finished are kept. An unfinished search is given up."""
        with self._using(id) as connection:
            jobs.cancel(connection, id_of(id))

    def retry(self, id: Id) -> int:
        """Queues a job's failed runs again, and returns how many. It does not wait for them."""
        with self._using(id) as connection:
            return jobs.retry(connection, id_of(id))

    def demo(
        self,
        on: str | Sequence[str] | None = None,
        *,
        timeout: Duration | None = None,
        on_progress: OnProgress | None = None,
    ) -> Job:
        """Measures a built-in SqueezeNet at three batch sizes, on this machine unless `on` selects devices."""
        from .demo import demo_spec
        from .submission import submit_spec

        with self._using(local=not on, timeout=timeout) as connection:
            id = submit_spec(connection, demo_spec(connection.home.path, listed(on)), None)
            return self._waiter(connection, on_progress).wait_or_cancel(id)

    def trtexec(
        self,
        flags: str | Sequence[str],
        values: Values | None = None,
        *,
        log: TextIO | None = None,
        timeout: Duration | None = None,
        on_progress: OnProgress | None = None,
    ) -> Job:
        """Runs a line or a list of trtexec's flags, and writes the files that they name. Its report goes to `log`."""
        from .trtexec import trtexec

        words = shlex.split(flags) if isinstance(flags, str) else list(flags)
        with self._using(timeout=timeout) as connection:
            return trtexec(self._waiter(connection, on_progress), words, values or {}, log, self._command_line(words))

    def _command_line(self, trtexec_flags: list[str]) -> str:
        return shlex.join(["benchfleet", "trtexec", *trtexec_flags])

    # Comparing

    def compare(
        self,
        a: Source | Id,
        b: Source | Id | None = None,
        values: Values | None = None,
        *,
        set_a: Values | None = None,
        set_b: Values | None = None,
        sweep: Sweep | None = None,
        metric: str | None = None,
        margin: Share | None = None,
        pairs: int | None = None,
        inconclusive: Literal["pass", "fail"] | None = None,
        check_outputs: bool = False,
        rebuild: bool = False,
        controls: str | None = None,
        allow_unlike: bool = False,
        allow_missing: bool = False,
        match: str | None = None,
        timeout: Duration | None = None,
        on_progress: OnProgress | None = None,
    ) -> Comparison:
        """Tells whether B is slower than A. Both are models or specs, to measure in pairs, or both are stored jobs.

        `values` sets dotted keys for both sides, and `set_a` and `set_b` for one; without `b`, B is A with those.
        `metric` defaults to the median latency, `margin` to 0.05, and `pairs`, the most to run, to 40. Unless the
        timing has a duration or iterations, pilot runs choose the launches' length, and short ones get more pairs.
        `inconclusive` makes such a verdict pass or fail. `check_outputs` also requires the outputs to agree, and
        `rebuild` builds the engine again for each pair. `allow_unlike` compares runs that measure different things.

        For stored jobs, `controls` selects the devices that were left unchanged, `allow_missing` lets B lack some of
        A's runs, and `match` names the label by which different units count as the same. A stored comparison, alone,
        gives its verdict again. If A is a stored job and B a model, B is measured with A's spec, on A's devices or on
        others of their class.
        """
        from . import compare

        request = compare.Request(
            _source(a),
            None if b is None else _source(b),
            values,
            set_a=set_a,
            set_b=set_b,
            sweep=sweep,
            metric=metric,
            margin=margin,
            pairs=pairs,
            inconclusive=inconclusive,
            check_outputs=check_outputs,
            rebuild=rebuild,
            controls=controls,
            allow_unlike=allow_unlike,
            allow_missing=allow_missing,
            match=match,
        )
        with self._using(a, b, timeout=timeout) as connection:
            return compare.compare(self._waiter(connection, on_progress), request)

    def submit_comparison(
        self, a: Source, b: Source | None = None, values: Values | None = None, **options: Any
    ) -> str:
        """Queues what `compare` would measure, and returns the job's id. `watch` gives its verdict."""
        from . import compare

        with self._using() as connection:
            return compare.submit(connection, compare.Request(a, b, values, **options))

    def dry_run_comparison(
        self, a: Source, b: Source | None = None, values: Values | None = None, **options: Any
    ) -> DryRun:
        """Returns the first pairs that `compare` would run, and runs nothing."""
        from . import compare

        with self._using() as connection:
            return compare.dry_run(connection, compare.Request(a, b, values, **options))

    def diff(
        self,
        a: Id,
        b: Id,
        *,
        maps: Maps = (),
        atol: float | None = None,
        rtol: float | None = None,
        cosine: float | None = None,
        samples: Share | None = None,
        top1: Share | None = None,
        times: bool = False,
        any_inputs: bool = False,
    ) -> Diff:
        """Compares two stored runs' outputs and layers: their values, and their times if both were profiled.

        `maps` matches tensors whose names differ: a dict from A's names to B's, "A=B" texts or TOML files. `atol`,
        `rtol` and `cosine` replace the default tolerance. With [data], `samples` and `top1` are the shares that must
        agree. `times` leaves the values out, and `any_inputs` takes the two runs' inputs to be the same.
        """
        from . import diff, tensors

        tolerances = diff.checked_tolerances(atol, rtol, cosine, samples, top1)
        with self._using(a, b) as connection:
            matches, waiter = tensors.read_map(maps), Waiter(connection)
            return diff.diff(connection, id_of(a), id_of(b), matches, tolerances, times, any_inputs, waiter)

    def explain(
        self,
        a: Source | Id,
        b: Source | Id | None = None,
        values: Values | None = None,
        *,
        set_a: Values | None = None,
        set_b: Values | None = None,
        repair: FilePath | None = None,
        worst: int = 3,
        maps: Maps = (),
        any_inputs: bool = False,
        timeout: Duration | None = None,
        on_progress: OnProgress | None = None,
    ) -> Explanation:
        """Ranks A's layers by how much of B's error each causes. Both are models or specs, or both are stored runs.

        `values`, `set_a` and `set_b` are as in `compare`, and `maps` and `any_inputs` as in `diff`. With [data], the
        `worst` samples are dumped. `repair` is where to write B with the fewest layers back in float that make it
        agree. A stored explanation, alone, gives that again.
        """
        from . import explain, tensors

        options = explain.Options(
            tensors.read_map(maps),
            arguments.count("worst", worst, 1, 100),
            any_inputs,
            _path(repair) if repair else None,
        )
        with self._using(a, b, timeout=timeout) as connection:
            sides = _source(a), None if b is None else _source(b)
            return explain.explain(Waiter(connection, on_progress), *sides, values, set_a, set_b, options)

    def bisect(
        self,
        spec: Source | None = None,
        values: Values | None = None,
        *,
        over: Sweep | None = None,
        package: str | None = None,
        first: str | None = None,
        last: str | None = None,
        with_packages: str | Sequence[str] = (),
        check_outputs: bool = False,
        metric: str | None = None,
        margin: Share | None = None,
        pairs: int | None = None,
        timeout: Duration | None = None,
        on_progress: OnProgress | None = None,
    ) -> Bisection:
        """Finds the version that made a model or spec slower, or with `check_outputs`, that changed its outputs.

        `over` gives one dotted key its values, the oldest first. Or else an admin names a `package`, whose releases
        from `first` to `last` (by default the newest) are installed as they are needed, each `with_packages`. The rest
        is as in `compare`. After Ctrl-C, a timeout or a crash, the same call resumes the search.
        """
        from . import bisect, compare

        if check_outputs and (metric or pairs or margin is not None):
            raise BadInput(
                "`check_outputs` times nothing, so `metric`, `margin` and `pairs` have no effect", "no_effect"
            )
        config = compare.Request({}, metric=metric, margin=margin, pairs=pairs, check_outputs=check_outputs).config()
        request = bisect.Request(
            spec, values or {}, over, package, first, last, listed(with_packages), config, pairs is None
        )
        with self._using(timeout=timeout) as connection:
            return bisect.find_version(Waiter(connection, on_progress), request)

    def reduce(
        self,
        model: Source,
        values: Values | None = None,
        *,
        output: FilePath,
        set_a: Values | None = None,
        set_b: Values | None = None,
        timeout: Duration | None = None,
        on_progress: OnProgress | None = None,
    ) -> Reduction:
        """Cuts an ONNX model down to the fewest nodes that fail alike, and writes them into the folder `output`.

        The model fails to load, crashes, or gives other values with `set_b` than with `set_a`. After Ctrl-C, a timeout
        or a crash, the same call resumes the search.
        """
        from .reduce import reduce_model

        with self._using(timeout=timeout) as connection:
            waiter = Waiter(connection, on_progress)
            return reduce_model(waiter, model, values or {}, set_a or {}, set_b or {}, _path(output))

    def history(
        self,
        name: str,
        *,
        metric: str | None = None,
        margin: Share | None = None,
        group_by: str | None = None,
        limit: int = 500,
    ) -> History:
        """Returns how the newest `limit` jobs of a name have fared, with each step larger than `margin`.

        Devices share a series if they have the same label `class`, or else the same hardware. `group_by` names
        another label or condition to go by.
        """
        from .history import history

        limit = arguments.count("limit", limit, 1, 10**5)
        with self._using() as connection:
            return history(connection, name, metric, arguments.margin(margin), group_by, limit)

    def outliers(
        self,
        id: Id,
        *,
        confirm: bool = False,
        metric: str | None = None,
        margin: Share | None = None,
        group_by: str | None = None,
        timeout: Duration | None = None,
        on_progress: OnProgress | None = None,
    ) -> Outliers:
        """Finds the devices in a job that are slower than others of their kind. `confirm` measures suspects again."""
        from .outliers import find_outliers

        with self._using(id, timeout=timeout) as connection:
            waiter = self._waiter(connection, on_progress)
            return find_outliers(waiter, id_of(id), metric, arguments.margin(margin), group_by, confirm)

    # Reading

    def job(self, id: Id) -> Job:
        """Returns a job with its runs; for a run, its job."""
        with self._using(id) as connection:
            return jobs.get_job(connection, id_of(id))

    def jobs(
        self,
        limit: int = 50,
        *,
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
        owner: str | None = None,
        since: Duration | date | None = None,
        until: Duration | date | None = None,
    ) -> JobList:
        """Returns a list of the newest jobs, without their runs.

        `name` and the values of `tags` are globs. `since` and `until` are dates or times in UTC, or ages such as "7d".
        """
        request = requests.ListJobs(
            operator.index(limit),
            name_like=name,
            owner=owner,
            tags=arguments.tags(tags),
            since=arguments.moment("since", since),
            until=arguments.moment("until", until, end_of_day=True),
        )
        with self._using() as connection:
            return outcomes.with_outcomes(connection, jobs.list_jobs(connection, request))

    def show(
        self, id: Id, *, group_by: str | None = None, best: str | None = None, where: str | Sequence[str] = ()
    ) -> JobDetails | Run | Bisection | Explanation | Outliers | Reduction:
        """Returns the job, the run or the search's result that an id names. A comparison's job has its verdict.

        `group_by` folds devices by a label or condition. `best` is the metric by which to choose each device's best
        sweep point, among those that meet conditions in `where` such as "latency_ms.p99<=20".
        """
        from .show import show

        with self._using(id) as connection:
            return show(connection, id_of(id), group_by, best, listed(where))

    def logs(self, id: Id) -> str:
        """Returns what the runner of a run's latest attempt printed."""
        with self._using(id) as connection:
            return journals.runner_output(connection, jobs.single_run_id(connection, id_of(id)))

    def job_logs(self, id: Id) -> ResultList[RunLog]:
        """Returns the output and the error of each run of a job, as the command `logs` does."""
        from .show import job_logs

        with self._using(id) as connection:
            return job_logs(connection, id_of(id))

    def trace(self, id: Id) -> Trace:
        """Returns a run's times per iteration."""
        from . import run_data

        with self._using(id) as connection:
            return run_data.trace(connection, id_of(id))

    def tensors(self, id: Id) -> Mapping[str, NDArray[Any]]:
        """Returns a run's dumped layers and outputs by name. Each is fetched when it is read."""
        from . import run_data

        with self._using(id) as connection:
            return run_data.tensors(connection, id_of(id))

    def inputs(self, id: Id) -> Mapping[str, NDArray[Any]]:
        """Returns a run's inputs by name. They are kept when its layers are dumped, or they come to 1 MiB or less."""
        from . import run_data

        with self._using(id) as connection:
            return run_data.inputs(connection, id_of(id))

    def answers(self, id: Id) -> Iterator[Answer]:
        """Yields a run's outputs for each of its samples, fetched as they are read."""
        from . import run_data

        with self._using(id) as connection:
            return run_data.answers(connection, id_of(id))

    def pin(self, id: Id, alias: str, *, remove: bool = False) -> Pin:
        """Gives a job an alias, or takes it away. If another job has it, it moves. `store_gc` spares pinned jobs."""
        from ..results.details import Pin

        with self._using(id) as connection:
            job = jobs.resolve(connection, id_of(id)).job
            previous = connection.call(requests.Pin(job, check_name(alias), bool(remove)), Need.CONTROL)
        return Pin(job, alias, previous)

    # Files

    def export(
        self, id: Id, format: ExportFormat, path: FilePath | TextIO, *, inputs: bool = False, models: bool = False
    ) -> Export:
        """Writes a job or a run in another format. A text format can also go to an open file.

        With "npz" or "raw", `inputs` writes the inputs instead of the outputs and dumps. "markdown" and "junit" also
        take a `Comparison`. A "bundle" is for `import_results` elsewhere, and with `models` has the job's files too.
        """
        from .export import export

        with self._using(id) as connection:
            target = _path(path) if isinstance(path, str | os.PathLike) else path
            return export(connection, id, format, target, inputs, models)

    def import_results(
        self,
        *files: FilePath,
        warmup: Duration | None = None,
        spec: FilePath | None = None,
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> Job:
        """Stores as a job the files or folders that trtexec, llama-bench, CNTK or Collective Knowledge wrote.

        `warmup` is how much of trtexec's times to leave out. `spec` reads the files by that spec's parser instead.
        A bundle from `export` gives its own job, unchanged. Of several bundles, the last one's job is returned.
        """
        from .importing import import_results

        warmup_s = None if warmup is None else arguments.seconds("warmup", warmup)
        paths, spec_path = list(map(_path, files)), _path(spec) if spec else None
        with self._using() as connection:
            return import_results(connection, paths, warmup_s, spec_path, name, arguments.tags(tags))

    def report(self, id: Id, path: FilePath = "report.html") -> Export:
        """Writes the report of a job, a run or a search: one HTML file, which needs nothing else to be read."""
        from .report import write_report

        with self._using(id) as connection:
            return write_report(connection, id_of(id), _path(path))

    # Models and graphs

    def inspect(self, model: FilePath, *, engine: str | None = None) -> ModelInfo:
        """Returns a model's inputs, outputs and layers. The engine that reads it defaults to the model's type's."""
        from .inspection import inspect_model

        return inspect_model(os.fspath(model), engine, Path.cwd())

    def engines(self) -> ResultList[EngineInfo]:
        """Returns the engines that specs can name on this machine, built in or plug-ins, with their options."""
        from .engines import list_engines

        return list_engines()

    def graph(
        self,
        model: FilePath,
        values: Values | None = None,
        *,
        split: str | None = None,
        estimate: bool = False,
        naive: bool = False,
        output: FilePath | None = None,
        verbose: bool = False,
        ceilings: FilePath | None = None,
        measure: bool = False,
        dims: Mapping[str, int] | None = None,
        shapes: Mapping[str, str | Sequence[int]] | None = None,
        inputs: Mapping[str, FilePath] | None = None,
        timeout: Duration | None = None,
        on_progress: OnProgress | None = None,
    ) -> GraphReport:
        """Estimates what an ONNX model or a composite kernel costs, whole and in parts.

        `split` is "auto", or the parts' output tensors, as in "a,b|c"; `output` is a prefix for the parts' files.
        `naive` gives the ideal cost instead, or with `estimate`, both. `verbose` adds a listing of the ops. `ceilings`
        is a TOML file, a measured device or "nominal". `dims` and `shapes` fix the inputs' sizes, as their spec
        keys in `values` do. `measure` runs the whole and its parts, with the other `values` and the files in `inputs`.
        """
        from . import graph

        request = graph.Request(
            model=os.fspath(model),
            values=values or {},
            split=split,
            estimate=estimate,
            naive=naive,
            output=None if output is None else os.fspath(output),
            verbose=verbose,
            ceilings=os.fspath(ceilings) if ceilings else None,
            measure=measure,
            dims=dims or {},
            shapes=shapes or {},
            inputs={name: os.fspath(file) for name, file in (inputs or {}).items()},
        )
        with self._using(timeout=timeout) as connection:
            return graph.graph(self._waiter(connection, on_progress), request)

    def ceilings(
        self,
        values: Values | None = None,
        *,
        half: bool = False,
        timeout: Duration | None = None,
        on_progress: OnProgress | None = None,
    ) -> PeaksReport:
        """Measures devices' peak bandwidth, compute rates and launch time, and keeps them for `graph` and `roofline`.

        `values` sets spec keys such as `on` and `engine`. `half` measures float16's rates too.
        """
        from .device_peaks import measure

        with self._using(timeout=timeout) as connection:
            return measure(self._waiter(connection, on_progress), values or {}, half)

    def roofline(self, id: Id, *, model: FilePath | None = None, ceilings: FilePath | None = None) -> Roofline:
        """Holds each layer of a profiled run against its bound. `model` is where the run's model is now."""
        from .roofline import roofline

        with self._using(id) as connection:
            job, run = jobs.get_single_run(connection, id_of(id))
            return roofline(connection, job, run, os.fspath(model or "") or None, os.fspath(ceilings or "") or None)

    # The fleet

    def devices(self, selector: str = "all") -> ResultList[Device]:
        """Returns a list of the devices that a selector matches."""
        with self._using() as connection:
            return fleet.list_devices(connection, selector)

    def doctor(
        self,
        on: str | None = None,
        *,
        bundle: FilePath | None = None,
        neighbours: bool = False,
        model: FilePath | None = None,
        margin: Share | None = None,
        pairs: int | None = None,
        timeout: Duration | None = None,
        on_progress: OnProgress | None = None,
    ) -> HealthReport:
        """Checks that this machine, or the devices that `on` selects, can measure well. Passing lifts a quarantine.

        `bundle` is where to write a zip archive for a bug report. `neighbours` also measures what it costs a run to
        share its host, on an ONNX `model` (by default the demo's) and in at most `pairs` pairs, and says whether
        that is under `margin`.
        """
        from .doctor import doctor

        for name, value in {"model": model, "margin": margin, "pairs": pairs}.items():
            if value is not None and not neighbours:
                raise BadInput(f"`{name}` would have no effect without `neighbours=True`", "no_effect")
        most = ComparisonConfig.pairs if pairs is None else arguments.count("pairs", pairs, 2, arguments.MOST_PAIRS)
        sharing = ComparisonConfig(margin=arguments.margin(margin), pairs=most) if neighbours else None
        with self._using(local=on is None, timeout=timeout) as connection:
            waiter = Waiter(connection, on_progress)
            return doctor(waiter, on, _path(bundle) if bundle else None, sharing, os.fspath(model) if model else None)

    def env_create(
        self,
        name: str,
        *requirements: str | Sequence[str],
        on: str | Sequence[str] | None = None,
        timeout: Duration | None = None,
        on_progress: OnProgress | None = None,
    ) -> EnvironmentChange:
        """Has agents build an environment of requirements such as "onnxruntime==1.23.2", for a spec's `environment`.

        It is for admins, and each agent's `allow_packages` must name the packages. A failed build does not raise: see
        `EnvironmentChange.ok`.
        """
        from . import environments

        wanted = [requirement for given in requirements for requirement in listed(given)]
        with self._using(timeout=timeout) as connection:
            return environments.create(self._waiter(connection, on_progress), name, wanted, listed(on))

    def env_list(self, on: str | None = None) -> ResultList[Environment]:
        """Returns a list of the environments of all agents, or of those that `on` selects."""
        from . import environments

        with self._using() as connection:
            return environments.list_environments(connection, on or "all")

    def env_remove(
        self,
        name: str,
        *,
        on: str | Sequence[str] | None = None,
        timeout: Duration | None = None,
        on_progress: OnProgress | None = None,
    ) -> EnvironmentChange:
        """Deletes an environment that `env_create` made. A run that is using it finishes first."""
        from . import environments

        with self._using(timeout=timeout) as connection:
            return environments.remove(self._waiter(connection, on_progress), name, listed(on))

    def power_cycle(self, agent: str) -> PowerCycle:
        """Runs an agent's command from `[power]`, and waits for it. The agent gets work again once `doctor` passes."""
        with self._using() as connection:
            connection.call(requests.PowerCycle(new_id(), agent), Need.CONTROL, SLOW_S)
        return PowerCycle(agent)

    def drain(self, selector: str, reason: str = "") -> ResultList[Device]:
        """Gives devices no new runs. A run under way finishes."""
        return self._change_hold(requests.ChangeHold(selector, "drain", reason))

    def resume(self, selector: str) -> ResultList[Device]:
        """Undoes a drain."""
        return self._change_hold(requests.ChangeHold(selector, "resume"))

    def reserve(self, selector: str, period: Duration = "1h", reason: str = "") -> ResultList[Device]:
        """Borrows devices: for that period, they run only your jobs."""
        return self._change_hold(requests.ChangeHold(selector, "reserve", reason, arguments.seconds("period", period)))

    def release(self, selector: str) -> ResultList[Device]:
        """Ends a reservation."""
        return self._change_hold(requests.ChangeHold(selector, "release"))

    def _change_hold(self, request: requests.ChangeHold) -> ResultList[Device]:
        with self._using() as connection:
            return fleet.change_hold(connection, request)

    def invite(
        self, role: Role | None = None, *, uses: int = 1, expires: Duration = "24h", replace: str | None = None
    ) -> Invitation:
        """Makes an invitation for agents or people. `replace` is an agent whose name and labels it takes over."""
        uses, expires_s = arguments.count("uses", uses, 1, 10**6), arguments.seconds("expires", expires)
        with self._using() as connection:
            return fleet.invite(connection, role, uses, expires_s, replace)

    def login(
        self,
        token: str | None = None,
        *,
        token_file: FilePath | None = None,
        name: str | None = None,
        save: bool = True,
    ) -> Login:
        """Joins a fleet as a person, with an invitation's token. Later calls and commands go to that fleet.

        Without `save`, nothing changes here, and the result has the login for BENCHFLEET_LOGIN.
        """
        with self._using() as connection:
            return fleet.login(connection, token, _path(token_file) if token_file else None, name, save)

    def audit(
        self,
        limit: int = 50,
        *,
        by: str | None = None,
        action: str | None = None,
        subject: str | None = None,
        since: Duration | date | None = None,
        until: Duration | date | None = None,
    ) -> ResultList[AuditEntry]:
        """Returns who did what, the newest first. `action` and `subject` are globs, and times are as for `jobs`."""
        period = arguments.moment("since", since), arguments.moment("until", until, end_of_day=True)
        request = requests.ListAudit(operator.index(limit), by, action, subject, *period)
        with self._using() as connection:
            return ResultList(connection.fetch(request, list[AuditEntry], timeout_s=SLOW_S))

    def keys(self) -> ResultList[Key]:
        """Returns a list of the enrolled keys and the open invitations."""
        with self._using() as connection:
            return ResultList(connection.fetch(requests.ListKeys(), list[Key], timeout_s=SLOW_S))

    def revoke(self, name: str) -> Revocation:
        """Shuts out a key or an invitation, at once."""
        with self._using() as connection:
            connection.call(requests.Revoke(name), Need.CONTROL, SLOW_S)
        return Revocation(name)

    # The store

    def store_check(self) -> StoreCheck:
        """Verifies the index, and the hash of every journal and blob."""
        from . import store

        with self._using() as connection:
            return store.check(connection)

    def store_backup(self, folder: FilePath) -> StoreBackup:
        """Copies the store, while it serves, to a new folder or an earlier backup. That can be used as a home."""
        from . import store

        with self._using() as connection:
            return store.back_up(connection, _path(folder))

    def store_gc(
        self, *, dumps_older_than: Duration = "30d", older_than: Duration | None = None, delete: bool = False
    ) -> GarbageReport:
        """Frees space: old jobs lose their layer dumps, and those `older_than` go whole.

        Without `delete` it only says what would go. Pinned and unfinished jobs are spared.
        """
        from . import store

        request = requests.CollectGarbage(
            dumps_older_s=arguments.seconds("dumps_older_than", dumps_older_than),
            jobs_older_s=None if older_than is None else arguments.seconds("older_than", older_than),
            delete=bool(delete),
        )
        with self._using() as connection:
            return store.collect_garbage(connection, request)

    def store_rebuild(self) -> StoreRebuild:
        """Brings back, from their journals, the runs of an index that was lost or damaged."""
        from . import store

        with self._using() as connection:
            return store.rebuild(connection)

"""Compares A with B: measures two specs in pairs, judges two stored jobs, or measures B as the stored A was."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.requests import Plan, Point
from benchfleet_protocol.util.suggest import suggest

from ..analysis.cells import point_key
from ..analysis.compare import SIDE
from ..analysis.metrics import SUMMARY_METRICS, TOKEN_TIMES
from ..engines import registry
from ..engines.prepared import METRICS
from ..engines.sources import FileResolver
from ..formats import bundle
from ..journal.settings import TaskSettings
from ..results import ComparisonConfig
from ..results.comparison import Comparison
from ..results.jobs import DryRun, has_verdict
from ..spec.document import Source, Spec
from ..transport.connection import Connection
from . import arguments, baseline, pairing, submission, verdicts
from .arguments import Share, Sweep, Values
from .jobs import Waiter, get_job, get_selection, resolve
from .metrics import choose_metric


@dataclass(frozen=True)
class Request:
    """The arguments of `Client.compare`. Those that are None or False were not given."""

    a: Source
    b: Source | None = None
    values: Values | None = None
    set_a: Values | None = None
    set_b: Values | None = None
    sweep: Sweep | None = None
    metric: str | None = None
    margin: Share | None = None
    pairs: int | None = None
    inconclusive: str | None = None
    check_outputs: bool = False
    rebuild: bool = False
    controls: str | None = None
    allow_unlike: bool = False
    allow_missing: bool = False
    match: str | None = None

    @property
    def _generates(self) -> bool:
        keys = (key for table in (self.values, self.set_a, self.set_b, self.sweep) for key in table or {})
        return any("generate" in str(key) for key in keys)

    @property
    def is_of_stored_jobs(self) -> bool:
        return not self.has_baseline and pairing.are_stored(self.a, self.b, self._generates)

    @property
    def has_baseline(self) -> bool:
        """Whether A is a stored job, and B is to be measured."""
        sides = [pairing.is_stored(side, self._generates) for side in (self.a, self.b) if side is not None]
        return sides == [True, False]

    def matching(self) -> verdicts.Matching:
        return verdicts.Matching(self.match, self.controls, self.allow_unlike, self.allow_missing)

    def config(self) -> ComparisonConfig:
        """Returns the checked settings. The metric is empty if it is left to the engine."""
        if self.inconclusive not in (None, "pass", "fail"):
            raise BadInput(f"`inconclusive`: expected pass or fail, got {self.inconclusive!r}", "invalid_value")
        return ComparisonConfig(
            metric=self.metric or "",
            margin=arguments.margin(self.margin),
            pairs=ComparisonConfig.pairs
            if self.pairs is None
            else arguments.count("pairs", self.pairs, 2, arguments.MOST_PAIRS),
            inconclusive=self.inconclusive,
            check_outputs=bool(self.check_outputs),
        )


def compare(waiter: Waiter, request: Request) -> Comparison:
    connection = waiter.connection
    if request.is_of_stored_jobs:
        return _compare_stored(waiter, request)
    return verdicts.verdict_of(connection, waiter.wait_or_cancel(submit(connection, request)), waiter)


def submit(connection: Connection, request: Request) -> str:
    with _prepared_request(connection, request) as (plan, files):
        return submission.submit(connection, plan, files)


def dry_run(connection: Connection, request: Request) -> DryRun:
    with _prepared_request(connection, request) as (plan, files):
        return submission.dry_run(connection, plan, files)


def _nothing_to_measure(request: Request) -> BadInput:
    message = (
        f"{request.a} is no file, so it is taken for a stored job, and settings for measuring would have no effect"
    )
    return BadInput(message, "no_effect")


def _compare_stored(waiter: Waiter, request: Request) -> Comparison:
    connection, config = waiter.connection, request.config()
    if request.values or request.sweep or request.set_a or request.set_b or request.pairs or request.rebuild:
        raise _nothing_to_measure(request)
    if request.b is None:
        job = get_job(connection, str(request.a))
        has_settings = request.metric or request.inconclusive or request.check_outputs or request.controls
        has_settings = has_settings or request.match
        if not has_verdict(job) or has_settings or request.margin is not None:
            message = "name two jobs; one alone must be a comparison, and keeps the settings that it ran with"
            raise BadInput(message, "missing_argument")
        return verdicts.verdict_of(connection, job, waiter)
    a, b = (get_selection(connection, str(id)) for id in (request.a, request.b))
    return verdicts.unpaired_verdict(connection, waiter, a, b, config, request.matching())


def _prepared_request(
    connection: Connection, request: Request
) -> contextlib.AbstractContextManager[tuple[Plan, FileResolver]]:
    config = request.config()
    if isinstance(request.a, str | Path) and bundle.recognises(Path(request.a)):
        raise BadInput(f"{request.a} is a bundle; `benchfleet import` it, and compare with its job", "unsupported")
    if request.is_of_stored_jobs:
        raise _nothing_to_measure(request)
    if request.has_baseline:
        return _against_baseline(connection, request)
    if request.controls or request.allow_missing or request.match:
        raise BadInput("`controls`, `allow_missing` and `match` are for stored jobs", "no_effect")
    a, b = pairing.read_sides(request.a, request.b, request.values, request.set_a, request.set_b, request.sweep)
    return prepared(connection, a, b, config, request.rebuild, request.allow_unlike, request.pairs is None)


def _against_baseline(
    connection: Connection, request: Request
) -> contextlib.AbstractContextManager[tuple[Plan, FileResolver]]:
    """Prepares B's job. What would keep it from getting a verdict is refused first."""
    if request.set_a or request.sweep or request.pairs or request.rebuild or request.controls or request.match:
        message = "A is a stored job, and B is measured as that was"
        raise BadInput(f"{message}, without `set_a`, `sweep`, `pairs`, `rebuild`, `controls` or `match`", "no_effect")
    id = resolve(connection, str(request.a))
    stored = get_selection(connection, id.run or id.job)
    tags = verdicts.baseline_tags(id.run or id.job, request.config(), request.matching())
    choose_metric(request.metric, stored.runs)
    values = {**(request.values or {}), **(request.set_b or {})}
    return baseline.prepared(connection, stored, request.b or {}, values, request.allow_unlike, tags)


@contextlib.contextmanager
def prepared(
    connection: Connection,
    a: Spec,
    b: Spec,
    config: ComparisonConfig,
    rebuild: bool = False,
    allow_unlike: bool = False,
    default_pairs: bool = False,
) -> Iterator[tuple[Plan, FileResolver]]:
    """Yields one plan whose points are A's and B's in turn. Without a metric, it takes A's primary one."""
    with pairing.prepared(connection, a, b) as (plan_a, plan_b, files):
        analyses = [_settings(point).analysis for point in plan_a.points]
        names = [*SUMMARY_METRICS, *(name for analysis in analyses for name in analysis.metrics or METRICS)]
        names += [time for time in TOKEN_TIMES if f"{time}.median" in names]
        if config.metric and not any(fnmatchcase(config.metric, name) for name in names):
            hint = suggest(config.metric, dict.fromkeys(names))
            raise BadInput(f"`metric`: there is no {config.metric}; {hint}", "unknown_name")
        if config.check_outputs and any(point.task.programs for point in plan_a.points + plan_b.points):
            raise BadInput("`check_outputs` compares tensors, and a program gives none", "unsupported")
        first_b = plan_b.points[0]  # llama.cpp has no time for a whole request
        primary = analyses[0].primary_metric or (_generates(first_b) and _settings(first_b).analysis.primary_metric)
        config = replace(config, metric=config.metric or primary or "median")
        pairs = _pair_up(plan_a, plan_b)
        if config.check_outputs:
            pairs = [pairing.with_same_inputs(*pair, files) for pair in pairs]
        points = [point for pair in pairs for point in _as_sides(*pair, rebuild, allow_unlike)]
        points = [
            replace(point, open_length=point.open_length and not rebuild, open_pairs=default_pairs) for point in points
        ]
        if rebuild and not any(map(_rebuild_settings, points)):
            raise BadInput("`rebuild` would have no effect: neither side builds an engine", "no_effect")
        submission.notify_of_budgets(connection, points)
        name = plan_a.name if plan_a.name == plan_b.name else f"{plan_a.name} vs {plan_b.name}"[:200]
        spec = {"a": plan_a.spec, "b": plan_b.spec}
        yield Plan(name, points, spec, plan_a.tags | plan_b.tags, plan_a.priority, gate=serde.dump(config)), files


def _settings(point: Point) -> TaskSettings:
    return TaskSettings.from_wire(point.task.settings)


def _rebuild_settings(point: Point) -> dict[str, Any]:
    """Returns the settings that make a point build its engine anew. There are none if it builds nothing."""
    declared = registry.load(point.task.engine).rebuild_settings
    return {key: value for key, value in declared.items() if key in point.task.settings}


def _pair_up(plan_a: Plan, plan_b: Plan) -> list[tuple[Point, Point]]:
    a, b = ({point_key(point): point for point in plan.points} for plan in (plan_a, plan_b))
    if unpaired := a.keys() ^ b.keys():
        key = min(unpaired)
        point = a.get(key) or b[key]
        what = " ".join([point.case or "", *(f"{name}={value}" for name, value in point.params.items())]).strip()
        raise BadInput(
            f"A and B must have the same cases and sweeps, but only {'A' if key in a else 'B'} has "
            f"{what or 'none'}\nSetting a key for one side takes it out of that side's sweep.",
            "not_comparable",
        )
    return [(a[key], b[key]) for key in a]


def _timing_conditions(point: Point) -> dict[str, Any]:
    settings = _settings(point)
    timing = serde.dump(settings.timing) | settings.engine.get("cuda", {})
    return {f"timing.{key}": value for key, value in timing.items()}


def _generates(point: Point) -> bool:
    return "generate" in _settings(point).analysis.conditions


def _as_sides(a: Point, b: Point, rebuild: bool, allow_unlike: bool) -> Iterator[Point]:
    """Marks two points as A and B, to run on one kind of device. Pairs take the place of a spec's `repeats`."""
    kinds = [kind for kind in a.kinds if kind in b.kinds]
    if not kinds:
        message = f"A needs a {a.kind} device and B a {b.kind} one, and a pair runs on one device"
        raise BadInput(f"{message}; `run` each, then `diff` the two runs", "not_comparable")
    if not allow_unlike:
        if _generates(a) != _generates(b):
            message = f"only {'A' if _generates(a) else 'B'} generates tokens, and the other would time one step"
            raise BadInput(f"{message}\nPass `allow_unlike=True` to compare them all the same.", "not_comparable")
        verdicts.require_comparable(_timing_conditions(a), _timing_conditions(b))
    for side, point in ("A", a), ("B", b):
        task, settings = point.task, _settings(point)
        if rebuild:
            task = replace(
                task, settings=replace(settings, engine=settings.engine | _rebuild_settings(point)).to_wire()
            )
        params = {**point.params, SIDE: side}
        yield replace(point, task=task, params=params, kind=kinds[0], kinds=kinds, wait_s=a.wait_s)

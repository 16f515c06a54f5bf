"""Finds the version that made a model slower or wrong, by comparing versions on one device."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from benchfleet_protocol.errors import BadInput, RunFailed
from benchfleet_protocol.requests import Plan
from benchfleet_protocol.requirements import normalised, package_of

from ..analysis import conditions
from ..analysis.bisect import Change, Outcome, Unusable, bisect
from ..analysis.compare import SIDE
from ..engines import registry
from ..report.bisections import step_text
from ..results import ComparisonConfig, Job, Run
from ..results.bisection import Bisection, BisectStep, BisectVerdict
from ..results.comparison import LayerChange
from ..results.conditions import Difference
from ..spec import document
from ..spec.document import JOB_KEYS, Source, Spec
from ..spec.keys import split_key, swept_keys
from . import compare, pairing, submission, verdicts
from .arguments import Sweep, Values
from .environments import checked_requirements
from .jobs import Waiter
from .reruns import collecting, untimed
from .search import Search, job_fault, searching
from .tensors import load_side
from .versions import KeyValues, Releases, Versions


@dataclass(frozen=True)
class Request:
    """The arguments of `Client.bisect`."""

    source: Source | None
    values: Values
    over: Sweep | None
    package: str | None
    first: str | None
    last: str | None
    with_packages: list[str]
    config: ComparisonConfig
    default_pairs: bool = False


def find_version(waiter: Waiter, request: Request) -> Bisection:
    if bool(request.over) == bool(request.package):
        raise BadInput("say what to search: either `over` or `package`", "missing_argument")
    source, config = request.source or {}, request.config
    with searching(waiter, "bisect", request, document.read(source, request.values)) as search:
        versions = (
            KeyValues(search, source, request.values, *_ordered_key(request))
            if request.over
            else Releases(search, source, request.values, *_requirements(request))
        )
        judge = _OutputJudge(search, versions) if config.check_outputs else _TimeJudge(search, versions, request)
        try:
            outcome = bisect(len(versions.labels), judge.compare, judge.confirm)
        except (BadInput, RunFailed):  # which end the search for good
            versions.finish()
            raise
        result, job = _result(search.id, outcome, versions, judge, config), search.last_job
        kept = [outcome.good or 0, outcome.bad or 0] if result.verdict == "found" else []
        search.save(result := replace(result, environments=versions.finish(kept)), job)
        return result


def _ordered_key(request: Request) -> tuple[str, list[Any]]:
    if request.first or request.last or request.with_packages:
        raise BadInput("`first`, `last` and `with_packages` go with `package`, not with `over`", "no_effect")
    (key, given), *others = (request.over or {}).items()
    if others or not isinstance(key, str) or swept_keys(key)[1:]:
        raise BadInput("`over` takes one key; give the others a value with `values`", "conflict")
    if split_key(key)[0] in (*JOB_KEYS, "on", "pick", "repeats", "wait", "expect"):
        raise BadInput(f"`over`: {key} does not change what is measured on one device", "no_effect")
    if isinstance(given, str) or len(given) < 2:
        raise BadInput(f"`over`: {key} needs two values or more, the oldest first", "invalid_value")
    labels = json.loads(json.dumps(list(given), default=lambda value: getattr(value, "tolist", value.__str__)()))
    if twice := [label for number, label in enumerate(labels) if label in labels[:number]]:
        raise BadInput(f"`over`: {key} lists {twice[0]} twice", "invalid_value")
    if key in request.values:
        raise BadInput(f"{key} is both set and searched; drop one", "conflict")
    return key, labels


def _requirements(request: Request) -> tuple[str, list[str]]:
    """Returns the package with its range, and what is to be installed beside it."""
    package = str(request.package).strip()
    if package_of(package) != normalised(package):
        raise BadInput("`package` is a name alone; give its versions in `first` and `last`", "invalid_value")
    if not request.first:
        raise BadInput("`package` needs `first`, the release that was good", "missing_argument")
    if "environment" in request.values:
        raise BadInput("environment would have no effect, since each release gets one of its own", "no_effect")
    first, last = (re.sub(r"\.[*x]$", "", str(version or "").strip()) for version in (request.first, request.last))
    bounds = {"first": f">={first}"}
    if series := re.fullmatch(r"(v?(?:\d+\.)?)(\d{1,18})", last):  # 1.23 stands for every 1.23.x
        bounds["last"] = f"<{series[1]}{int(series[2]) + 1}"
    elif last.lower() not in ("", "latest"):
        bounds["last"] = f"<={last}"
    for name, bound in bounds.items():
        try:
            package_of(package + bound.replace("*", "?"))  # a range has no wildcard
        except BadInput:
            raise BadInput(f"`{name}`: expected a version such as 1.23.2, got {bound[2:]!r}", "invalid_value") from None
    (requirement,) = checked_requirements([package + ",".join(bounds.values())])
    return requirement, checked_requirements(request.with_packages)


class _Judge:
    """Compares two versions in one round, and keeps each step."""

    def __init__(self, search: Search, versions: Versions) -> None:
        self._search, self._versions = search, versions
        self.steps: list[BisectStep] = []
        self.layers: list[LayerChange] | None = None  # of the last step, as are its conditions
        self.conditions: list[Difference] = []
        self.notes: list[str] = []

    def _title(self, a: int, b: int, again: bool) -> str:
        labels = self._versions.labels
        return f"{labels[b]} against {labels[a]}{', afresh' if again else ''}"

    def _skip_failed(self, runs: Sequence[Run], sides: dict[str, int]) -> None:
        """Raises `Unusable` for each side that failed by the job's fault."""
        faults = {sides[run.params.get(SIDE) or str(run.case)]: fault for run in runs if (fault := job_fault(run))}
        for version, fault in faults.items():
            self._versions.skip(version, fault)
        if faults:
            raise Unusable(*faults)

    def _record(self, a: int, b: int, verdict: str, job: Job, **figures: Any) -> None:
        self.steps.append(BisectStep(self._versions.labels[a], self._versions.labels[b], verdict, job.id, **figures))
        self._search.connection.notify(f"  {step_text(self.steps[-1])}")


class _TimeJudge(_Judge):
    """Makes each step a paired comparison."""

    def __init__(self, search: Search, versions: Versions, request: Request) -> None:
        super().__init__(search, versions)
        self._config, self._default_pairs = request.config, request.default_pairs

    def compare(self, a: int, b: int) -> Change:
        return self._judge(a, b, self._measure(a, b, again=False))

    def confirm(self, a: int, b: int) -> Change:
        """Compares with a profile, if both engines have one. That is a pass of its own, which may fail on its own."""
        if all(self._can_profile(self._versions.spec(version)) for version in (a, b)):
            job = self._measure(a, b, again=True, profile=True)
            if not (faults := list(filter(None, map(job_fault, job.runs)))):
                return self._judge(a, b, job)
            self.notes.append(f"The layers were not timed, since a run with a profile failed: {faults[0]}")
        return self._judge(a, b, self._measure(a, b, again=True))

    def _can_profile(self, spec: Spec) -> bool:
        with submission.prepared(self._search.connection, spec) as (plan, _):
            task = plan.points[0].task
            return "collect.profile" in registry.load(task.engine).spec_keys and "generate" not in task.settings

    def _measure(self, a: int, b: int, again: bool, profile: bool = False) -> Job:
        spec_a, spec_b = (
            replace(spec, table=collecting(spec.table, profile=profile)) for spec in map(self._versions.spec, (a, b))
        )
        title = self._title(a, b, again)
        options = {"allow_unlike": True, "default_pairs": self._default_pairs}
        with compare.prepared(self._search.connection, spec_a, spec_b, self._config, **options) as (plan, files):
            return self._search.run(title, _named(plan, spec_a, title), files, until_failure=True)

    def _judge(self, a: int, b: int, job: Job) -> Change:
        self._skip_failed(job.runs, {"A": a, "B": b})
        (cell,) = verdicts.paired_verdict(self._search.connection, job, check_metric=True).cells
        self.layers, self.conditions = cell.layers, cell.conditions
        figures = {"ratio": cell.ratio, "low": cell.low, "high": cell.high, "pairs": cell.pairs, "note": cell.note}
        self._record(a, b, cell.verdict, job, **figures)
        return Change.of(cell)


class _OutputJudge(_Judge):
    """Makes each step a check of the outputs, from one untimed run of each version."""

    def compare(self, a: int, b: int) -> Change:
        return self._check(a, b, again=False)

    def confirm(self, a: int, b: int) -> Change:
        """Checks the good version against itself too. If its outputs vary from run to run, any step would differ."""
        if self._check(a, a, again=False).worse:
            self.notes.append(f"The outputs of {self._versions.labels[a]} differ from one run to the next.")
            return Change(None, 0)
        return self._check(a, b, again=True)

    def _check(self, a: int, b: int, again: bool) -> Change:
        connection, title = self._search.connection, self._title(a, b, again)
        spec_a, spec_b = (
            replace(spec, table=untimed(collecting(spec.table))) for spec in map(self._versions.spec, (a, b))
        )
        with pairing.as_one_job(connection, "bisect", spec_a, spec_b) as (plan, files):
            if any(point.task.programs for point in plan.points):
                raise BadInput("`check_outputs` compares tensors, and a program gives none", "unsupported")
            job = self._search.run(title, _named(plan, spec_a, title), files)
        self._skip_failed(job.runs, {"A": a, "B": b})
        run_a, run_b = job.runs
        sides = load_side(connection, run_a), load_side(connection, run_b)
        agree, note, _ = verdicts.check_outputs(connection, self._search.waiter, *sides)
        self.conditions = conditions.run_differences(run_a, run_b)
        self._record(a, b, {True: "agree", False: "differ", None: "inconclusive"}[agree], job, note=note)
        return Change(None if agree is None else not agree, float(agree is False))


def _named(plan: Plan, spec: Spec, title: str) -> Plan:
    """Names a round. It does not take the spec's name alone, or `history` would count it among that spec's jobs."""
    return replace(plan, name=f"{spec.table.get('name', 'bisect')}: {title}"[:200])


def _result(id: str, outcome: Outcome, versions: Versions, judge: _Judge, config: ComparisonConfig) -> Bisection:
    labels, skipped, found = versions.labels, sorted(versions.skipped), outcome.reason == "confirmed"
    # If an end cannot run, the change may lie between it and the nearest version that can.
    is_none = outcome.reason == "ends_alike" and (outcome.good, outcome.bad) == (0, len(labels) - 1)
    verdict: BisectVerdict = "found" if found else "none" if is_none else "inconclusive"
    step = judge.steps[-1 if found else 0] if judge.steps else None
    return Bisection(
        id=id,
        verdict=verdict,
        last_good=step.a if step and found else None,
        first_bad=step.b if step and found else None,
        ratio=step.ratio if step else None,
        low=step.low if step else None,
        high=step.high if step else None,
        comparisons=len(judge.steps),
        skipped=[labels[version] for version in skipped],
        layers=judge.layers if found else None,
        key=versions.key,
        versions=labels,
        device=versions.device,
        check_outputs=config.check_outputs,
        margin=config.margin,
        steps=judge.steps,
        skip_reasons=[versions.skipped[version] for version in skipped],
        conditions=judge.conditions if found else [],
        notes=[*judge.notes, *_notes(outcome, labels, judge.steps, config)],
    )


def _notes(outcome: Outcome, labels: list[Any], steps: list[BisectStep], config: ComparisonConfig) -> list[str]:
    """Says why no version is named, or what the one that is named leaves open."""
    if outcome.good is None or outcome.bad is None:
        return ["Fewer than two of the versions can run."]
    good, bad, ends, last = labels[outcome.good], labels[outcome.bad], steps[0], steps[-1]
    notes = []
    if outcome.reason == "ends_unclear":
        notes.append(f"It is not clear that {bad} is worse than {good}: {last.note}.")
    elif outcome.reason == "ends_alike" and outcome.bad < len(labels) - 1:
        notes.append(f"{bad} is no worse than {good}, but the versions after it cannot run.")
    elif outcome.reason == "ends_alike" and outcome.good:
        notes.append(f"{bad} is no worse than {good}, but the versions before {good} cannot run.")
    elif outcome.reason == "unconfirmed" and last.verdict == "inconclusive":
        notes.append(f"The likeliest step is from {good} to {bad}, but it was not confirmed: {last.note}.")
    elif outcome.reason == "unconfirmed" and last.a != last.b:
        limit = "the tolerance" if config.check_outputs else "the margin"
        notes.append(
            f"{ends.b} is worse than {ends.a}, but the largest step that was found, from {good} to {bad}, is within "
            f"{limit}. The change seems to creep in over several versions."
        )
    elif outcome.reason == "confirmed":
        if between := labels[outcome.good + 1 : outcome.bad]:
            notes.append(f"The change may have come in {' or '.join(map(str, between))}, which could not run.")
        if ends.low and last.high and ends.low / last.high > 1 + config.margin / 2:
            notes.append(f"This step is only a part of the change from {ends.a} to {ends.b}. Search each side of it.")
    return notes

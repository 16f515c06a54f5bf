"""Gives the verdict on measured runs, with what their profiles and outputs add to it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.journal import DamagedRecord
from benchfleet_protocol.util.suggest import suggest

from ..analysis import compare, conditions, diff_times, unpaired
from ..analysis.agreement import UNMATCHED
from ..analysis.selector import select
from ..results import OPEN_STATES, ComparisonConfig, Device, Job, Run
from ..results.comparison import CellComparison, Comparison
from ..results.diff import TokenAgreement
from ..results.jobs import BASELINE_TAG
from ..transport.connection import Connection
from . import outcome_cache, outputs, token_check
from .jobs import Waiter, get_selection
from .journals import DamagedJournal
from .metrics import choose_metric
from .tensors import Side, load_side

SETTINGS_TAG = "baseline_settings"  # those of its comparison that are not the defaults, as JSON


@dataclass(frozen=True)
class Matching:
    """Which runs of two stored jobs are held against each other. The fields are `Client.compare`'s arguments."""

    match: str | None = None
    controls: str | None = None
    allow_unlike: bool = False
    allow_missing: bool = False


def verdict_of(connection: Connection, job: Job, waiter: Waiter | None = None) -> Comparison:
    """Judges a job that has a verdict, and keeps the outcome for lists of jobs.

    Without a `waiter` it only looks: it runs nothing, and where there can be no verdict its `caveat` says why.
    """
    try:
        if job.gate:
            comparison = paired_verdict(connection, job, check_metric=bool(waiter), waiter=waiter)
        else:
            baseline = get_selection(connection, job.tags[BASELINE_TAG])
            comparison = unpaired_verdict(connection, waiter, baseline, job, *_baseline_settings(job))
    except BadInput as error:
        if waiter:
            raise
        return replace(compare.build_comparison(None, job.gate or ComparisonConfig(), []), caveat=str(error))
    if job.state in ("succeeded", "failed"):
        outcome_cache.write(connection.home, job, comparison)
    return comparison


def baseline_tags(baseline: str, config: ComparisonConfig, how: Matching) -> dict[str, str]:
    """Returns the tags by which a job keeps what it is to be held against, and how."""
    defaults = serde.dump(ComparisonConfig()) | serde.dump(Matching())
    given = {key: value for key, value in (serde.dump(config) | serde.dump(how)).items() if value != defaults[key]}
    return {BASELINE_TAG: baseline} | ({SETTINGS_TAG: json.dumps(given)} if given else {})


def _baseline_settings(job: Job) -> tuple[ComparisonConfig, Matching]:
    try:
        given = json.loads(job.tags.get(SETTINGS_TAG, "{}"))
        return serde.load(ComparisonConfig, given), serde.load(Matching, given)
    except ValueError as error:
        raise BadInput(f"the tag {SETTINGS_TAG} of job {job.id[:8]} is malformed: {error}", "invalid_value") from None


def paired_verdict(
    connection: Connection, job: Job, check_metric: bool = False, waiter: Waiter | None = None
) -> Comparison:
    """Judges a job that was submitted as a comparison, by the pairs that it has so far.

    With a `waiter`, it runs what a check of generated tokens still needs.
    """
    assert job.gate
    if check_metric:
        choose_metric(job.gate.metric, job.runs)
    comparison = compare.compare_paired(job.id, job.runs, job.gate)
    waiter = waiter if job.state != "cancelled" else None
    comparison = _with_details(
        connection, waiter, comparison, job.gate, job.runs, lambda run: run.params[compare.SIDE] == "A"
    )
    return replace(comparison, state=job.state)


def unpaired_verdict(
    connection: Connection, waiter: Waiter | None, job_a: Job, job_b: Job, config: ComparisonConfig, how: Matching
) -> Comparison:
    """Judges the runs of two stored jobs. Without a metric, it takes their primary one."""
    a, b = job_a.runs, job_b.runs
    config = replace(config, metric=choose_metric(config.metric or None, a + b))
    class_of = _class_of(job_a, job_b, how)
    cells = [sides for sides in unpaired.sides_by_cell(a, b, class_of).values() if all(sides)]
    if not cells:
        advice = "" if class_of else ", and `match=LABEL` compares other units of one class"
        message = f"the jobs have no device and sweep point in common; `benchfleet show` lists those of each{advice}"
        raise BadInput(message, "not_comparable")
    for runs_a, runs_b in [] if how.allow_unlike else cells:
        if (before := conditions.typical_conditions(runs_a)) and (after := conditions.typical_conditions(runs_b)):
            require_comparable(before, after)
            _require_like_sharing(before, after, runs_b[0].device)
            if not class_of and (job_a.imported_from or job_b.imported_from):
                _require_like_hardware(runs_a, runs_b)
    controls = _control_devices(how.controls, [runs_b[0] for _, runs_b in cells]) if how.controls else ()
    comparison = unpaired.compare_unpaired(a, b, config, controls, how.allow_missing, class_of)
    ids_a = {run.id for run in a}
    comparison = _with_details(connection, waiter, comparison, config, a + b, lambda run: run.id in ids_a)
    state = next((job.state for job in (job_b, job_a) if job.state in (*OPEN_STATES, "cancelled")), None)
    return replace(comparison, jobs=[job_a.id, job_b.id], state=state)


def _class_of(a: Job, b: Job, how: Matching) -> unpaired.ClassOf | None:
    """Returns what like units share, if they are to stand for each other: by `match`, or since A is B's baseline."""
    if how.match and how.controls:
        raise BadInput("`controls` needs the same units in both jobs, so it does not go with `match`", "conflict")
    if how.match:
        for side, job in ("A", a), ("B", b):
            keys = dict.fromkeys(key for run in job.runs for key in [*run.labels, *run.conditions])
            if how.match not in keys:
                message = f"no run of {side} has a label or condition called {how.match}"
                raise BadInput(f"`match`: {message}; {suggest(how.match, keys)}", "unknown_name")
        return partial(conditions.labelled_hardware, by=how.match)
    if b.tags.get(BASELINE_TAG) not in (a.id, a.runs[0].id) or how.controls:
        return None
    class_of = like_by(a.runs + b.runs)
    is_alike = {class_of(run) for run in a.runs} & {class_of(run) for run in b.runs}
    return (lambda run: "any") if how.allow_unlike and not is_alike else class_of


def like_by(runs: list[Run]) -> unpaired.ClassOf:
    """Returns what makes these runs' devices alike: the label `class` if all have it, and else their hardware."""
    return conditions.labelled_hardware if all("class" in run.labels for run in runs) else conditions.hardware


def _require_like_hardware(a: list[Run], b: list[Run]) -> None:
    """Refuses two kinds of device that merely share a name, as every home's local/cpu does."""
    before, after = ({conditions.hardware(run) for run in runs if run.conditions} for runs in (a, b))
    if before != after:
        raise BadInput(
            f"{b[0].device} was {min(before)} for A, and {min(after)} for B\n"
            "Pass `allow_unlike=True` to compare them all the same.",
            "not_comparable",
        )


def require_comparable(a: dict[str, Any], b: dict[str, Any]) -> None:
    """Refuses two sets of conditions that measure different quantities, such as paced and back-to-back latency."""
    if differences := conditions.not_comparable(a, b):
        listed = "; ".join(
            f"{difference.key} is {json.dumps(difference.a)} in A and {json.dumps(difference.b)} in B"
            for difference in differences[:3]
        )
        raise BadInput(
            f"A and B measure different things: {listed}\nPass `allow_unlike=True` to compare them all the same.",
            "not_comparable",
        )


def _require_like_sharing(a: dict[str, Any], b: dict[str, Any], device: str | None) -> None:
    """Refuses a side that mostly had neighbours against one that mostly ran alone."""
    if bool(a.get("neighbours")) != bool(b.get("neighbours")):
        shared, lone = "AB" if a.get("neighbours") else "BA"
        raise BadInput(
            f"on {device}, {shared}'s runs had neighbours and {lone}'s had the host to themselves\n"
            f'Run {shared} again with isolation = "host" and `on={device}`, '
            "or pass `allow_unlike=True` to compare them all the same.",
            "not_comparable",
        )


def _control_devices(selector: str, runs: list[Run]) -> set[str]:
    """Matches the selector against the devices as these runs recorded them."""
    devices = {}
    for run in runs:
        facts = {key: str(value) for key, value in run.conditions.items()}
        devices[run.device] = Device(str(run.device), "idle", engines={}, labels=run.labels, facts=facts)
    try:
        names = {device.name for device in select(selector, list(devices.values()))}
    except LabError as error:
        cause = str(error).splitlines()[0]
        raise BadInput(f"`controls`: of the devices in both jobs, {cause}", "no_device") from None
    if len(names) == len(devices):
        raise BadInput(f"`controls`: {selector} matches every device, so none is left to judge", "invalid_value")
    return names


def _with_details(
    connection: Connection,
    waiter: Waiter | None,
    comparison: Comparison,
    config: ComparisonConfig,
    runs: list[Run],
    is_a: Callable[[Run], bool],
) -> Comparison:
    """Adds to each cell its runs' errors, its layers' times, the check of its outputs and a note on neighbours."""
    by_id, is_paired, cells = {run.id: run for run in runs}, bool(comparison.id), []
    for cell in comparison.cells:
        cell_runs = [by_id[id] for id in cell.runs]
        cell = replace(
            cell,
            errors=list(dict.fromkeys(run.error for run in cell_runs if run.error and cell.failed)),
            cancelled=is_paired and any(run.state == "cancelled" for run in cell_runs),
        )
        succeeded = [run for run in cell_runs if run.state == "succeeded"]
        a, b = [run for run in succeeded if is_a(run)], [run for run in succeeded if not is_a(run)]
        cell = _with_layers(cell, a, b, config, is_paired)
        if config.check_outputs:
            cell = _with_outputs(connection, waiter, cell, a, b)
        notes = filter(None, [cell.note, conditions.sharing_note(a, b)])
        cells.append(replace(cell, note="; ".join(notes) or None))
    ranked = compare.build_comparison(comparison.id, config, cells)
    return replace(ranked, unmatched=comparison.unmatched, caveat=comparison.caveat)


def _with_layers(
    cell: CellComparison, a: list[Run], b: list[Run], config: ComparisonConfig, is_paired: bool
) -> CellComparison:
    """Adds the change in each layer's time. A cell of several devices gets none, since its runs are not of one kind."""
    if is_paired:
        pairs = compare.valid_pairs(a + b)
        a, b = [run_a for run_a, _ in pairs], [run_b for _, run_b in pairs]
    if not (a and b and all(run.profile for run in a + b)) or len({run.device for run in a + b}) > 1:
        return cell
    profiles = [run.profile or [] for run in a], [run.profile or [] for run in b]
    return replace(
        cell,
        layers=diff_times.changes(*profiles, is_paired, compare.interim_confidence(compare.cell_config(a, config))),
    )


def _with_outputs(
    connection: Connection, waiter: Waiter | None, cell: CellComparison, a: list[Run], b: list[Run]
) -> CellComparison:
    """Adds whether the outputs agree, by B's first run on each device, and A's on that or another."""
    first_a, first_b = ({run.device: run for run in reversed(runs)} for runs in (a, b))
    devices, unchecked = sorted(first_b if a else [], key=str), None
    for device in devices:
        try:
            sides = load_side(connection, first_a.get(device, a[0])), load_side(connection, first_b[device])
            agree, note, tokens = check_outputs(connection, waiter, *sides)
            cell = replace(cell, generation=tokens)
        except (BadInput, DamagedJournal, DamagedRecord) as error:
            agree, note = None, str(error).splitlines()[0]
        if agree is False:
            return replace(cell, outputs_agree=False, note=note)
        unchecked = unchecked or note
    if unchecked:
        return replace(cell, outputs_inconclusive=True, note=f"outputs cannot be checked: {unchecked}")
    return replace(cell, outputs_agree=True) if devices else cell


def check_outputs(
    connection: Connection, waiter: Waiter | None, a: Side, b: Side
) -> tuple[bool | None, str | None, TokenAgreement | None]:
    """Returns whether the outputs agree, or None if that cannot be told; why, unless they do; and how tokens agree."""
    if not token_check.generates(a, b):
        return *_check_tensors(a, b), None
    tokens = token_check.check(connection, waiter, a, b)
    hint = ". The prompt was random; give text in generate.prompt" * a.run.conditions["generate"]["random_prompt"]
    return tokens.ok, f"the tokens differ: {tokens.reason}{hint}" if tokens.ok is False else tokens.reason, tokens


def _check_tensors(a: Side, b: Side) -> tuple[bool | None, str | None]:
    rules = outputs.rules_for(a, b, {})
    agreements = outputs.conclude(outputs.check(a, b, {}, rules), rules, a.has_samples)
    is_real = a.has_samples or a.has_real_inputs
    hint = "" if is_real else ". The inputs were generated; give real ones with --input or [data]"
    for output in agreements:
        if output.ok is False:
            see = f"See `benchfleet diff {a.run.id[:8]} {b.run.id[:8]}`, or `explain`"
            return False, f"the output {output.name} differs: {output.reason}{hint}. {see}"
    for output in agreements:
        if output.reason == UNMATCHED and len(b.outputs) < len(a.outputs):
            return False, f"B has no output {output.name}"
        if output.ok is None:
            return None, f"there is nothing to compare in {output.name}: {output.reason}{hint}"
    return (True, None) if agreements else (None, "the runs have no outputs")

"""Compares jobs that were measured at different times, as before and after an upgrade. They cannot be paired."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from statistics import fmean, stdev, variance

from benchfleet_protocol.messages import LOCAL, DeviceId

from ..results import ComparisonConfig, Run
from ..results.comparison import CellComparison, Comparison, Verdict
from .cells import point_key
from .compare import build_comparison, with_values_and_conditions, with_verdict
from .conditions import device_class, unit
from .intervals import Estimate, t_quantile
from .metrics import MetricSelector, select_metric
from .selector import list_some

CONFIDENCE = 0.95  # there are no interim analyses to share it among
# Of each side.
MIN_RUNS = 3
ADVISED_RUNS = 5
MAX_RUNS = 1000

CAVEAT = "A and B were measured at different times, not in pairs, so a change in the lab counts as B's."

Sides = tuple[list[Run], list[Run]]  # A's and B's runs of one sweep point, on one device or class of device
ClassOf = Callable[[Run], str]


def _grouped(a: Sequence[Run], b: Sequence[Run], where: ClassOf) -> dict[tuple[str, str], Sides]:
    cells: dict[tuple[str, str], Sides] = defaultdict(lambda: ([], []))
    for side, runs in enumerate((a, b)):
        for run in runs:
            cells[point_key(run), where(run)][side].append(run)
    return cells


def sides_by_cell(a: Sequence[Run], b: Sequence[Run], class_of: ClassOf | None = None) -> dict[tuple[str, str], Sides]:
    """Groups the runs of both sides by sweep point and device; with `class_of`, by class where the units differ."""

    def by_device(a: Sequence[Run], b: Sequence[Run]) -> dict[tuple[str, str], Sides]:
        return _grouped(a, b, lambda run: run.device or "(any)")

    if class_of is None:
        return by_device(a, b)
    # A run that failed may have no conditions to tell its class by.
    classes = [{run.device: class_of(run) for run in sorted(side, key=_has_conditions)} for side in (a, b)]
    ids_b = {run.id for run in b}
    cells: dict[tuple[str, str], Sides] = {}
    for (point, name), sides in _grouped(a, b, lambda run: classes[run.id in ids_b][run.device]).items():
        if all(sides) and _units_differ(sides):
            cells[point, f"class {name}"] = sides
            continue
        for key, own in by_device(*sides).items():
            # One device may be in two classes, if its runs failed or its label changed.
            earlier = cells.get(key, ([], []))
            joined = earlier[0] + own[0], earlier[1] + own[1]
            cells |= {(point, f"{key[1]}, {name}"): own} if all(joined) and _units_differ(joined) else {key: joined}
    return cells


def _has_conditions(run: Run) -> bool:
    return bool(run.conditions)


def _units_differ(sides: Sides) -> bool:
    devices_a, devices_b = ({run.device for run in side} for side in sides)
    units_a, units_b = ({unit(run) for run in side if run.conditions} for side in sides)
    return devices_a != devices_b or not (units_a <= units_b or units_b <= units_a)


def compare_unpaired(
    a: Sequence[Run],
    b: Sequence[Run],
    config: ComparisonConfig,
    controls: Collection[str] = (),
    allow_missing: bool = False,
    class_of: ClassOf | None = None,
) -> Comparison:
    """Compares each sweep point and device that both sides have, or with `class_of` each class.

    `controls` are the devices that were left as they were: their change is the lab's drift, and is taken out.
    """
    selector = select_metric(config.metric, [*a, *b])
    cells = sides_by_cell(a, b, class_of)
    both = {key: sides for key, sides in cells.items() if all(sides)}
    compared = list(
        _against_controls(both, controls, selector, config)
        if controls
        else (_compare_cell(where, sides, selector, config) for (_, where), sides in both.items())
    )
    lone = []
    for (_, device), sides in cells.items():
        # An upgrade that breaks a device's engine takes that device out of B.
        if not (sides[1] or allow_missing or device in controls):
            compared.append(
                replace(_unjudged_cell([sides], selector), note="B has no run of it; if that is meant, --allow-missing")
            )
        elif not sides[0] and any(run.error for run in sides[1]):
            cell = _unjudged_cell([(sides[1], [])], selector)
            compared.append(replace(cell, a=None, note="B's runs failed, and A has none of it", failed=True))
        elif not all(sides):
            lone.append((sides[0] or sides[1])[0])
    names = [" ".join(str(word) for word in (run.device, run.case, run.params or None) if word) for run in lone]
    return replace(build_comparison(None, config, compared), unmatched=names, caveat=None if controls else CAVEAT)


def _change(sides: Sides, selector: MetricSelector) -> Estimate | None:
    """Estimates log(B / A) on one device. Returns None if a side has no value."""
    before, after = map(selector.log_costs, sides)
    return Estimate.of(after) - Estimate.of(before) if before and after else None


def _unjudged_cell(devices: Sequence[Sides], selector: MetricSelector) -> CellComparison:
    a, b = ([run for sides in devices for run in sides[side]] for side in (0, 1))
    device = ", ".join(str(sides[0][0].device) for sides in devices)
    return with_values_and_conditions(
        CellComparison(a[0].case, device, a[0].params, runs=[run.id for run in a + b]), selector, a, b
    )


def _with_faults(cell: CellComparison, devices: Sequence[Sides]) -> CellComparison:
    """Marks the cell as failed if a run of B failed by the job's fault. The other runs say nothing about those."""
    runs = [run for sides in devices for side in sides for run in side]
    broken = [run.error for _, after in devices for run in after if run.error and run.error.fault == "job"]
    if not broken:
        return replace(cell, complete=cell.complete and all(run.state in ("succeeded", "failed") for run in runs))
    note = f"{len(broken)} of B's launches failed: {broken[0].message}"
    verdict: Verdict = "slower" if cell.verdict == "slower" else "inconclusive"
    return replace(cell, verdict=verdict, note=note, failed=True, complete=False)


def _compare_device(sides: Sides, selector: MetricSelector, config: ComparisonConfig) -> CellComparison:
    return _with_faults(_compare_runs(sides, selector, config), [sides])


def _compare_cell(where: str, sides: Sides, selector: MetricSelector, config: ComparisonConfig) -> CellComparison:
    if not _units_differ(sides):
        return _compare_device(sides, selector, config)
    cell = _with_faults(_compare_units(sides, selector, config), [sides])
    names = [list_some(sorted({_unit_name(run) for run in side})) for side in sides]
    note = f"A ran on {names[0]} and B on {names[1]}"
    return replace(cell, device=where, note="; ".join(filter(None, [cell.note, note])))


def _unit_name(run: Run) -> str:
    agent, host = DeviceId.parse(run.device or "").agent, run.conditions.get("hostname")
    return f"{run.device} of {host}" if host and agent == LOCAL else str(run.device)


def _compare_units(sides: Sides, selector: MetricSelector, config: ComparisonConfig) -> CellComparison:
    """Compares different units of one class. Units differ by more than launches do, so they are the samples."""
    means = []
    for side in sides:
        by_device = (selector.log_costs(runs) for runs, _ in sides_by_cell(side, []).values())
        means.append([fmean(values) for values in by_device if values])
    if not all(means):
        return _compare_runs(sides, selector, config)
    if not (varying := [values for values in means if values[1:]]):
        cell, doubt = _compare_runs(sides, selector, config), "the interval leaves out how units differ"
        return replace(cell, note="; ".join(filter(None, [cell.note, doubt])))
    # A side with one unit is taken to vary as the other side's units do.
    spread = ((variance(varying[0]), len(varying[0]) - 1),)
    before, after = (Estimate.of(values) if values[1:] else Estimate(values[0], spread) for values in means)
    change = after - before
    if not varying[1:]:  # the two errors are then one estimate, and have its degrees of freedom
        change = Estimate(change.value, ((sum(error for error, _ in change.errors), spread[0][1]),))
    cell = with_verdict(_unjudged_cell([sides], selector), change, CONFIDENCE, config.margin)
    advice = "units are the samples, so more of them would narrow this" if cell.verdict == "inconclusive" else None
    return replace(cell, complete=True, note=advice)


def _compare_runs(sides: Sides, selector: MetricSelector, config: ComparisonConfig) -> CellComparison:
    """Compares one device with itself, with its repeated runs as the samples."""
    cell, change = _unjudged_cell([sides], selector), _change(sides, selector)
    if change is None:
        failed = any(run.error for side in sides if not selector.log_costs(side) for run in side)
        cause = next((f": {run.error.message}" for side in sides[::-1] for run in side if run.error and failed), "")
        return replace(cell, note=f"one side has no run that succeeded and has {config.metric}{cause}", failed=failed)
    cell = with_verdict(cell, change, CONFIDENCE, config.margin)
    values = [selector.log_costs(side) for side in sides]
    have = min(map(len, values))
    cell = replace(cell, complete=have >= MIN_RUNS)
    if have >= MIN_RUNS and cell.verdict != "inconclusive":
        return cell
    needed = _runs_needed(values, abs(change.value - math.log1p(config.margin))) if have >= MIN_RUNS else ADVISED_RUNS
    advice = (
        f"{needed} of each are needed: --repeats {needed}" if needed else "the change is too near the margin to tell"
    )
    note = f"{len(values[0])} and {len(values[1])} launches; {advice}"
    return replace(cell, verdict="inconclusive", needed=needed, note=note)


def _runs_needed(values: list[list[float]], distance: float) -> int | None:
    """Returns how many runs each side needs for the interval to clear the margin, at this change and noise."""
    noise = math.hypot(*map(stdev, values))
    count = max(min(map(len, values)) + 1, ADVISED_RUNS)
    while count <= MAX_RUNS and t_quantile(CONFIDENCE, count - 1) * noise / math.sqrt(count) >= distance:
        count += 1 + count // 10
    return count if count <= MAX_RUNS else None


def _against_controls(
    cells: dict[tuple[str, str], Sides], controls: Collection[str], selector: MetricSelector, config: ComparisonConfig
) -> Iterator[CellComparison]:
    """Yields a cell for each sweep point and class of device.

    Its verdict is by Welch's test between its devices' changes and those of the controls.
    """
    changed: dict[tuple[str, str], list[Sides]] = defaultdict(list)
    kept: dict[tuple[str, str], list[Sides]] = defaultdict(list)
    for (point, device), sides in cells.items():
        if device not in controls and _change(sides, selector) is None:
            yield _compare_device(sides, selector, config)
        elif _change(sides, selector):
            (kept if device in controls else changed)[point, device_class(sides[0][0])].append(sides)
    for (point, kind), devices in changed.items():
        cell = _unjudged_cell(devices, selector)
        others = kept.get((point, kind)) or [sides for key, group in kept.items() if key[0] == point for sides in group]
        if not others:
            yield replace(cell, note="no control has this point in both jobs")
            continue
        change, drift = _mean_change(devices, selector), _mean_change(others, selector)
        cell = replace(with_verdict(cell, change - drift, CONFIDENCE, config.margin), complete=True)
        note = f"less the {math.expm1(drift.value):+.1%} of {len(others)} control{'s' if len(others) > 1 else ''}"
        note += "" if (point, kind) in kept else " of another class"
        on_controls = {
            difference.key for sides in others for difference in _unjudged_cell([sides], selector).conditions
        }
        if shared := [difference.key for difference in cell.conditions if difference.key in on_controls]:
            note += f"; these changed on a control too: {', '.join(shared)}"
        lone = [selector.log_costs(side) for group in (devices, others) if len(group) == 1 for side in group[0]]
        if any(len(values) < MIN_RUNS for values in lone):
            cell = replace(cell, verdict="inconclusive", needed=ADVISED_RUNS, complete=False)
            note += f"; a unit that is alone on its side needs {ADVISED_RUNS} launches"
        yield _with_faults(replace(cell, note=note), devices)
        if cell.verdict != "slower" and devices[1:]:
            yield from _suspect_devices(devices, drift, selector, config)


def _suspect_devices(
    devices: Sequence[Sides], drift: Estimate, selector: MetricSelector, config: ComparisonConfig
) -> Iterator[CellComparison]:
    """Yields each device that slowed by more than the margin, which its class's mean would hide.

    Among many devices that may be chance, so its verdict is inconclusive.
    """
    for sides in devices:
        cell = with_verdict(
            _unjudged_cell([sides], selector), _mean_change([sides], selector) - drift, CONFIDENCE, config.margin
        )
        if (cell.low or cell.ratio or 0) > 1 + config.margin:
            yield replace(cell, verdict="inconclusive", note="it slowed more than its class; measure it again")


def _mean_change(devices: Sequence[Sides], selector: MetricSelector) -> Estimate:
    """Estimates the change with devices as the samples. With one device, it uses that device's repeated runs."""
    changes = [change for sides in devices if (change := _change(sides, selector))]
    return Estimate.of([change.value for change in changes]) if changes[1:] else changes[0]

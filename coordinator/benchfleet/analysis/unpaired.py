"""Compares jobs that were measured at different times, as before and after an upgrade. They cannot be paired."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from statistics import stdev

from ..results import ComparisonConfig, Run
from ..results.comparison import CellComparison, Comparison, Verdict
from .cells import point_of
from .compare import conclude, described, judged
from .conditions import device_class
from .intervals import Estimate, t_quantile
from .metrics import MetricSelector, select_metric

CONFIDENCE = 0.95  # there is only one look
LEAST_LAUNCHES, ADVISED_LAUNCHES, MOST_LAUNCHES = 3, 5, 1000

Sides = tuple[list[Run], list[Run]]


def matched(a: Sequence[Run], b: Sequence[Run]) -> dict[tuple[str, str], Sides]:
    """By sweep point and device."""
    cells: dict[tuple[str, str], Sides] = defaultdict(lambda: ([], []))
    for side, runs in enumerate((a, b)):
        for run in runs:
            cells[point_of(run), run.device or "(any)"][side].append(run)
    return cells


def compare(
    a: Sequence[Run],
    b: Sequence[Run],
    gate: ComparisonConfig,
    controls: Collection[str] = (),
    allow_missing: bool = False,
) -> Comparison:
    """`controls` are the devices that were left as they were: their change is the lab's drift, and is taken out."""
    chosen, cells = select_metric(gate.metric, [*a, *b]), matched(a, b)
    both = {key: sides for key, sides in cells.items() if all(sides)}
    found = list(
        _against_controls(both, controls, chosen, gate)
        if controls
        else (_alone(each, chosen, gate) for each in both.values())
    )
    lone = []
    for (_, device), sides in cells.items():
        # An upgrade that breaks a unit's engine takes that unit out of B.
        if not (sides[1] or allow_missing or device in controls):
            found.append(replace(_blank([sides], chosen), note="B has no run of it; if that is meant, --allow-missing"))
        elif not all(sides):
            lone.append((sides[0] or sides[1])[0])
    names = [" ".join(str(each) for each in (run.device, run.case, run.params or None) if each) for run in lone]
    return replace(conclude(None, gate, found), unmatched=names)


def _change(sides: Sides, chosen: MetricSelector) -> Estimate | None:
    before, after = map(chosen.log_costs, sides)
    return Estimate.of(after) - Estimate.of(before) if before and after else None


def _blank(units: Sequence[Sides], chosen: MetricSelector) -> CellComparison:
    a, b = ([run for sides in units for run in sides[side]] for side in (0, 1))
    device = ", ".join(str(sides[0][0].device) for sides in units)
    return described(CellComparison(a[0].case, device, a[0].params, runs=[run.id for run in a + b]), chosen, a, b)


def _with_faults(cell: CellComparison, units: Sequence[Sides]) -> CellComparison:
    """The launches that survive say nothing of those that B broke."""
    runs = [run for sides in units for side in sides for run in side]
    broken = [run.error for _, after in units for run in after if run.error and run.error.fault == "job"]
    if not broken:
        return replace(cell, complete=cell.complete and all(run.state in ("succeeded", "failed") for run in runs))
    note = f"{len(broken)} of B's launches failed: {broken[0].message}"
    verdict: Verdict = "slower" if cell.verdict == "slower" else "inconclusive"
    return replace(cell, verdict=verdict, note=note, failed=True, complete=False)


def _alone(sides: Sides, chosen: MetricSelector, gate: ComparisonConfig) -> CellComparison:
    return _with_faults(_by_launches(sides, chosen, gate), [sides])


def _by_launches(sides: Sides, chosen: MetricSelector, gate: ComparisonConfig) -> CellComparison:
    cell, change = _blank([sides], chosen), _change(sides, chosen)
    if change is None:
        failed = any(run.error for side in sides if not chosen.log_costs(side) for run in side)
        return replace(cell, note=f"one side has no run that succeeded and has {gate.metric}", failed=failed)
    cell, values = judged(cell, change, CONFIDENCE, gate.margin), [chosen.log_costs(side) for side in sides]
    have = min(map(len, values))
    cell = replace(cell, complete=have >= LEAST_LAUNCHES)
    if have >= LEAST_LAUNCHES and cell.verdict != "inconclusive":
        return cell
    needed = (
        _needed(values, abs(change.value - math.log1p(gate.margin))) if have >= LEAST_LAUNCHES else ADVISED_LAUNCHES
    )
    advice = (
        f"{needed} of each are needed: --repeats {needed}" if needed else "the change is too near the margin to tell"
    )
    note = f"{len(values[0])} and {len(values[1])} launches; {advice}"
    return replace(cell, verdict="inconclusive", needed=needed, note=note)


def _needed(values: list[list[float]], distance: float) -> int | None:
    """Launches of each side with which the interval would clear the margin, at this change and noise."""
    noise = math.hypot(*map(stdev, values))
    count = max(min(map(len, values)) + 1, ADVISED_LAUNCHES)
    while count <= MOST_LAUNCHES and t_quantile(CONFIDENCE, count - 1) * noise / math.sqrt(count) >= distance:
        count += 1 + count // 10
    return count if count <= MOST_LAUNCHES else None


def _against_controls(
    cells: dict[tuple[str, str], Sides], controls: Collection[str], chosen: MetricSelector, gate: ComparisonConfig
) -> Iterator[CellComparison]:
    """A cell for each point and class of device: Welch's test between its units' changes and the controls'."""
    changed: dict[tuple[str, str], list[Sides]] = defaultdict(list)
    kept: dict[tuple[str, str], list[Sides]] = defaultdict(list)
    for (point, device), sides in cells.items():
        if device not in controls and _change(sides, chosen) is None:
            yield _alone(sides, chosen, gate)
        elif _change(sides, chosen):
            (kept if device in controls else changed)[point, device_class(sides[0][0])].append(sides)
    for (point, kind), units in changed.items():
        cell = _blank(units, chosen)
        others = kept.get((point, kind)) or [each for key, found in kept.items() if key[0] == point for each in found]
        if not others:
            yield replace(cell, note="no control has this point in both jobs")
            continue
        change, drift = _across(units, chosen), _across(others, chosen)
        cell = replace(judged(cell, change - drift, CONFIDENCE, gate.margin), complete=True)
        note = f"less the {math.expm1(drift.value):+.1%} of {len(others)} control{'s' * (len(others) > 1)}"
        note += "" if (point, kind) in kept else " of another class"
        theirs = {each.key for sides in others for each in _blank([sides], chosen).conditions}
        if shared := [each.key for each in cell.conditions if each.key in theirs]:
            note += f"; these changed on a control too: {', '.join(shared)}"
        lone = [chosen.log_costs(side) for group in (units, others) if len(group) == 1 for side in group[0]]
        if any(len(values) < LEAST_LAUNCHES for values in lone):
            cell = replace(cell, verdict="inconclusive", needed=ADVISED_LAUNCHES, complete=False)
            note += f"; a unit that is alone on its side needs {ADVISED_LAUNCHES} launches"
        yield _with_faults(replace(cell, note=note), units)
        if cell.verdict != "slower" and units[1:]:
            yield from _standing_out(units, drift, chosen, gate)


def _standing_out(
    units: Sequence[Sides], drift: Estimate, chosen: MetricSelector, gate: ComparisonConfig
) -> Iterator[CellComparison]:
    """A class's mean would hide one slow unit. Among many it may be chance, so it is only a suspect."""
    for sides in units:
        own = judged(_blank([sides], chosen), _across([sides], chosen) - drift, CONFIDENCE, gate.margin)
        if (own.low or own.ratio or 0) > 1 + gate.margin:
            yield replace(own, verdict="inconclusive", note="it slowed more than its class; measure it again")


def _across(units: Sequence[Sides], chosen: MetricSelector) -> Estimate:
    """The units are the evidence. Only for a single one must its launches do."""
    changes = [change for sides in units if (change := _change(sides, chosen))]
    return Estimate.of([each.value for each in changes]) if changes[1:] else changes[0]

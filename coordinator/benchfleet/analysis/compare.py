"""Is B slower than A? The launch is the unit of evidence, and the answer is a ratio with an interval."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from ..results import ComparisonConfig, Run
from ..results.comparison import CellComparison, Comparison, Verdict
from .cells import point_of
from .conditions import differences, of_runs
from .intervals import LARGEST_EXPONENT, Estimate
from .metrics import MetricSelector, select_metric

SIDE = "side"  # the key in a run's params that says A or B
FIRST_LOOK, ALARMS = 5, 0.05


def conclude(id: str | None, gate: ComparisonConfig, cells: Iterable[CellComparison]) -> Comparison:
    order: list[Verdict] = ["slower", "inconclusive", "pass"]
    ranked = sorted(
        cells,
        key=lambda cell: (
            cell.outputs_agree is not False,
            not cell.outputs_inconclusive,
            order.index(cell.verdict),
            -(cell.ratio or 0),
        ),
    )
    verdict = min((cell.verdict for cell in ranked), key=order.index, default=order[1])
    return Comparison(id, gate.metric, gate.margin, verdict, ranked, inconclusive=gate.inconclusive)


def judged(cell: CellComparison, estimate: Estimate, confidence: float, margin: float) -> CellComparison:
    """It passes if the whole interval is under the margin, and is slower if the whole is above."""
    cell = replace(cell, ratio=math.exp(min(estimate.value, LARGEST_EXPONENT)))
    if (interval := estimate.interval(confidence)) is None:
        return cell
    low, high = interval
    return replace(
        cell,
        low=low,
        high=high,
        verdict="pass" if high < 1 + margin else "slower" if low > 1 + margin else "inconclusive",
    )


def described(cell: CellComparison, chosen: MetricSelector, a: Sequence[Run], b: Sequence[Run]) -> CellComparison:
    typical = [chosen.value(fmean(values)) if (values := chosen.log_costs(side)) else None for side in (a, b)]
    found = differences(of_runs(a), of_runs(b)) if a and b else []
    return replace(cell, a=typical[0], b=typical[1], unit=chosen.unit, conditions=found)


def interim_sample_sizes(budget: int) -> list[int]:
    """After how many pairs the evidence is weighed. Looking after every pair would raise false alarms sixfold."""
    doubling = (FIRST_LOOK << step for step in range(budget.bit_length()))
    return [*(each for each in doubling if each < budget), budget]


def confidence_of(gate: ComparisonConfig) -> float:
    return 1 - ALARMS / max(len(interim_sample_sizes(gate.pairs)), 4)


def sequential_test(cell: CellComparison, logs: Sequence[float], gate: ComparisonConfig) -> CellComparison:
    """From each pair's log(B / A), in the order measured. The first look that decides is the last."""
    confidence = confidence_of(gate)
    for look in interim_sample_sizes(gate.pairs):
        if look > len(logs):
            break
        if (found := judged(cell, Estimate.of(logs[:look]), confidence, gate.margin)).verdict != "inconclusive":
            return replace(found, pairs=look)
    cell = judged(cell, Estimate.of(logs), confidence, gate.margin) if logs else cell
    return replace(cell, verdict="inconclusive", pairs=len(logs))


def whole_pairs(runs: Sequence[Run]) -> list[tuple[Run, Run]]:
    """A run that had to be tried again no longer ran back to back with its partner, so their pair does not count."""
    pairs: dict[int, dict[str, Run]] = defaultdict(dict)
    for run in runs:
        if run.state == "succeeded" and run.attempts == 1:
            pairs[run.repeat][run.params[SIDE]] = run
    return [(pair["A"], pair["B"]) for _, pair in sorted(pairs.items()) if len(pair) == 2]


def _cell(runs: Sequence[Run], gate: ComparisonConfig) -> CellComparison:
    pairs, chosen = whole_pairs(runs), select_metric(gate.metric, runs)
    values = [(chosen.log_cost(a), chosen.log_cost(b)) for a, b in pairs]
    logs = [b - a for a, b in values if a is not None and b is not None]
    params = {key: value for key, value in runs[0].params.items() if key != SIDE}
    cell = sequential_test(
        CellComparison(runs[0].case, runs[0].device, params, runs=[run.id for run in runs]), logs, gate
    )
    note = None
    if error := next((run.error for run in runs if run.error), None):
        note = f"a run failed by the {error.fault}'s fault: {error.message}"
    elif len(logs) < len(pairs):
        note = f"{len(pairs) - len(logs)} pairs have no {gate.metric} above 0"
    elif cell.verdict == "inconclusive" and len(logs) >= gate.pairs:
        note = "the change is too near the margin for this much noise; raise --pairs, or quieten the device"
    complete = len(logs) > 1 and all(run.state == "succeeded" for run in runs)
    cell = replace(cell, note=note, failed=bool(error), complete=complete)
    return described(cell, chosen, [a for a, _ in pairs], [b for _, b in pairs])


def by_cell(runs: Sequence[Run]) -> list[list[Run]]:
    cells = defaultdict(list)
    for run in runs:
        cells[point_of(replace(run, params={**run.params, SIDE: ""})), run.device].append(run)
    return list(cells.values())


def paired(id: str, runs: Sequence[Run], gate: ComparisonConfig) -> Comparison:
    return conclude(id, gate, (_cell(cell, gate) for cell in by_cell(runs)))


def more_pairs(runs: Sequence[Run], gate: ComparisonConfig) -> int:
    """How many pairs one cell needs now: those up to its next look, and any that a fault broke."""
    if any(run.state != "succeeded" for run in runs):  # some are still to run, or one has failed
        return 0
    cell, tried = _cell(runs, gate), len(runs) // 2
    counted = cell.pairs or 0
    if cell.verdict != "inconclusive" or counted >= gate.pairs or counted < len(whole_pairs(runs)):
        return 0
    wanted = next(look for look in interim_sample_sizes(gate.pairs) if look > counted) - counted
    return max(
        min(wanted, 2 * gate.pairs + FIRST_LOOK - tried), 0
    )  # a device that keeps faulting must not go on for ever

"""Decides whether B is slower than A, from pairs of runs. The result is a ratio with a confidence interval."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from ..results import ComparisonConfig, Run
from ..results.comparison import CellComparison, Comparison, Verdict
from .cells import point_key
from .conditions import differences, typical_conditions
from .intervals import LARGEST_EXPONENT, Estimate
from .launch_length import PAIR_LIMIT
from .metrics import MetricSelector, select_metric

SIDE = "side"  # the key in a run's params that says A or B
FIRST_SAMPLE_SIZE = 5  # pairs before the first interim analysis
FALSE_POSITIVE_RATE = 0.05  # over all the interim analyses of a cell


def build_comparison(id: str | None, config: ComparisonConfig, cells: Iterable[CellComparison]) -> Comparison:
    """Returns the comparison of these cells, with the worst first. Its verdict is the worst of theirs."""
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
    return Comparison(id, config.metric, config.margin, verdict, ranked, inconclusive=config.inconclusive)


def with_verdict(cell: CellComparison, estimate: Estimate, confidence: float, margin: float) -> CellComparison:
    """Returns the cell with its ratio, interval and verdict, from an estimate of log(B / A).

    It passes if the whole interval is under the margin, and is slower if the whole interval is above.
    """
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


def with_values_and_conditions(
    cell: CellComparison, selector: MetricSelector, a: Sequence[Run], b: Sequence[Run]
) -> CellComparison:
    """Returns the cell with each side's geometric mean, and the conditions in which the sides differ."""
    typical = [selector.value(fmean(values)) if (values := selector.log_costs(side)) else None for side in (a, b)]
    before, after = typical_conditions(a), typical_conditions(b)
    changed = differences(before, after) if before and after else []
    return replace(cell, a=typical[0], b=typical[1], unit=selector.unit, conditions=changed)


def interim_sample_sizes(budget: int) -> list[int]:
    """Returns the numbers of pairs at which the test is made.

    Testing after every pair would raise the false positives sixfold.
    """
    doubling = (FIRST_SAMPLE_SIZE << step for step in range(budget.bit_length()))
    return [*(size for size in doubling if size < budget), budget]


def interim_confidence(config: ComparisonConfig) -> float:
    """Returns the confidence of each interim analysis.

    They share the false positives, as if there were four or more.
    """
    return 1 - FALSE_POSITIVE_RATE / max(len(interim_sample_sizes(config.pairs)), 4)


def sequential_test(cell: CellComparison, logs: Sequence[float], config: ComparisonConfig) -> CellComparison:
    """Tests each pair's log(B / A), in the order measured, and stops at the first interim analysis that decides."""
    confidence = interim_confidence(config)
    for size in interim_sample_sizes(config.pairs):
        if size > len(logs):
            break
        if (
            tested := with_verdict(cell, Estimate.of(logs[:size]), confidence, config.margin)
        ).verdict != "inconclusive":
            return replace(tested, pairs=size)
    cell = with_verdict(cell, Estimate.of(logs), confidence, config.margin) if logs else cell
    return replace(cell, verdict="inconclusive", pairs=len(logs))


def valid_pairs(runs: Sequence[Run]) -> list[tuple[Run, Run]]:
    """Returns the (A, B) pairs in which both runs succeeded at their first attempt.

    A run that had to be tried again no longer ran back to back with its partner, so their pair does not count.
    """
    pairs: dict[int, dict[str, Run]] = defaultdict(dict)
    for run in runs:
        if run.state == "succeeded" and run.attempts == 1:
            pairs[run.repeat][run.params[SIDE]] = run
    return [(pair["A"], pair["B"]) for _, pair in sorted(pairs.items()) if len(pair) == 2]


def cell_config(runs: Sequence[Run], config: ComparisonConfig) -> ComparisonConfig:
    """Returns the settings of one cell, whose pilots may have raised its limit on pairs."""
    stated = next((run.conditions[PAIR_LIMIT] for run in runs if PAIR_LIMIT in run.conditions), None)
    return replace(config, pairs=stated) if type(stated) is int and stated > config.pairs else config


def _compare_cell(runs: Sequence[Run], config: ComparisonConfig) -> CellComparison:
    config = cell_config(runs, config)
    pairs = valid_pairs(runs)
    selector = select_metric(config.metric, runs)
    values = [(selector.log_cost(a), selector.log_cost(b)) for a, b in pairs]
    logs = [b - a for a, b in values if a is not None and b is not None]
    params = {key: value for key, value in runs[0].params.items() if key != SIDE}
    cell = sequential_test(
        CellComparison(runs[0].case, runs[0].device, params, runs=[run.id for run in runs]), logs, config
    )
    note = None
    if error := next((run.error for run in runs if run.error), None):
        note = f"a run failed by the {error.fault}'s fault: {error.message}"
    elif len(logs) < len(pairs):
        note = f"{len(pairs) - len(logs)} pairs have no {config.metric} above 0"
    elif cell.verdict == "inconclusive" and len(logs) >= config.pairs:
        note = "the change is too near the margin for this much noise; raise --pairs, or quieten the device"
    complete = len(logs) > 1 and all(run.state == "succeeded" for run in runs)
    cell = replace(cell, note=note, failed=bool(error), complete=complete)
    return with_values_and_conditions(cell, selector, [a for a, _ in pairs], [b for _, b in pairs])


def _runs_by_cell(runs: Sequence[Run]) -> list[list[Run]]:
    cells = defaultdict(list)
    for run in runs:
        cells[point_key(replace(run, params={**run.params, SIDE: ""})), run.device].append(run)
    return list(cells.values())


def compare_paired(id: str, runs: Sequence[Run], config: ComparisonConfig) -> Comparison:
    """Returns the comparison of a job whose runs were measured in pairs."""
    return build_comparison(id, config, (_compare_cell(cell, config) for cell in _runs_by_cell(runs)))


def more_pairs(runs: Sequence[Run], config: ComparisonConfig) -> int:
    """Returns how many more pairs a cell needs: those up to its next interim analysis, and any that a fault broke."""
    if any(run.state != "succeeded" for run in runs):  # some are still to run, or one has failed
        return 0
    cell = _compare_cell(runs, config := cell_config(runs, config))
    counted = cell.pairs or 0
    if cell.verdict != "inconclusive" or counted >= config.pairs or counted < len(valid_pairs(runs)):
        return 0
    wanted = next(size for size in interim_sample_sizes(config.pairs) if size > counted) - counted
    allowed = (
        2 * config.pairs + FIRST_SAMPLE_SIZE - len(runs) // 2
    )  # a device that keeps faulting must not go on for ever
    return max(min(wanted, allowed), 0)

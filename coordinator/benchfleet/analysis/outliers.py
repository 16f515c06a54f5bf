"""Which unit is slow among like devices? Medians and their deviation, since one bad unit inflates a standard one."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from ..results import Run
from ..results.outliers import DeviceGroup, Outlier, Outliers, PeerDifference
from .cells import point_of
from .conditions import device_class, differences, fold, of_runs
from .metrics import MetricSelector, select_metric

LEAST_UNITS, LAUNCHES, DEVIATIONS = 4, 5, 3


Units = dict[str, list[Run]]


def _groups(runs: Sequence[Run], chosen: MetricSelector, by: str | None) -> dict[tuple[str, str], Units]:
    groups: dict[tuple[str, str], Units] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if chosen.log_cost(run) is not None:
            groups[point_of(run), device_class(run, by)][str(run.device)].append(run)
    return groups


def _excess(units: Units, chosen: MetricSelector) -> dict[str, float]:
    scores = {device: median(chosen.log_costs(runs)) for device, runs in units.items()}
    middle = median(scores.values())
    return {device: score - middle for device, score in scores.items()}


def find(runs: Sequence[Run], metric: str, margin: float, by: str | None = None) -> Outliers:
    chosen, suspects, groups = select_metric(metric, runs), [], []
    measured = set()
    for (point, name), units in _groups(runs, chosen, by).items():
        first, judged = next(iter(units.values()))[0], len(units) >= LEAST_UNITS
        measured |= {(point, device) for device in units}
        groups.append(DeviceGroup(name, first.case, first.params, list(units), min(map(len, units.values())), judged))
        excess = _excess(units, chosen)
        bound = max(math.log1p(margin), DEVIATIONS * 1.4826 * median(map(abs, excess.values())))
        for device in (device for device in units if judged and excess[device] > bound):
            peers = fold([of_runs(each) for other, each in units.items() if other != device])
            apart = [
                PeerDifference(each.key, each.a, each.b)
                for each in differences(peers, of_runs(units[device]), same_unit=False)
            ]
            suspects.append(Outlier(device, math.exp(excess[device]), False, apart, name, first.case, first.params))
    unmeasured = sorted({run.device for run in runs if run.device and (point_of(run), run.device) not in measured})
    return Outliers(sorted(suspects, key=lambda each: -each.ratio), groups, unmeasured)


def to_measure_again(found: Outliers, runs: Sequence[Run], metric: str, by: str | None = None) -> list[Run]:
    """One run for each unit of each group that has a suspect."""
    groups = _groups(runs, select_metric(metric, runs), by)
    suspected = dict.fromkeys((point_of(each), each.group) for each in found.outliers)
    return [own[0] for key in suspected for own in groups[key].values()]


def confirm(found: Outliers, again: Sequence[Run], metric: str, margin: float, by: str | None = None) -> Outliers:
    """A suspect is confirmed if it is still past the margin. One that could not be measured again stays a suspect."""
    chosen = select_metric(metric, again)
    groups, kept, cleared = _groups(again, chosen, by), [], []
    for suspect in found.outliers:
        units = groups.get((point_of(suspect), suspect.group), {})
        if suspect.device not in units or len(units) < LEAST_UNITS - 1:
            kept.append(suspect)
        elif (ratio := math.exp(_excess(units, chosen)[suspect.device])) > 1 + margin:
            kept.append(replace(suspect, confirmed=True, ratio_again=ratio))
        else:
            cleared.append(replace(suspect, ratio_again=ratio))
    return replace(found, outliers=kept, cleared=cleared)

"""Finds the slow devices among those of one class.

It uses medians and the median absolute deviation, since one bad device inflates a standard deviation.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from ..results import Run
from ..results.outliers import DeviceGroup, Outlier, Outliers, PeerDifference
from .cells import point_key
from .conditions import device_class, differences, typical, typical_conditions
from .metrics import MetricSelector, select_metric

MIN_DEVICES = 4  # a smaller group of devices is not judged
ADVISED_RUNS = 5  # runs of each device, when suspects are measured again
DEVIATIONS = 3  # how far above its group's median a suspect is, at least

RunsByDevice = dict[str, list[Run]]


def _groups(runs: Sequence[Run], selector: MetricSelector, by: str | None) -> dict[tuple[str, str], RunsByDevice]:
    """Groups the runs that have the metric by sweep point and class of device."""
    groups: dict[tuple[str, str], RunsByDevice] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if selector.log_cost(run) is not None:
            groups[point_key(run), device_class(run, by)][str(run.device)].append(run)
    return groups


def _excess(devices: RunsByDevice, selector: MetricSelector) -> dict[str, float]:
    """Returns how far each device's median log cost is above the median of them all."""
    scores = {device: median(selector.log_costs(runs)) for device, runs in devices.items()}
    middle = median(scores.values())
    return {device: score - middle for device, score in scores.items()}


def find(runs: Sequence[Run], metric: str, margin: float, by: str | None = None) -> Outliers:
    """Returns the devices that are slower than their group by more than the margin, and than its spread explains."""
    selector = select_metric(metric, runs)
    suspects, groups = [], []
    measured = set()
    for (point, name), devices in _groups(runs, selector, by).items():
        first = next(iter(devices.values()))[0]
        judged = len(devices) >= MIN_DEVICES
        measured |= {(point, device) for device in devices}
        groups.append(
            DeviceGroup(
                name=name,
                case=first.case,
                params=first.params,
                devices=list(devices),
                launches=min(map(len, devices.values())),
                judged=judged,
            )
        )
        excess = _excess(devices, selector)
        bound = max(math.log1p(margin), DEVIATIONS * 1.4826 * median(map(abs, excess.values())))
        for device in (device for device in devices if judged and excess[device] > bound):
            peers = typical([typical_conditions(peer_runs) for other, peer_runs in devices.items() if other != device])
            apart = [
                PeerDifference(difference.key, difference.a, difference.b)
                for difference in differences(peers, typical_conditions(devices[device]), same_device=False)
            ]
            suspects.append(
                Outlier(
                    device=device,
                    ratio=math.exp(excess[device]),
                    confirmed=False,
                    differences=apart,
                    group=name,
                    case=first.case,
                    params=first.params,
                )
            )
    unmeasured = sorted({run.device for run in runs if run.device and (point_key(run), run.device) not in measured})
    return Outliers(sorted(suspects, key=lambda suspect: -suspect.ratio), groups, unmeasured)


def to_measure_again(result: Outliers, runs: Sequence[Run], metric: str, by: str | None = None) -> list[Run]:
    """Returns one run for each device of each group that has a suspect."""
    groups = _groups(runs, select_metric(metric, runs), by)
    suspected = dict.fromkeys((point_key(suspect), suspect.group) for suspect in result.outliers)
    return [device_runs[0] for key in suspected for device_runs in groups[key].values()]


def confirm(result: Outliers, again: Sequence[Run], metric: str, margin: float, by: str | None = None) -> Outliers:
    """Confirms each suspect that is still past the margin in the runs `again`, and clears the others.

    One that could not be measured again stays a suspect.
    """
    selector = select_metric(metric, again)
    groups = _groups(again, selector, by)
    kept, cleared = [], []
    for suspect in result.outliers:
        devices = groups.get((point_key(suspect), suspect.group), {})
        if suspect.device not in devices or len(devices) < MIN_DEVICES - 1:
            kept.append(suspect)
        elif (ratio := math.exp(_excess(devices, selector)[suspect.device])) > 1 + margin:
            kept.append(replace(suspect, confirmed=True, ratio_again=ratio))
        else:
            cleared.append(replace(suspect, ratio_again=ratio))
    return replace(result, outliers=kept, cleared=cleared)

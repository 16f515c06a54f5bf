"""The verdicts' error rates, in seeded simulations through the product's own analysis, and their edge cases."""

import math
from dataclasses import replace

import numpy as np
import pytest

from benchfleet.analysis import compare, history, outliers, unpaired
from benchfleet.analysis.intervals import Estimate, t_quantile
from benchfleet.report.documents import junit
from benchfleet.results import ComparisonConfig, Job, Metric, RunError, RunWarning
from helpers import needed_package
from simulated_runs import experiment, run_of

pytestmark = pytest.mark.no_cover  # tracing makes these simulations three times slower


def rates(slowdown, trials):
    random = np.random.RandomState(0)
    found = [experiment(random, slowdown) for _ in range(trials)]
    assert {each.cells[0].pairs for each in found} <= {5, 10, 20, 40}
    return {verdict: sum(each.verdict == verdict for each in found) / trials for verdict in ("pass", "slower")}


@pytest.mark.parametrize("trials", [200, pytest.param(2000, marks=pytest.mark.extended)])
def test_false_positives_are_rare_and_real_slowdowns_are_caught(trials):
    same, slight, slow = (rates(slowdown, trials) for slowdown in (0, 0.03, 0.10))
    print(same, slight, slow)
    assert same["slower"] <= 0.005
    assert slight["slower"] <= 0.005
    assert slow["slower"] >= 0.99
    assert same["pass"] >= 0.99
    assert slow["pass"] == 0


def fleet(random, count, slow):
    speeds = np.exp(random.normal(0, 0.015, count)) * np.r_[1 + slow, np.ones(count - 1)]

    def measure(devices):
        return [
            run_of(speeds[at] * math.exp(random.normal(0, 0.02)), f"{at}/cpu")
            for at in devices
            for _ in range(outliers.ADVISED_RUNS)
        ]

    runs = measure(range(count))
    found = outliers.find(runs, "median", 0.05)
    again = measure(int(run.device.partition("/")[0]) for run in outliers.to_measure_again(found, runs, "median"))
    return {each.device for each in outliers.confirm(found, again, "median", 0.05).outliers if each.confirmed}


@pytest.mark.extended
def test_a_slow_device_is_found_and_a_healthy_group_is_left_alone():
    random, trials = np.random.RandomState(0), 2000
    found = sum("0/cpu" in fleet(random, 12, 0.10) for _ in range(trials)) / trials
    flagged = sum(bool(fleet(random, 12, 0)) for _ in range(trials)) / trials
    print(found, flagged)
    assert found >= 0.85
    assert flagged <= 0.03


@pytest.mark.extended
def test_controls_take_the_labs_drift_out_and_a_flat_history_has_no_steps():
    random, controls, trials = np.random.RandomState(0), {f"{at}/cpu" for at in range(5)}, 300

    def verdicts(slowdown):
        for _ in range(trials):
            speeds, day = np.exp(random.normal(0, 0.015, 10)), math.exp(random.normal(0, 0.05))
            before, after = (
                [
                    run_of(speeds[at] * factor(at) * math.exp(random.normal(0, 0.02)), f"{at}/cpu")
                    for at in range(10)
                    for _ in range(10)
                ]
                for factor in (lambda at: 1, lambda at, day=day: day * (1 + slowdown * (at >= 5)))
            )
            yield unpaired.compare_unpaired(before, after, ComparisonConfig(), controls).verdict

    assert list(verdicts(0)).count("pass") >= 0.99 * trials
    assert list(verdicts(0.1)).count("slower") >= 0.99 * trials
    flat = sum(bool(history.find_steps(random.normal(0, 0.02, 30).tolist(), 0.05)) for _ in range(1000)) / 1000
    stepped = [
        history.find_steps((random.normal(0, 0.02, 30) + 0.1 * (np.arange(30) >= 18)).tolist(), 0.05)
        for _ in range(1000)
    ]
    print(flat, stepped.count([18]) / 1000)
    assert flat <= 0.03
    assert stepped.count([18]) >= 850


def test_students_quantiles():
    table = {(0.95, 1): 12.706, (0.95, 4): 2.776, (0.99, 9): 3.250, (0.95, 2.5): 3.575, (0.95, 1000): 1.962}
    assert [t_quantile(*key) for key in table] == pytest.approx(list(table.values()), abs=1e-3)


@pytest.mark.extended
@pytest.mark.parametrize("confidence", [0.9, 0.95, 0.9875, 0.995])
def test_students_quantiles_are_scipys(confidence):
    needed_package("scipy")
    from scipy import stats

    freedoms = [1, 1.3, 2, 2.5, 4, 9, 19.7, 39, 200, 999]  # Welch's need not be whole
    expected = stats.t.ppf((1 + confidence) / 2, freedoms)
    assert [t_quantile(confidence, freedom) for freedom in freedoms] == pytest.approx(expected, rel=1e-4)


@pytest.mark.extended
def test_the_interval_of_a_difference_is_scipys_welch_interval():
    needed_package("scipy")
    from scipy import stats

    random = np.random.RandomState(0)
    before, after = random.normal(0, 0.02, 12).tolist(), random.normal(0.1, 0.05, 7).tolist()
    low, high = stats.ttest_ind(after, before, equal_var=False).confidence_interval(0.95)
    change = Estimate.of(after) - Estimate.of(before)
    assert change.value == pytest.approx((low + high) / 2)
    assert change.half_width(0.95) == pytest.approx((high - low) / 2, rel=2e-3)  # its freedom is rounded to 0.1


def pairs(*ratios):
    return [
        run_of(ms, repeat=at, side=side) for at, ratio in enumerate(ratios) for side, ms in (("A", 1), ("B", ratio))
    ]


def test_the_interval_is_the_paired_t_interval_at_a_quarter_of_the_false_positives():
    ratios = 1.08, 1.09, 1.10, 1.11, 1.09
    (cell,) = compare.compare_paired("j", pairs(*ratios), ComparisonConfig()).cells
    half = 4.3147 * np.log(ratios).std(ddof=1) / math.sqrt(5)
    assert (cell.low, cell.high) == pytest.approx(np.exp(np.log(ratios).mean() + np.array([-half, half])), abs=1e-5)
    assert (cell.verdict, cell.pairs, cell.a, cell.unit) == ("slower", 5, 1, "ms")
    for metric in "throughput", "p99":
        assert compare.compare_paired("j", pairs(*ratios), ComparisonConfig(metric)).cells[0].ratio == pytest.approx(
            cell.ratio
        )
    scored = [
        replace(run, metrics={"score": Metric(run.summary.latency_ms.min, "", "higher")}) for run in pairs(*ratios)
    ]
    assert compare.compare_paired("j", scored, ComparisonConfig("score")).cells[0].ratio == pytest.approx(
        1 / cell.ratio
    )


def test_pairs_are_added_up_to_each_interim_analysis_and_for_each_that_a_fault_broke():
    near = [1.0, 1.1] * 20
    assert [compare.more_pairs(pairs(*near[:count]), ComparisonConfig()) for count in (5, 10, 20, 40)] == [5, 10, 20, 0]
    assert [compare.interim_sample_sizes(budget) for budget in (3, 5, 30, 100)] == [
        [3],
        [5],
        [5, 10, 20, 30],
        [5, 10, 20, 40, 80, 100],
    ]
    runs = pairs(1, 1, 1, 1, 9)
    runs[-1] = replace(runs[-1], attempts=2)
    assert compare.more_pairs(runs, ComparisonConfig()) == 1
    assert compare.compare_paired("j", runs, ComparisonConfig()).verdict == "inconclusive"
    assert compare.compare_paired("j", runs + pairs(*[1] * 6)[-2:], ComparisonConfig()).verdict == "pass"
    assert compare.more_pairs([replace(run, attempts=2) for run in pairs(*[1] * 15)], ComparisonConfig(pairs=5)) == 0
    failed = [*pairs(*near[:5])[:-1], replace(runs[-1], state="failed", error=RunError("job", "no"))]
    assert (
        compare.more_pairs(failed, ComparisonConfig())
        == 0
        == compare.more_pairs(pairs(*near[:5]), ComparisonConfig("absent"))
    )


def test_stored_jobs_say_how_many_runs_they_need():
    def cell(before, after):
        (only,) = unpaired.compare_unpaired(
            [run_of(ms) for ms in before], [run_of(ms) for ms in after], ComparisonConfig()
        ).cells
        return only.verdict, only.needed

    assert cell([1], [3]) == cell([1, 1.001], [3, 3.001]) == ("inconclusive", 5)
    assert cell([1, 1.01, 0.99], [1.2, 1.21, 1.19]) == ("slower", None)
    verdict, needed = cell([1, 1.05, 0.95], [1.1, 1.15, 1.05])
    assert verdict == "inconclusive"
    assert 10 < needed < 14
    assert cell([1, 1.05, 0.95] * 4, [1.1, 1.15, 1.05] * 4)[0] == "slower"


def runs_of(ms, *devices, **others):
    return [run_of(ms * each, device, **others) for device in devices or ["a/cpu"] for each in (1, 1.001, 0.999)]


def test_what_is_missing_broken_or_unfinished_never_passes_nor_counts_as_a_pass():
    def cell(before, after, **options):
        found = unpaired.compare_unpaired(before, after, ComparisonConfig(), **options)
        return found.verdict, found.cells[0].failed, found.cells[0].complete

    crashed = [run_of(1, state="failed", error=RunError("job", "crash"))]
    assert cell(runs_of(1), runs_of(1) + crashed) == ("inconclusive", True, False)
    assert cell(runs_of(1) + crashed, runs_of(1)) == ("pass", False, True)
    assert cell(runs_of(1, "a/cpu", "c/cpu"), runs_of(1, "a/cpu", "c/cpu") + crashed, controls=["c/cpu"])[1]
    assert cell(runs_of(1), runs_of(10)[:2]) == ("inconclusive", False, False)
    before = runs_of(1, "a/cpu", "gone/cpu")
    assert cell(before, runs_of(1)) == ("inconclusive", False, False)
    assert unpaired.compare_unpaired(before, runs_of(1), ComparisonConfig(), allow_missing=True).unmatched == [
        "gone/cpu"
    ]
    assert cell(runs_of(1), before)[0] == "pass"

    config = ComparisonConfig(inconclusive="pass")
    for state, failures in ("succeeded", 0), ("cancelled", 1), ("running", 1):
        *runs, last = pairs(1, 1.1, 1, 1.1)
        found = compare.compare_paired("j", [*runs, replace(last, state=state)], config)
        assert f'failures="{failures}"' in junit(found)


def test_controls_hide_neither_one_slow_device_nor_what_they_are():
    devices, controls = [f"{at}/cpu" for at in range(30)], ["c/cpu", "d/cpu"]
    before = runs_of(1, *devices, conditions={"driver": 1}) + runs_of(
        1, *controls, conditions={"board": "x", "driver": 1}
    )
    after = runs_of(1.5, devices[0], conditions={"driver": 2}) + runs_of(1, *devices[1:], conditions={"driver": 2})
    after += runs_of(1, *controls, conditions={"board": "x", "driver": 2})
    slow, all_devices = unpaired.compare_unpaired(before, after, ComparisonConfig(), controls).cells
    assert (slow.device, slow.verdict, slow.complete, all_devices.verdict) == ("0/cpu", "inconclusive", False, "pass")
    assert all_devices.note.endswith("controls of another class; these changed on a control too: driver")


def test_an_outlier_is_told_apart_from_its_own_kind():
    def device_run(number, ms, board="Orin", **conditions):
        usual = {
            "board": board,
            "serial": number,
            "power_mode": 0,
            "gpu_mhz": 1300 + number,
            "temperature_c": 50 + number,
        }
        hot = [RunWarning("throttled", "")] if "gpu_mhz" in conditions else []
        return run_of(ms, f"{board}{number}/cpu", conditions=usual | conditions, warnings=hot)

    runs = [
        *(device_run(number, 1 + number / 200) for number in range(4)),
        device_run(4, 1.3, power_mode=2, gpu_mhz=900),
        device_run(5, 0.5),
    ]
    found = outliers.find([*runs, device_run(0, 9, "Nano"), device_run(1, 99, "Nano")], "median", 0.05)
    (suspect,) = found.outliers
    assert (suspect.device, suspect.confirmed, [group.judged for group in found.groups]) == (
        "Orin4/cpu",
        False,
        [True, False],
    )
    assert [(each.key, each.value, each.peers) for each in suspect.differences] == [
        ("power_mode", 2, 0),
        ("gpu_mhz", 900, 1302),
        ("throttled", True, None),
    ]
    assert outliers.confirm(found, runs, "median", 0.05).outliers[0].confirmed
    assert outliers.confirm(found, runs[:4], "median", 0.05).outliers == [suspect]  # it did not reply
    cleared = outliers.confirm(found, [*runs[:4], device_run(4, 1.02)], "median", 0.05)
    assert (cleared.outliers, cleared.cleared[0].device) == ([], "Orin4/cpu")


@pytest.mark.parametrize(
    ("values", "steps"),
    [
        ([1, 1.01, 1, 1.2, 1.21, 1.2, 1, 1.01], [3, 6]),
        ([1, 1.01, 1, 2, 1.01, 1], []),
        ([1, 1.01, 1, 1.01, 1.3], [4]),
        ([1, 1, 1, 1.03, 1.03, 1.03], []),
        ([1, 2], []),
        ([1, 1, 3], [2]),
        ([1, 10, 10], [1]),
        ([1, 1, 2, 2, 4], [2, 4]),
        ([1, 1.01, 2, 2.01], [2]),
    ],
)
def test_steps(values, steps):
    assert history.find_steps(np.log(values).tolist(), 0.05) == steps


def test_a_step_comes_with_what_changed_at_it():
    def job(number, ms, version):
        runs = [
            run_of(
                ms,
                f"{name}/cpu",
                conditions={"engine_version": version, "disk_free_mib": number},
                labels={"class": name},
            )
            for name, ms in (("orin", ms), ("t4", 5))
        ]
        return Job(str(number), "n", "o", "", {"commit": f"c{number}"}, {}, "succeeded", {}, runs=runs)

    orin, t4 = history.series(
        [job(number, 1 + (number > 2), "10" if number > 2 else "8") for number in range(6)], "median", 0.05
    )
    (step,) = orin.steps
    assert (orin.device_class, t4.steps, step.job, step.ratio, step.confirmed) == ("orin (cpu)", [], "3", 2, True)
    assert [(each.key, each.a, each.b) for each in step.changes] == [
        ("engine_version", "8", "10"),
        ("tags.commit", "c2", "c3"),
    ]


def test_a_coin_orders_each_pair():
    from benchfleet.server.scheduling.paired_runs import _pairs

    ids = map("{:016x}".format, np.random.RandomState(0).randint(2**31, size=400))
    placed = list(_pairs(2, "a/cpu", range(200), ids.__next__))
    assert [run.follows for run in placed] == [False, True] * 200
    assert all({first.point, second.point} == {2, 3} for first, second in zip(placed[::2], placed[1::2], strict=True))
    assert 80 < sum(run.point == 2 for run in placed[::2]) < 120


def test_an_absurd_ratio_does_not_overflow():
    estimate = Estimate.of([math.log(1e200) - math.log(1e-200) + each for each in (0, 0.1, 0.2)])
    assert min(estimate.interval(0.95)) > 1e300

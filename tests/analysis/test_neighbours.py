"""Runs that shared their host are never mixed with lone ones without a word."""

import pytest

from analysis.test_statistics import run_of
from benchfleet.analysis import history, outliers
from benchfleet.analysis.health import neighbours_finding
from benchfleet.api import verdicts
from benchfleet.results import ComparisonConfig, Job
from benchfleet.results.doctor import NeighbourCost
from helpers import raises


def runs(ms, neighbours, device="a/cpu", **others):
    conditions = [
        {"cpu": "Xeon", "cores": "4"} | ({} if count is None else {"neighbours": count}) for count in neighbours
    ]
    return [run_of(ms, device, repeat, conditions=each, **others) for repeat, each in enumerate(conditions)]


def job(members, gate=None):
    return Job("j", "nightly", "ann", "", {}, {}, "succeeded", {}, runs=members, gate=gate)


def compare(a, b, allow_unlike=False):
    how = verdicts.Matching(allow_unlike=allow_unlike)
    return verdicts.unpaired_verdict(None, None, job(a), job(b), ComparisonConfig(), how).cells[0]


@pytest.mark.parametrize("alone", [0, None])  # an older agent records no count
def test_a_stored_job_that_shared_is_not_compared_with_one_that_did_not(alone):
    lone, shared = runs(1, [alone] * 3), runs(1.2, [3, 3, 0])
    with raises("not_comparable") as caught:
        compare(lone, shared)
    assert "B's runs had neighbours" in str(caught.value)
    cell = compare(lone, shared, allow_unlike=True)
    assert "0 of A's 3 runs and 2 of B's 3 had neighbours" in cell.note
    assert [difference.key for difference in cell.conditions] == ["neighbours"]


def test_a_comparison_says_when_only_some_of_its_runs_had_neighbours():
    assert compare(runs(1, [1, 2, 3]), runs(1, [3, 2, 1])).note is None
    assert "2 of A's 3 runs and 3 of B's 3" in compare(runs(1, [1, 1, 0]), runs(1, [1, 1, 1])).note
    pairs = runs(1, [1] * 5, side="A") + runs(1, [1, 1, 1, 1, 0], side="B")
    assert (
        "5 of A's 5 runs and 4 of B's 5" in verdicts.paired_verdict(None, job(pairs, ComparisonConfig())).cells[0].note
    )


def test_history_has_a_series_for_each_and_so_no_false_step():
    jobs = [job(runs(1, [0])) for _ in range(5)] + [job(runs(1.3, [1])) for _ in range(5)]
    assert [(series.device_class, series.steps) for series in history.series(jobs, "median", 0.05)] == [
        ("Xeon (cpu)", []),
        ("Xeon (cpu), with neighbours", []),
    ]


def test_a_device_is_no_outlier_for_having_had_neighbours_or_fewer_cores():
    fleet = [run for name in "abcde" for run in runs(1, [0], f"{name}/cpu")]
    result = outliers.find(fleet + runs(1.3, [1], "f/cpu") + runs(2, [0], "g/cpu:0"), "median", 0.05)
    assert result.outliers == []
    assert [(group.name, group.judged) for group in result.groups] == [
        ("Xeon (cpu)", True),
        ("Xeon (cpu), with neighbours", False),
        ("Xeon (cpu set of 4)", False),
    ]


@pytest.mark.parametrize(
    ("verdict", "level", "words"),
    [("pass", "ok", "is safe"), ("slower", "warning", "is not safe"), ("inconclusive", "warning", "cannot be shown")],
)
def test_sharing_is_called_safe_only_if_the_whole_interval_is_under_the_margin(verdict, level, words):
    finding = neighbours_finding(NeighbourCost("a/cpu:0", ["cpu:1"], 0.05, verdict, 1.02, 0.99, 1.04, 10))
    assert (finding.level, words in finding.message) == (level, True)
    assert finding.message.startswith("+2.0% (-1.0% to +4.0%) beside cpu:1, in 10 pairs")

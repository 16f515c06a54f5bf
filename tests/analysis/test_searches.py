"""The strategies of `bisect` and `reduce`, on simulated devices and graphs."""

import math
from collections import Counter

import numpy as np
import pytest

from benchfleet.analysis import reduce
from benchfleet.analysis.bisect import Change, Unusable, bisect
from simulated_runs import experiment

pytestmark = pytest.mark.no_cover  # tracing makes these simulations three times slower

VERSIONS = 32


def outcomes(costs_of, trials, noise=0.02):
    """Counts how often the true culprit is named, another version, or none for each reason."""
    random, counts = np.random.RandomState(0), Counter()
    for _ in range(trials):
        culprit = random.randint(1, VERSIONS)
        costs = costs_of(np.arange(VERSIONS), culprit)

        def compare(a, b, costs=costs):
            return Change.of(experiment(random, costs[b] / costs[a] - 1, noise).cells[0])

        found = bisect(VERSIONS, compare, compare)
        counts[("exact" if found.bad == culprit else "wrong") if found.reason == "confirmed" else found.reason] += 1
    return {name: count / trials for name, count in counts.items()}


@pytest.mark.parametrize("trials", [60, pytest.param(500, marks=pytest.mark.extended)])
def test_a_step_is_placed_and_nothing_else_is_blamed(trials):
    step = outcomes(lambda versions, culprit: 1 + 0.1 * (versions >= culprit), trials)
    flat = outcomes(lambda versions, _: np.ones(VERSIONS), trials)
    print(step, flat)
    assert step["exact"] >= 0.95 and step.get("wrong", 0) <= 0.01
    assert flat["ends_alike"] >= 0.99 and "exact" not in flat and "wrong" not in flat


def test_a_creep_has_no_culprit_and_hides_no_step():
    assert outcomes(lambda versions, _: 1.006**versions, 20) == {"unconfirmed": 1}
    assert outcomes(lambda versions, culprit: 1.006**versions * (1 + 0.15 * (versions >= culprit)), 20) == {"exact": 1}


@pytest.mark.parametrize(
    ("broken", "expected"),
    [
        ({0, 1, 4}, ("confirmed", 5, 6)),
        ({6}, ("confirmed", 5, 7)),
        ({3, 4, 5, 9}, ("confirmed", 2, 6)),
        ({6, 7, 8, 9}, ("ends_alike", 0, 5)),
        (set(range(1, 10)), ("too_few", None, None)),
    ],
)
def test_what_cannot_run_is_skipped(broken, expected):
    def compare(a, b):
        if unusable := broken & {a, b}:
            raise Unusable(*unusable)
        return Change(a < 6 <= b, float(a < 6 <= b))

    assert tuple(vars(bisect(10, compare, compare)).values()) == expected


def random_graph(random, size):
    """Each node reads one or two of the few before it, so branches interleave."""
    return [set()] + [set(random.randint(max(node - 4, 0), node, 2).tolist()) for node in range(1, size)]


@pytest.mark.parametrize("has_outputs", [True, False])
@pytest.mark.parametrize("length", [1, 2, 5])
def test_exactly_the_nodes_of_a_fault_are_left(length, has_outputs):
    random, counts = np.random.RandomState(0), []
    for _ in range(50):
        parents, fault = random_graph(random, 300), [random.randint(30, 300)]
        while len(fault) < length:
            fault.append(random.choice(sorted(parents[fault[-1]])))
        checked = []

        def check(nodes, parents=parents, fault=fault, checked=checked):
            checked.append(nodes)
            if not nodes >= set(fault):
                return None
            after = (node for node in nodes if has_outputs and fault[0] in reduce.ancestors(parents, [node]))
            return frozenset(sorted(after)[-1:])

        assert reduce.reduce(parents, check(frozenset(range(300))), check) == reduce.Reduced(frozenset(fault), True)
        assert len(set(checked)) == len(checked)
        counts.append(len(checked))
    assert length > 1 or max(counts) <= math.ceil(math.log2(300)) + 2


NAMES = "/stem/Conv", "/stem/Conv_output_0", "/head/Gemm", "x"
CRASH = "the runner was killed by {} in the load pass; its last output: {} | Fatal Python error: Aborted"


@pytest.mark.parametrize(
    ("whole", "part", "same"),
    [
        ("no kernel for {ForeignNode[/stem/Conv.../head/Gemm]}", "no kernel for {ForeignNode[/stem/Conv]}", True),
        (
            "node 17 at 0x7f3a in /spool/9f2c41d07a3b.cpu/tmpx_1: bad",
            "node 0 at 0x11 in /spool/ab12cd34ef.cpu: bad",
            True,
        ),
        ("no implementation of Foo(13); nor of Bar(1)", "no implementation of Foo(13)", True),
        ("no implementation of Foo(13) for /stem/Conv", "no implementation of Bar(13) for /stem/Conv", False),
        ("the model cannot be loaded: bad", "inference failed: bad", False),
        (CRASH.format("SIGSEGV", "tuning conv"), CRASH.format("SIGSEGV", "ready"), True),
        (CRASH.format("SIGSEGV", "ready"), CRASH.format("SIGABRT", "ready"), False),
        (CRASH.format("SIGABRT", "a | assert rank"), CRASH.format("SIGABRT", "b | assert rank"), True),
        (CRASH.format("SIGABRT", "assert rank"), CRASH.format("SIGABRT", "assert stride"), False),
    ],
)
def test_which_errors_are_the_same(whole, part, same):
    assert (reduce.words_of(part, NAMES) <= reduce.words_of(whole, NAMES)) == same

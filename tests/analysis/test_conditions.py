"""Each kind of condition in the registry is compared in its own way."""

from types import SimpleNamespace

import pytest

from benchfleet.analysis import conditions


def differing(a, b, device_b="a/cpu"):
    first = SimpleNamespace(device="a/cpu", engine="e", conditions=a, warnings=[])
    second = SimpleNamespace(device=device_b, engine="e", conditions=b, warnings=[])
    return [difference.key for difference in conditions.run_differences(first, second)]


@pytest.mark.parametrize(
    ("a", "b", "keys"),
    [
        ({"unknown": 1}, {"unknown": 2}, ["unknown"]),
        ({"build": {"precision": "fp16"}}, {"build": {"precision": None}}, ["build.precision"]),
        ({"disk_free_mib": 1, "build": {"engine_cached": True}}, {"disk_free_mib": 2}, []),
        ({"temperature_c": 50}, {"temperature_c": 58}, []),
        ({"temperature_c": 50}, {"temperature_c": 59}, ["temperature_c"]),
        ({"temperature_c": 50}, {}, []),
        ({"memory_mib": "1000"}, {"memory_mib": "1019"}, []),
        ({"memory_mib": "1000"}, {"memory_mib": "1021"}, ["memory_mib"]),
        ({"neighbours": 0}, {}, []),
        ({"neighbours": 6}, {"neighbours": 7}, []),
        ({"neighbours": 1}, {"neighbours": 0}, ["neighbours"]),
        ({}, {"neighbours": 1}, ["neighbours"]),
        ({"vnni": True}, {}, []),
        ({"vnni": True}, {"vnni": False}, ["vnni"]),
    ],
)
def test_what_counts_as_a_difference(a, b, keys):
    assert differing(a, b) == keys


@pytest.mark.parametrize("key", ["serial", "engine_sha256"])
def test_an_identity_differs_only_on_the_same_device(key):
    assert differing({key: "1"}, {key: "2"}) == [key]
    assert differing({key: "1"}, {key: "2"}, "b/cpu") == []
